"""The commands that `--help` lists under "Logs that you already have"."""
