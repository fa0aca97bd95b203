# @package _global_
network:
  hidden: [64] # With a second layer, some seeds never learn Taxi.

agent:
  lr: 2e-3
  n_step: 1 # Longer returns would count the exploring moves' penalties against the policy.
  target_every: 100
  epsilon_end: 0.2 # One state says nothing of the next, so each needs visits.
