# @package _global_
network:
  hidden: [64] # With a second layer, some seeds never learn Taxi.

agent:
  lr: 2e-3
  gamma: 0.99
  target_every: 50
  epsilon_end: 0.1 # One state says nothing of the next, so each needs visits.

train:
  every: 1
