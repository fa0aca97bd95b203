# @package _global_
defaults:
  - dqn@agent
  - _self_

agent:
  name: rainbow
  double: true
  n_step: 3
  noisy: true
  categorical: true
  adam_eps: 1.5e-4

network:
  dueling: true
