# @package _global_
tuned_for: discrete
steps: 200_000

network:
  hidden: [128, 128]
  dueling: true

agent:
  lr: 2e-3
  n_step: 3
  loss: mse
  target_every: 100
  epsilon_fraction: 0.1
  v_min: -200.0
  v_max: 300.0

replay:
  capacity: 50_000

train:
  every: 2

eval:
  every: 20_000
  episodes: 20
