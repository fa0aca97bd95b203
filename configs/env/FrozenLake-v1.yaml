# @package _global_
tuned_for: discrete

eval:
  every: 20_000
  episodes: 1000 # The best policy wins 74% of the time, so few episodes would say little.
