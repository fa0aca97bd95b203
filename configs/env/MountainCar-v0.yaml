# @package _global_
tuned_for: discrete
steps: 120_000

preprocess:
  scale_by_bounds: true # The velocity is tiny beside the position.

agent:
  lr: 2e-3
  n_step: 5
  huber_delta: 1.0
  target_every: 100
  hold_zipf: 2.0 # Independent random pushes almost never reach the flag.
  epsilon_start: 1.0
  epsilon_end: 0.02
  v_min: -100.0
  v_max: 0.0

train:
  every: 2

eval:
  every: 10_000
  episodes: 30
