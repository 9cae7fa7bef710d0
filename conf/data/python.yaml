# The Python source installed on this machine.
kind: python
path: null
tokenizer: null
