"""A trained policy, apart from its run."""

import os
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from per_dqn.agents.learner import load_weights
from per_dqn.build import Task, build_policy
from per_dqn.config import validate
from per_dqn.envs.spaces import (
    Actions,
    DiscreteActions,
    ImageObservations,
    VectorObservations,
    rebuild,
)
from per_dqn.errors import RunError, SettingsError
from per_dqn.networks.greedy import Greedy
from per_dqn.networks.layers import set_noise
from per_dqn.run.archive import read_archive
from per_dqn.run.folder import RunFolder


class Policy(nn.Module):
    """Greedy actions for the environment's own observations.

    `act` takes one observation. Calling the module takes a batch as a tensor, and is what the
    ONNX export holds; for `Tuple` and `Dict` spaces its rows are `gymnasium.spaces.flatten(obs)`.
    """

    def __init__(self, greedy: Greedy, task: Task) -> None:
        super().__init__()
        observations, self.task = task.observations, task
        self.observation_space, self.action_space = observations.space, task.actions.space
        is_image = isinstance(observations, ImageObservations)
        self.encode = _EncodeImage(observations) if is_image else _EncodeVector(observations)
        self.greedy = greedy
        self.decode = _Decode(task.actions)

    def forward(self, obs: Tensor) -> Tensor:
        return self.decode(self.greedy(self.encode(obs)))

    @torch.inference_mode()
    def act(self, obs: Any) -> Any:
        """An action for `env.step`."""
        row = torch.from_numpy(self.task.observations.encode(obs))
        action = self.greedy(row[None].to(next(self.parameters()).device))
        return self.task.actions.decode(action.cpu().numpy()[0])


def load_policy(run_dir: str | os.PathLike[str], which: str = "best") -> Policy:
    """The run's `"best"` or `"last"` policy, on the CPU. It needs no environment."""
    if which not in ("best", "last"):
        raise SettingsError(f'which must be "best" or "last", got {which!r}')
    folder = RunFolder(os.fspath(run_dir))
    path = folder.policy_file(which)
    if not path.is_file():
        folder.read_settings()
        first = "evaluation" if which == "best" else "checkpoint"
        raise RunError(f"{folder.path} has no {which} policy before its first {first}")
    with read_archive(path) as stored, torch.random.fork_rng(devices=[]):
        settings = validate(stored["settings"])
        observed, acted = rebuild(stored["observation_space"]), rebuild(stored["action_space"])
        task = Task.of(settings, observed, acted)
        greedy = build_policy(settings, task)
        load_weights(greedy, stored["weights"])
    set_noise(greedy, False)
    return Policy(greedy, task).eval()


class _EncodeVector(nn.Module):
    """`VectorObservations.encode` for a batch of tensors."""

    centre: Tensor
    gain: Tensor
    column: Tensor
    category: Tensor

    def __init__(self, observations: Any) -> None:
        super().__init__()
        assert isinstance(observations, VectorObservations)
        space, self._scaled = observations.space, observations.scaled
        self._one_hot = isinstance(space, spaces.Discrete | spaces.MultiDiscrete)
        self.register_buffer("centre", torch.tensor(observations.centre))
        self.register_buffer("gain", torch.tensor(observations.gain))
        if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            counts = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
            starts = np.ravel(space.start).astype(np.int64)
            values = [start + np.arange(count) for start, count in zip(starts, counts, strict=True)]
            self.register_buffer("column", torch.tensor(np.repeat(range(len(counts)), counts)))
            self.register_buffer("category", torch.tensor(np.concatenate(values)))

    def forward(self, obs: Tensor) -> Tensor:
        rows = obs.unsqueeze(-1).flatten(1)
        if self._one_hot:
            rows = rows.long().index_select(1, self.column) == self.category
        return (rows.float() - self.centre) * self.gain if self._scaled else rows.float()


class _EncodeImage(nn.Module):
    """`ImageObservations.encode` for a batch of tensors."""

    def __init__(self, observations: Any) -> None:
        super().__init__()
        self._shape, self._channels_last = observations.shape, observations.channels_last

    def forward(self, obs: Tensor) -> Tensor:
        images = obs.float()
        return (images.movedim(-1, -3) if self._channels_last else images).reshape(-1, *self._shape)


class _Decode(nn.Module):
    """The actions' `decode` for a batch of tensors."""

    bounds: Tensor

    def __init__(self, actions: Actions) -> None:
        super().__init__()
        self._start = actions.start if isinstance(actions, DiscreteActions) else None
        if not isinstance(actions, DiscreteActions):
            rows = actions.centre, actions.reach, actions.space.low, actions.space.high
            self.register_buffer("bounds", torch.tensor(np.array(rows)))

    def forward(self, action: Tensor) -> Tensor:
        if self._start is not None:
            return action + self._start
        centre, reach, low, high = self.bounds.unbind()
        scaled = centre + reach * action.to(centre.dtype).reshape(-1, *centre.shape)
        return torch.minimum(torch.maximum(scaled, low), high)
