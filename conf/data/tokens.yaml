# Your tokens: a file or folder of .npy, flat .bin, or Megatron's .bin with .idx.
kind: tokens
path: null
dtype: null
vocabulary: null
