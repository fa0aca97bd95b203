"""A policy that was learned from a table, and so takes that table's rows."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from per_dqn.envs.spaces import Labels
from per_dqn.inference.policy import Policy

_TRUTHS = dict.fromkeys(["true", "t", "yes", "y"], 1) | dict.fromkeys(["false", "f", "no", "n"], 0)


class TablePolicy(Policy):
    """A row is a mapping from the columns' names, which may hold more, or their values in order.

    A batch is a DataFrame, a mapping of columns, or a sequence of rows.
    """

    observation_space: Any

    def act(self, obs: Any, mask: Any = None, *, reward: Any = None) -> Any:
        return super().act(as_numbers(self.observation_space, obs), mask)

    def q_values(self, obs: Any, mask: Any = None, *, reward: Any = None) -> np.ndarray:
        return super().q_values(as_numbers(self.observation_space, obs), mask)


def as_numbers(space: Any, obs: Any) -> Any:
    """A row, or a batch of them, as the space has it."""
    if isinstance(obs, list | tuple) and obs and isinstance(obs[0], Mapping):
        return [as_numbers(space, row) for row in obs]
    if not hasattr(obs, "keys"):
        cells = np.atleast_1d(obs if isinstance(obs, np.ndarray) else np.array(obs, object))
        if cells.shape[-1] != len(space):
            raise ValueError(f"a row needs a value for each of {list(space)}")
        obs = dict(zip(space, cells.T, strict=True))
    if lacking := [name for name in space if name not in obs]:
        raise ValueError(f"the row has no {lacking[0]!r}; the policy reads {list(space)}")
    return {name: _numbers(name, leaf, np.asarray(obs[name])) for name, leaf in space.items()}


def _numbers(name: str, leaf: Any, cells: np.ndarray) -> np.ndarray:
    """As the log was read. A category's number, as in `observation_space`, will do for it too."""
    is_category = isinstance(leaf, Labels)
    labels = leaf.labels if is_category else []
    if cells.dtype.kind in "biuf" and not any(label.isdigit() for label in labels):
        return cells
    known = {label.lower(): place for place, label in enumerate(labels)} or _TRUTHS

    def number(cell: Any) -> float:
        text = str(cell).strip().lower()
        try:
            return known[text] if text in known or is_category else float(text)
        except (KeyError, ValueError):
            raise ValueError(f"{name} is {cell!r}, and not {labels or 'a number'}") from None

    return np.reshape([number(cell) for cell in cells.ravel().tolist()], cells.shape)
