# Its keys and defaults are those of NetworkSettings, in per_dqn/config/settings.py.
