# 0.4M parameters
kind: llama
layers: 2
width: 128
heads: 4
ffn_width: 256
