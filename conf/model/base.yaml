# 103M parameters
kind: llama
layers: 4
width: 1536
heads: 12
ffn_width: 3584
