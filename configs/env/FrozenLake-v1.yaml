# @package _global_
tuned_for: discrete
steps: 100_000

agent:
  batch_size: 128
  huber_delta: 1.0
  epsilon_start: 1.0
  epsilon_end: 0.2
  v_min: 0.0
  v_max: 1.0

train:
  every: 2

eval:
  every: 20_000
  episodes: 1000 # The best policy wins 74% of the time, so few episodes would say little.
