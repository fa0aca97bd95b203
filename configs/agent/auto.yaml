# DQN, unless the environment's actions turn out to be continuous: then SAC takes its place.
defaults:
  - dqn
