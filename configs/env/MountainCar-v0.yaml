# @package _global_
tuned_for: discrete
steps: 120_000

network:
  hidden: [64, 64]

agent:
  lr: 2e-3
  gamma: 0.99
  epsilon_end: 0.02
  hold_fraction: null # Independent random pushes almost never reach the flag.
  munchausen: ${suggested:true}

eval:
  every: 10_000
  episodes: 30
