# Its keys and defaults are those of SACSettings, in per_dqn/config/settings.py.
defaults:
  - _actor_critic
  - _self_
