# Schaul et al.'s algorithm (2016) and nothing more: double DQN with proportional priorities.
#   python train.py --config-name paper env=CartPole-v1
# Sizes, rates and periods are tuned on CartPole. scripts/minimal.py has the same ones.
defaults:
  - train
  - override agent: dqn
  - override replay: proportional
  - _self_

presets: false
steps: 160_000
alpha: 0.6
beta: 0.4
beta_end: 1.0

agent:
  double: true
  gamma: 0.99
  n_step: 1
  loss: huber
  huber_delta: 1.0
  batch_size: 128
  lr: 5e-4
  lr_end: null
  target_every: 50
  epsilon_end: 0.05
  epsilon_fraction: 0.05
  max_grad_norm: null
  hold_zipf: null
  cut_returns: false
  finite_horizon: false
  bound_values: false
  remove_luck: false
  advantage_learning: false
  branches: false
  random_steps: 0

train:
  every: 8

replay:
  capacity: 20_000

network:
  dueling: false
  layer_norm: false
  activation: relu

normalize:
  observations: false
  values: false
  robust: false
  ignore_outliers: false
  clip_rare_rewards: false
  center_rewards: false
