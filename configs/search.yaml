# Searches alpha, beta and the learning rate with Optuna (the sweep extra):
#   python train.py -m --config-name search env=CartPole-v1
defaults:
  - train
  - override hydra/sweeper: optuna
  - override hydra/launcher: joblib
  - _self_

hydra:
  mode: MULTIRUN
  sweeper:
    direction: maximize
    n_trials: 40
    n_jobs: 4 # Trials proposed at a time.
    sampler:
      seed: 0
    params:
      alpha: interval(0, 1)
      beta: interval(0, 1)
      agent.lr: tag(log, interval(1e-4, 1e-2))
