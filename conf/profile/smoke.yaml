# @package _global_
profile: smoke
recipes: [delayed, tensorwise, blockwise, mxfp8]

train:
  steps: 150
  batch_size: 4
  sequence_length: 64
  learning_rate: 6.0e-4
  evaluations: 2
  evaluation_batches: 16

parity:
  margin: 1.0

probes:
  interval: 75

throughput:
  rounds: 7
  steps: 2
