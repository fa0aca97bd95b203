# @package _global_
# Loss-adjusted priorities. Errors under clipped rewards are small, so Atari has its own values.
alpha: ${if:${preprocess.clip_rewards},0.6,0.4}
beta: 0.0
beta_end: 0.0

replay:
  name: lap
  _target_: per_dqn.replay.LossAdjusted
  kappa: ${if:${preprocess.clip_rewards},0.01,1.0}

agent:
  loss: huber
  huber_delta: ${replay.kappa}
