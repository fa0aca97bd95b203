# @package _global_
# Recent transitions are drawn more often, whatever their errors.
alpha: 0.5
beta: 0.0
beta_end: 0.0

replay:
  name: recency
  _target_: per_dqn.replay.Recency
