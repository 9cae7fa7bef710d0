"""What trainers print to the terminal."""
