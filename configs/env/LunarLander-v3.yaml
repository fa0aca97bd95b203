# @package _global_
tuned_for: discrete
steps: 200_000
alpha: 0.3 # More would replay little but the crashes.

agent:
  gamma: 0.99
  cut_returns: false
  epsilon_fraction: 0.1
  hold_zipf: null

replay:
  capacity: 50_000

eval:
  every: 20_000
  episodes: 20
