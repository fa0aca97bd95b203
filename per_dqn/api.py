"""Training from Python."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from per_dqn import job
from per_dqn.compose import Composer
from per_dqn.config import flatten
from per_dqn.errors import SettingsError
from per_dqn.overrides import quoted
from per_dqn.training.console import Console


def train(
    *overrides: str | Iterable[str] | Mapping[str, Any],
    config_name: str = "train",
    config_dir: str | os.PathLike[str] | None = None,
    quiet: bool = False,
    **settings: Any,
) -> job.Result:
    """Run the job that `python train.py` would, and return its folder and summary.

    Settings are overrides as on the command line, keywords, or both:

        train("env=CartPole-v1", "agent.lr=1e-3")
        train(env="CartPole-v1", alpha=0.7, agent={"lr": 1e-3}, env_kwargs={"g": 9.8})
    """
    lines: list[str] = []
    for group in (*overrides, settings):
        if isinstance(group, Mapping):
            pairs = flatten(group).items()
            lines += [_line(key, value) for key, value in pairs if not isinstance(value, Mapping)]
        else:
            lines += [group] if isinstance(group, str) else group
    composer = Composer(config_name, None if config_dir is None else os.fspath(config_dir))
    return job.run(composer.request(lines), Console(quiet))


def _line(key: str, value: Any) -> str:
    if key in ("run_dir", "resume") and value is not None:
        return f"{key}='{os.fspath(value)}'"
    # Keys below these may be new, and are checked by whatever receives them.
    may_be_new = key.startswith(("env_kwargs.", "network.", "replay."))
    return f"{'++' if may_be_new else ''}{key}={_literal(key, value)}"


def _literal(key: str, value: Any) -> str:
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return f"[{','.join(_literal(key, item) for item in value)}]"
    if isinstance(value, str | os.PathLike):
        return quoted(os.fspath(value).replace("${", "\\${"))
    if value is None or isinstance(value, bool | int | float):
        return "null" if value is None else repr(value)
    raise SettingsError(f"{key} must be a number, text or a list of them, got {value!r}")
