# @package _global_
defaults:
  - override /model: small

profile: nightly
recipes: [delayed, tensorwise, blockwise]

train:
  steps: 500
  batch_size: 32
  sequence_length: 256
  learning_rate: 3.0e-4
  evaluations: 4
  evaluation_batches: 16

parity:
  design: forks
  margin: 0.5
  looks: [3, 5, 8, 16]

probes:
  interval: 250

stability:
  long_steps: 10000
  ladder:
    rungs: 12
  compare_warmup: true

throughput:
  rounds: 9
  steps: 5
