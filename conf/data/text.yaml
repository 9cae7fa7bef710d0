# Your text: a file or a folder, as bytes.
kind: text
path: null
