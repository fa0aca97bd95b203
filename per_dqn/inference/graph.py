"""The spaces' `encode` and `decode` on batches of tensors, so that an export holds them."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from per_dqn.envs.actions import Actions, ContinuousActions, ProductActions
from per_dqn.envs.observations import (
    ImageObservations,
    MixedObservations,
    Observations,
    VectorObservations,
)
from per_dqn.envs.spaces import leaves


def encoder(observations: Observations) -> nn.Module:
    if isinstance(observations, MixedObservations):
        return _EncodeMixed(observations)
    is_image = isinstance(observations, ImageObservations)
    return _EncodeImage(observations) if is_image else _EncodeVector(observations)


class _EncodeVector(nn.Module):
    """`VectorObservations.encode` for a batch of tensors."""

    source: Tensor
    origin: Tensor
    gain: Tensor
    column: Tensor
    category: Tensor

    def __init__(self, observations: Any) -> None:
        super().__init__()
        assert isinstance(observations, VectorObservations)
        space, self._converts = observations.space, observations.converts
        self._one_hot = isinstance(space, spaces.Discrete | spaces.MultiDiscrete)
        for name in "source", "origin", "gain":
            self.register_buffer(name, torch.tensor(getattr(observations, name)))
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
        if not self._converts:
            return rows.float()
        return (rows.double().index_select(1, self.source) - self.origin).float() * self.gain


class _EncodeImage(nn.Module):
    """`ImageObservations.encode` for a batch of tensors."""

    def __init__(self, observations: Any) -> None:
        super().__init__()
        self._shape, self._channels_last = observations.shape, observations.channels_last
        self._origin = observations.origin

    def forward(self, obs: Tensor) -> Tensor:
        images = (obs.double() - self._origin if self._origin else obs).float()
        return (images.movedim(-1, -3) if self._channels_last else images).reshape(-1, *self._shape)


class _EncodeMixed(nn.Module):
    """From rows of `gymnasium.spaces.flatten` to the images and then the rest."""

    def __init__(self, observations: MixedObservations) -> None:
        super().__init__()
        self._apart = observations.apart
        self._sizes = [spaces.flatdim(leaf) for leaf in leaves(observations.space)]
        self._shapes = [image.space.shape for image in observations.images]
        self.images = nn.ModuleList(map(_EncodeImage, observations.images))
        self.rest = nn.ModuleList(map(_EncodeVector, observations.rest))

    def forward(self, obs: Tensor) -> Tensor:
        images, rest = self._apart(obs.split(self._sizes, 1))
        triples = zip(self.images, images, self._shapes, strict=True)
        parts = [encode(flat.unflatten(1, shape)).flatten(1) for encode, flat, shape in triples]
        return torch.cat([*parts, *(encode(torch.cat(rest, 1)) for encode in self.rest)], 1)


class Decode(nn.Module):
    bounds: Tensor
    table: Tensor

    def __init__(self, actions: Actions) -> None:
        super().__init__()
        self._actions = actions
        self._dtype = torch.from_numpy(np.zeros(0, actions.space.dtype)).dtype
        if isinstance(actions, ProductActions):
            self.register_buffer("table", torch.tensor(actions.table))
        elif isinstance(actions, ContinuousActions):
            rows = actions.centre, actions.reach, actions.space.low, actions.space.high
            self.register_buffer("bounds", torch.tensor(np.array(rows)))

    def forward(self, action: Tensor) -> Tensor:
        if isinstance(self._actions, ProductActions):
            return self.table.index_select(0, action)
        if not isinstance(self._actions, ContinuousActions):
            return (action + self._actions.start).to(self._dtype)
        centre, reach, low, high = self.bounds.unbind()
        scaled = centre + reach * action.to(centre.dtype).reshape(-1, *centre.shape)
        return torch.minimum(torch.maximum(scaled, low), high)
