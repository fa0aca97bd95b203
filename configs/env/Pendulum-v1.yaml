# @package _global_
tuned_for: continuous
steps: 20_000

network:
  hidden: [64, 64]

agent:
  lr: 2e-3
  lr_end: 0.0
  gamma: 0.98
  batch_size: 128
  tau: 0.01

eval:
  episodes: 50 # The start alone moves a return by hundreds.
