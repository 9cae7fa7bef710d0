# torchao's rowwise with wgrad in high precision. Its dgrad gives the weight one scale.
rowwise_with_gw_hp:
  forward_format: e4m3
  gradient_format: e4m3
  block_rows: 1
  weight_block_rows: 1
  block_k: 0
  scale_rule: pow2
  amax_floor: 1.0e-12
  history: 0
  margin: 0
  fast_fprop: true
  fprop: fp8
  dgrad: fp8
  wgrad: bf16
  dgrad_weight: {block_rows: 0}
  attention: bf16
