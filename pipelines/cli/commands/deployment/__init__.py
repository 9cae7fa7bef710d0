"""The commands that `--help` lists under "Speed, capacity and serving"."""
