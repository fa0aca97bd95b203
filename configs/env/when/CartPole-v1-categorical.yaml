# @package _global_
agent:
  gamma: 0.99
  n_step: 10
  target_every: 50

train:
  every: 4 # These updates cost far more, and fewer suffice.
