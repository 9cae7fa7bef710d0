"""The commands that `--help` lists under "Kernels, and the checks themselves"."""
