# @package _global_
# Reliability-adjusted priorities.
alpha: 0.4

replay:
  name: reaper
  _target_: per_dqn.replay.ReaPER
  eps: 1e-5
  omega: 0.2
