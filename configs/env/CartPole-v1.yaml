# @package _global_
tuned_for: discrete
# Of two Ape-X actors one hardly explores, so learning to stay on the track takes longer.
steps: ${if:${under_apex},200_000,50_000}

# Both actions have nearly the same large Q. A value stream and a slow target keep their gap stable.
network:
  dueling: true

agent:
  lr: 2e-3
  gamma: ${if:${agent.categorical},0.99,0.995}
  n_step: ${if:${agent.categorical},10,15}
  target_every: ${if:${agent.categorical},50,500}
  epsilon_end: ${if:${agent.noisy},0.0,0.3}
  epsilon_fraction: 0.1
  v_min: 0.0
  v_max: 100.0

train:
  every: ${if:${agent.categorical},4,1} # Rainbow's updates cost far more, and fewer suffice.
