# @package _global_
steps: 1_000_000
num_envs: 8 # One forward pass then serves eight steps.

network:
  conv: [[16, 3, 1]]
  hidden: [128]

agent:
  lr: 1e-3
  batch_size: 32
  target_every: 250
  epsilon_end: 0.1
  epsilon_fraction: 0.1

train:
  learning_starts: 5000
  every: 8

eval:
  every: 100_000

log:
  every: 5000
