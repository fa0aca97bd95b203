# @package _global_
tuned_for: discrete
steps: 100_000

network:
  dueling: true

agent:
  lr: 2e-3
  gamma: 0.995
  n_step: 3
  huber_delta: 1.0
  target_every: 100
  epsilon_fraction: 0.1
  v_min: -200.0
  v_max: 0.0

train:
  every: 2

eval:
  every: 10_000
  episodes: 50
