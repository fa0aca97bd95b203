# @package _global_
defaults:
  - _screens
  - _self_

steps: 10_000_000

normalize:
  values: false # Clipping sets their unit, as in the published results.

network:
  activation: relu
  layer_norm: false
  hidden: [512]

agent:
  lr: 1e-4
  lr_end: null
  adam_eps: 1.5e-4
  gamma: 0.99
  batch_size: 32
  n_step: 1
  huber_delta: 1.0
  target_every: 2000
  epsilon_end: 0.01
  epsilon_fraction: 0.1
  hold_zipf: null
  cut_returns: false
  advantage_learning: false
  v_min: -10.0
  v_max: 10.0

imitation:
  priority_bonus: 1.0
  margin: 0.8
  weight: 1.0

replay:
  capacity: 1_000_000

train:
  learning_starts: 20_000
  every: 4

eval:
  every: 250_000

log:
  every: 5000
