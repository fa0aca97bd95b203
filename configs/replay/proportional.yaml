# @package _global_
# The paper's priorities and weights.
alpha: 0.6
beta: 0.4

replay:
  name: proportional
  _target_: per_dqn.replay.Proportional
  eps: 1e-5
  clip: null
