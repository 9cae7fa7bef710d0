# Transformer Engine's Float8CurrentScaling, and torchao's default.
tensorwise:
  forward_format: e4m3
  gradient_format: e5m2
  block_rows: 0
  weight_block_rows: 0
  block_k: 0
  scale_rule: exact
  amax_floor: 0.0
  history: 0
  margin: 0
  fast_fprop: true
  fprop: fp8
  dgrad: fp8
  wgrad: fp8
  attention: bf16
