# @package _global_
profile: smoke
recipes: [delayed, tensorwise, blockwise, mxfp8]

train:
  steps: 150
  batch_size: 8
  sequence_length: 64
  learning_rate: 1.0e-3
  evaluations: 2
  evaluation_batches: 16

parity:
  margin: 1.0

probes:
  interval: 75

throughput:
  rounds: 7
  steps: 2
