# @package _global_
tuned_for: discrete
steps: 120_000

agent:
  n_step: 8
  target_every: 50
  hold_fraction: 0.3 # Independent random pushes almost never reach the flag.

eval:
  every: 10_000
  episodes: 30
