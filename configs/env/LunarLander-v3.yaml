# @package _global_
tuned_for: discrete
steps: 200_000

eval:
  every: 20_000
  episodes: 20
