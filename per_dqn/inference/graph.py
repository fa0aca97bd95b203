"""`Policy.act` and `Policy.q_values` on batches of tensors, which is what an export holds.

A model can't raise. So wherever they would, it marks that row as not valid, and goes on.
"""

import math
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from per_dqn.envs import masks
from per_dqn.envs.actions import (
    Actions,
    BranchedActions,
    ContinuousActions,
    LabelledActions,
    ProductActions,
    RoundedActions,
)
from per_dqn.envs.spaces import leaves, row_of
from per_dqn.inference.policy import Policy
from per_dqn.inference.recurrent import RecurrentPolicy
from per_dqn.networks.greedy import GreedyQ, best_legal


class Graph(nn.Module):
    """Takes a batch for each leaf of the observation, and then the `extras`. Gives the `outputs`.

    The values of `extras` are examples, of one row each.
    """

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.policy, self._observed_mask = policy, _ObservedMask.of(policy)
        self.extras: dict[str, np.ndarray] = {}
        self.outputs = ["action", "valid"]
        if isinstance(policy.greedy, GreedyQ):
            self.outputs.append("q_values")
            # It branches on the scaling's own numbers, which this first trace makes constants.
            convert = policy.scaling.in_users_units
            self.in_users_units = torch.fx.symbolic_trace(lambda values, obs: convert(values, obs))
        if isinstance(policy, RecurrentPolicy):
            self.outputs.append("next_state")
            self.extras["state"] = np.zeros(policy.greedy.size + policy.greedy.actions, np.float32)
            self.extras["reward"] = np.zeros((), np.float32)
        if policy.task.masked and not self._observed_mask:
            self.extras["mask"] = np.ones(policy.task.actions.size, bool)

    def forward(self, inputs: list[Tensor]) -> tuple[Tensor, ...]:
        policy, count = self.policy, len(inputs) - len(self.extras)
        parts, extras = inputs[:count], dict(zip(self.extras, inputs[count:], strict=True))
        raw, valid = policy.task.observations.encode_batch(parts, torch)
        raw = _where(valid, raw, 0.0)  # A NaN that a network takes as an index stops the batch.
        obs, mask, found = policy.scaling.observations(raw), extras.get("mask"), {}
        if self._observed_mask:
            mask, is_binary = self._observed_mask(parts)
            valid = valid & is_binary
        if mask is not None:
            branches = cast(GreedyQ, policy.greedy).head.branches
            any_legal = (branches.apart(mask) if branches else mask).any(1)
            valid = valid & any_legal.view(-1, branches.parts if branches else 1).all(1)

        if isinstance(policy, RecurrentPolicy):
            greedy, state, reward = policy.greedy, extras["state"], extras["reward"]
            begins = _all(state == 0)  # Then no reward has been paid yet, and none is read.
            valid = valid & _all(state.isfinite()) & (reward.isfinite() | begins)
            advanced = greedy.advance(obs, state, greedy.scaled_reward(reward, policy.scaling))
            memory, values = advanced.split([greedy.size, greedy.actions], 1)
            action = best_legal(values, mask)
            found["next_state"] = torch.cat([memory, greedy.one_hot(action)], 1)
        else:
            action = policy.greedy(obs) if mask is None else policy.greedy(obs, mask)
            values = policy.greedy.values(obs) if isinstance(policy.greedy, GreedyQ) else action
        valid = valid & _all(values.isfinite())  # A finite input can still overflow a network.

        if "q_values" in self.outputs:
            values = self.in_users_units(policy.narrowed(values, mask), raw)
            found["q_values"] = _where(valid, values, math.nan)
        if "next_state" in self.outputs:
            found["next_state"] = _where(valid, found["next_state"], extras["state"])
        found |= {"action": _decode(policy.task.actions, action), "valid": valid}
        return tuple(found[name] for name in self.outputs)


class _ObservedMask:
    """`actions.legal` of the observation's own mask. Action a needs the entries `needs[a]`."""

    def __init__(self, places: list[int], stacked: bool, needs: np.ndarray) -> None:
        self._places, self._stacked, self._needs = places, stacked, needs

    @classmethod
    def of(cls, policy: Policy) -> "_ObservedMask | None":
        space: Any = policy.observation_space
        actions: Any = policy.task.actions
        if not policy.task.masked or not masks.in_observations(space):
            return None
        keys = [key for key, part in space.items() for _ in leaves(part)]
        places = [place for place, key in enumerate(keys) if key == masks.MASK]
        # What clearing its first entry forbids tells a mask of the parts from one of combinations.
        probe = _ones(space[masks.MASK])
        probe = row_of(probe, -1) if policy.stacked else probe
        rows = [np.asarray(row) for row in masks.mask_rows(probe)]
        rows[0].flat[0] = 0
        try:
            forbidden = np.count_nonzero(~actions.legal(probe))
        except ValueError:  # The run took its masks from `info`.
            return None
        if forbidden == 1 and sum(row.size for row in rows) == actions.size:
            return cls(places, policy.stacked, np.arange(actions.size)[:, None])
        digits = (actions.table.astype(int) - actions.table[0]).reshape(actions.size, -1)
        counts = digits[-1] + 1
        return cls(places, policy.stacked, digits + np.cumsum(counts) - counts)

    def __call__(self, parts: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """The legal actions, and whether the mask holds only zeros and ones."""
        own = [parts[place].double() for place in self._places]
        entries = torch.cat([_flat(part[:, -1] if self._stacked else part) for part in own], 1)
        return (entries[:, torch.tensor(self._needs)] == 1).all(2), _is_binary(entries)


def _decode(actions: Actions, action: Tensor) -> Tensor:
    """`actions.decode`. Whatever the row held, the result lies in the action space."""
    if isinstance(actions, LabelledActions) and actions.table.dtype.kind == "U":
        return action  # The metadata's `actions` has the text for each number.
    if isinstance(actions, ProductActions | LabelledActions):
        return torch.tensor(actions.table).index_select(0, action)
    if isinstance(actions, BranchedActions):
        numbers = torch.tensor(actions.table).index_select(0, action.flatten())
        return numbers.reshape(-1, *actions.space.shape)
    if isinstance(actions, RoundedActions):
        counts, share = torch.tensor(actions.counts), (_known(action).double() + 1) / 2
        numbers = torch.tensor(actions.lows) + torch.minimum((share * counts).long(), counts - 1)
        return _as_in(actions.space, numbers).reshape(-1, *actions.space.shape)
    if not isinstance(actions, ContinuousActions):
        return _as_in(actions.space, action + actions.start)
    rows = actions.centre, actions.reach, actions.space.low, actions.space.high
    centre, reach, low, high = torch.tensor(np.array(rows)).unbind()
    action = _known(action).to(centre.dtype).reshape(-1, *centre.shape)
    return torch.minimum(torch.maximum(centre + reach * action, low), high)


def _known(action: Tensor) -> Tensor:
    return torch.where(action.isnan(), 0.0, action)


def _as_in(space: spaces.Space, numbers: Tensor) -> Tensor:
    return numbers.to(torch.from_numpy(np.zeros(0, space.dtype)).dtype)


def _ones(space: spaces.Space) -> Any:
    if isinstance(space, spaces.Tuple):
        return tuple(map(_ones, space))
    return np.ones(space.shape or ())


def _is_binary(rows: Tensor) -> Tensor:
    return _all((rows == 0) | (rows == 1))


def _where(valid: Tensor, rows: Tensor, otherwise: Tensor | float) -> Tensor:
    return torch.where(valid.reshape(-1, *[1] * (rows.ndim - 1)), rows, otherwise)


def _all(flags: Tensor) -> Tensor:
    return _flat(flags).all(1)


def _flat(batch: Tensor) -> Tensor:
    return batch if batch.ndim == 2 else batch.reshape(-1, math.prod(batch.shape[1:]))
