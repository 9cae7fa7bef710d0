# @package _global_
defaults:
  - override /model: base

profile: release
recipes: [delayed, tensorwise, blockwise]

train:
  steps: 500
  batch_size: 32
  sequence_length: 256
  learning_rate: 1.5e-4
  evaluations: 4
  evaluation_batches: 16

parity:
  design: forks
  margin: 0.25
  looks: [8, 16, 32]

probes:
  interval: 250

stability:
  long_steps: 1700

throughput:
  rounds: 15
  steps: 5
