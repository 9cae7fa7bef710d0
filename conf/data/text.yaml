# Your text: a file or folder of plain text, JSON Lines or Parquet.
kind: text
path: null
tokenizer: null
field: text
