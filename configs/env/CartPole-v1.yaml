# @package _global_
tuned_for: discrete
steps: 50_000

# Q is near 100 for both actions. A value stream and a slow target keep their small gap stable.
network:
  dueling: true

agent:
  lr: 2e-3
  n_step: ${if:${agent.categorical},10,15}
  target_every: ${if:${agent.categorical},50,500}
  epsilon_end: ${if:${agent.noisy},0.0,0.1}
  epsilon_fraction: 0.1
  v_min: 0.0
  v_max: 100.0

train:
  every: ${if:${agent.categorical},4,1} # Rainbow's updates cost far more, and fewer suffice.
