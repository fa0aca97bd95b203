"""The typed settings, and everything that knows Hydra."""

from per_dqn.config.settings import Settings
from per_dqn.config.validation import validate

__all__ = ["Settings", "validate"]
