# @package _global_
tuned_for: discrete
steps: 100_000

network:
  hidden: [64, 64]

agent:
  lr: 2e-3
  n_step: 3
  cut_returns: false
  epsilon_fraction: 0.1
  hold_zipf: null

eval:
  every: 10_000
  episodes: 50
