# @package _global_
alpha: 0.7
beta: 0.5

replay:
  name: rank
  _target_: per_dqn.replay.Rank
  eps: 0.0
