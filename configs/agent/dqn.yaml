# Its keys and defaults are those of DQNSettings, in per_dqn/config/settings.py.
