"""The commands that `--help` lists under "Many commits, and releases"."""
