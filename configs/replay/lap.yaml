# @package _global_
# Loss-adjusted priorities.
alpha: 0.4
beta: 0.0
beta_end: 0.0

replay:
  name: lap
  _target_: per_dqn.replay.LossAdjusted
  kappa: 1.0
  relative: true

agent:
  loss: huber
  huber_delta: ${replay.kappa}
