# @package _global_
tuned_for: discrete
steps: 120_000

eval:
  every: 10_000
  episodes: 30
