# @package _global_
tuned_for: discrete
steps: 100_000

preprocess:
  scale_by_bounds: true

agent:
  lr: 2e-3
  n_step: 5
  target_every: 100
  epsilon_fraction: 0.1
  v_min: -100.0
  v_max: 0.0

train:
  every: 2

eval:
  every: 10_000
  episodes: 20
