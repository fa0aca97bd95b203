# @package _global_
tuned_for: discrete
steps: 50_000

# Both actions have nearly the same large Q. A value stream and a slow target keep their gap stable.
network:
  dueling: true

agent:
  lr: 2e-3
  gamma: 0.995
  n_step: 15
  target_every: 500
  epsilon_end: 0.3
  epsilon_fraction: 0.1
  v_min: 0.0
  v_max: 100.0
