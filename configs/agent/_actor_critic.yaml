# @package _global_
# What DDPG, TD3 and SAC share.
agent:
  lr: 1e-3
  lr_end: 0.0
  adam_eps: 1e-8
  gamma: 0.99
  batch_size: 128
  n_step: 1
  loss: mse
  huber_delta: 1.0
  max_grad_norm: null
  target_every: 1
  tau: 0.01
  priority: error
  critics: 2

train:
  every: 1

imitation:
  priority_bonus: 1.0
