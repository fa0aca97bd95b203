# @package _global_
steps: 1_000_000

network:
  conv: [[16, 3, 1]]
  hidden: [128]

agent:
  lr: 5e-4
  batch_size: 32
  target_every: 500
  epsilon_end: ${if:${agent.noisy},0.0,0.1}
  epsilon_fraction: 0.1
  v_min: 0.0
  v_max: 25.0

train:
  learning_starts: 5000
  every: 4

eval:
  every: 100_000

log:
  every: 5000
