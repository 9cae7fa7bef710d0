# Transformer Engine's MXFP8BlockScaling.
mxfp8:
  forward_format: e4m3
  gradient_format: e4m3
  block_rows: 1
  weight_block_rows: 1
  block_k: 32
  scale_rule: mx_up
  amax_floor: 0.0
  history: 0
  margin: 0
  fast_fprop: false
  fprop: fp8
  dgrad: fp8
  wgrad: fp8
  attention: bf16
