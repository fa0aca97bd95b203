"""DQN with prioritized experience replay."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from per_dqn.experiment.api import train
    from per_dqn.inference.policy import load_policy
    from per_dqn.training.callbacks import Callback

__version__ = "0.1.0"
__all__ = ["Callback", "load_policy", "train"]

_HOMES = {
    "Callback": "per_dqn.training.callbacks",
    "train": "per_dqn.experiment.api",
    "load_policy": "per_dqn.inference.policy",
}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `per_dqn.replay` and `--help` do without torch.
    if name not in _HOMES:
        raise AttributeError(f"module 'per_dqn' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
