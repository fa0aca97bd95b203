# @package _global_
# What DDPG, TD3 and SAC share.
agent:
  lr: 3e-4
  lr_end: null
  adam_eps: 1e-8
  gamma: 0.99
  batch_size: 256
  n_step: 1
  loss: mse
  huber_delta: 1.0
  max_grad_norm: null
  target_every: 1
  tau: 0.005
  priority: error
  critics: 2

network:
  hidden: [256, 256]
