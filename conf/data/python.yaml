# The Python source installed on this machine, as bytes.
kind: python
path: null
