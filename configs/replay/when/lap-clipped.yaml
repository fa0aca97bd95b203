# @package _global_
# Errors under clipped rewards are small.
alpha: 0.6

replay:
  kappa: 0.01
  relative: false
