# @package _global_
tuned_for: discrete
steps: 50_000

agent:
  lr: 2e-3
  n_step: 10
  target_every: ${if:${agent.categorical},50,100}
  epsilon_end: ${if:${agent.noisy},0.0,0.1}
  epsilon_fraction: 0.1
  v_min: 0.0
  v_max: 100.0

train:
  every: ${if:${agent.categorical},4,1} # Rainbow's updates cost far more, and fewer suffice.
