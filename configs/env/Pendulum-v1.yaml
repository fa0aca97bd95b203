# @package _global_
tuned_for: continuous
steps: 20_000

network:
  hidden: [64, 64]

agent:
  lr: 2e-3
  gamma: 0.98

eval:
  episodes: 50 # The start alone moves a return by hundreds.
