"""The typed settings, which stand without Hydra, and everything that knows Hydra."""

from per_dqn.config.settings import DQNSettings, NetworkSettings, SACSettings, Settings, TD3Settings
from per_dqn.config.validation import validate

__all__ = ["DQNSettings", "NetworkSettings", "SACSettings", "Settings", "TD3Settings", "validate"]
