"""The commands that `--help` lists under "Every day"."""
