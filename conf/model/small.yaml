# 21M parameters
kind: llama
layers: 3
width: 768
heads: 12
ffn_width: 2048
