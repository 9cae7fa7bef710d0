# Transformer Engine's Float8BlockScaling.
blockwise:
  forward_format: e4m3
  gradient_format: e4m3
  block_rows: 1
  weight_block_rows: 128
  block_k: 128
  scale_rule: pow2
  amax_floor: 0.0
  history: 0
  margin: 0
  fast_fprop: false
  fprop: fp8
  dgrad: fp8
  wgrad: fp8
  attention: bf16
