defaults:
  - _self_
  - recipe: [delayed, tensorwise, rowwise, blockwise, mxfp8, rowwise_with_gw_hp]
  - backend: auto
  - engine: torch
  - model: tiny
  - data: python
  - profile: smoke
  # The file given to --config, which wins over the profile and loses to the command line.
  - user_file

stages: [conformance, convergence, stability, throughput]
flavour: ocp
device: auto
workers: null

loss: null
optimiser: null
metrics: {}
own_layers: null

layers:
  include: ["*"]
  exclude: ["*head", "output", "*embed*", "*router*", "*.gate"]
  first_blocks_in_bf16: 0
  last_blocks_in_bf16: 0

probes:
  accept: []
  attention: []

train:
  learning_rate_warmup: 0.1
  weight_decay: 0.1
  gradient_clip: 1.0
  bf16_warmup: 0.02
  accumulation: 1
  recompute: false

parity:
  seeds: null
  looks: [3, 5, 8]
  least_progress: 20
  design: whole
  forks: [0.1, 0.2, 0.6]
  budget: null

stability:
  long_steps: 0
  checkpoint_interval: 500
  watch_interval: null
  patience: 100
  ladder: {rungs: 0, steps: 50, factor: 2.0}
  compare_warmup: false

reuse:
  ignore: []

cluster:
  address: null
  resources: {}
  runtime_env: {}
  scratch: null
  wait: 60.0

throughput:
  least_speedup: null
  most_slowdown: null
  since: null
  equal_quality: false
  model: auto
  compile: null

serving:
  checkpoint: null
  baseline: null
  weights: channel
  activations: dynamic
  variants: [ocp, ocp_kv, fnuz, fnuz_kv]
  tokens: 65536
  calibration_tokens: 16384
  margin: null
  accuracy_margin: 0.3
  agreement_margin: 10.0
