"""What every command stands on: the home folder, git, the Prefect server and the terminal."""
