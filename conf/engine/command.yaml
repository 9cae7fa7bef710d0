# @package _global_
# Your own trainer, started once per arm. See docs/guides/own-trainer.md.
engine:
  kind: command
  ranks: 1
  command: null
  shell: false
  flags: {}
  log: null
  metric: null
  metric_in_bf16: null
  checkpoint: null
  checkpoint_step: 0
  seconds: 86400
  inputs: []
  environment: null
  save: []
  resume: []

# Arms are timed, so they take turns.
workers: 1
