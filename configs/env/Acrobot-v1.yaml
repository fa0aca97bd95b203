# @package _global_
tuned_for: discrete
steps: 100_000

network:
  hidden: [64, 64]

agent:
  lr: 2e-3
  epsilon_end: 0.02
  epsilon_fraction: 0.1
  hold_fraction: null
  munchausen: ${suggested:true} # It widens the gaps between actions, which are tiny here.

eval:
  every: 10_000
  episodes: 50
