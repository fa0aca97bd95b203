"""The fused twin of DQN."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from per_dqn.agents.dqn import DQN
from per_dqn.agents.exploration import Masks
from per_dqn.agents.target_rules import Double
from per_dqn.fused import kernels
from per_dqn.fused.tiles import BLOCK, TILE_COLUMNS
from per_dqn.networks.layers import Dueling, ToFloat
from per_dqn.replay import Batch

Layer = list[nn.Linear]  # One module, or a dueling head's advantage and value.


class NotFusable(Exception):
    """The message says why the kernels can't stand in for this learner."""


class FusedDQN:
    """Works on the learner's own networks and optimiser, their tensors now views of flat arrays."""

    def __init__(self, learner: DQN) -> None:
        online, target = _layers(learner.online), _layers(learner.target)
        self._learner, self.settings = learner, learner.settings
        settings, dueling = self.settings, len(online[-1]) == 2
        scaling = learner.scaling
        self._value = scaling.value.numpy() if scaling.scales_values else None
        self._columns = None
        if scaling.scales_observations:
            self._columns = scaling.centre.numpy(), scaling.gain.numpy(), scaling.limit.numpy()
        self._adam = learner.optimizers["policy"]
        self._shape = settings.batch_size, online[0][0].in_features
        self._actions = online[-1][0].out_features
        self._layers, self._scratch = _plan(online, settings.batch_size)
        self._rows = np.zeros((len(online) + 1, self._layers[:, :2].max()), np.float32)
        self._state = _aligned_rows(5, sum(weights.numel() for weights in _tensors(online)))
        self._weights = self._state[kernels.ONLINE]
        self._adopt(online, target)
        squared = settings.loss == "mse"  # That is twice a Huber loss that never turns linear.
        self._options = np.zeros(6)
        self._options[kernels.DOUBLE] = type(learner.rule) is Double
        self._options[kernels.DUELING] = dueling
        self._options[kernels.HUBER_DELTA] = math.inf if squared else settings.huber_delta
        self._options[kernels.LOSS_SCALE] = 2.0 if squared else 1.0
        self._options[kernels.MAX_NORM] = settings.max_grad_norm or math.inf
        self._options[kernels.ADAM_EPS] = settings.adam_eps

    def update(self, batch: Batch, lr: float) -> np.ndarray:
        errors = self._backpropagate(batch)
        self._learner.updates += 1
        self._adam.count += 1
        kernels.adam(self._state, self._options, lr, self._adam.count)
        if self._learner.updates % self.settings.target_every == 0:
            kernels.follow(self._state, self.settings.tau)
        return errors

    def act(self, observations: Sequence[np.ndarray], masks: Masks) -> list[Any]:
        weights, layers, rows, actions = self._weights, self._layers, self._rows, self._actions
        if self._columns:
            observations = self._scaled(np.array(observations))  # type: ignore[assignment]
        return [
            kernels.best_action(weights, layers, rows, np.asarray(obs, np.float32), actions)
            for obs in observations
        ]

    def _scaled(self, obs: np.ndarray) -> np.ndarray:
        assert self._columns is not None
        scaled = np.empty_like(obs)
        kernels.scale_observations(scaled, obs, *self._columns)
        return scaled

    def _backpropagate(self, batch: Batch) -> np.ndarray:
        obs, action, reward, next_obs, discount, weights, _ = batch
        size = self._shape[0]
        if not (
            obs.shape == next_obs.shape == self._shape
            and len(action) == len(reward) == len(discount) == len(weights) == size
        ):
            raise ValueError(f"expected observations of shape {self._shape}, got {obs.shape}")
        if obs.dtype != np.float32:
            obs, next_obs = obs.astype(np.float32), next_obs.astype(np.float32)
        if self._columns:
            obs, next_obs = self._scaled(obs), self._scaled(next_obs)
        if self._value is not None:
            reward = reward.copy()
            kernels.scale_rewards(reward, discount, batch.span, self._value)
        errors = np.empty(size)
        loss, mean_value = kernels.gradients(
            self._state,
            self._layers,
            self._scratch,
            self._options,
            obs,
            action,
            reward,
            next_obs,
            discount,
            weights,
            errors,
        )
        self._learner.note(loss, mean_value)
        return errors

    def _adopt(self, online: list[Layer], target: list[Layer]) -> None:
        """Move every tensor into its row of the state."""
        adam, state = self._adam, torch.from_numpy(self._state)
        moments = dict(
            zip(adam.parameters, zip(adam.means, adam.squares, strict=True), strict=True)
        )
        start = 0
        for weights, target_weights in zip(_tensors(online), _tensors(target), strict=True):
            views = state[:, start : start + weights.numel()].unflatten(1, weights.shape)
            for tensor, view in zip(
                (weights, target_weights, *moments[weights]), views, strict=False
            ):
                tensor.data = view.copy_(tensor.detach())
            start += weights.numel()


def _layers(network: nn.Module) -> list[Layer]:
    """The network's linear layers, if it is nothing but those with a ReLU between each two."""
    modules = list(_leaves(network))
    layers: list[Any] = [[module] for module in modules[::2]]
    if type(head := modules[-1]) is Dueling:
        layers[-1] = [head.advantage, head.value]
    linears = [module for layer in layers for module in layer]
    if not (
        len(modules) % 2
        and all(type(module) is nn.ReLU for module in modules[1::2])
        and all(type(module) is nn.Linear and module.bias is not None for module in linears)
        and len(set(_tensors(layers))) == 2 * len(linears)
        and not any(
            module._forward_hooks or module._forward_pre_hooks for module in network.modules()
        )
    ):
        raise NotFusable("the network is not a plain stack of Linear and ReLU layers")
    if len({weights.requires_grad for weights in _tensors(layers)}) > 1:
        raise NotFusable("some of the network's weights are frozen")
    return layers


def _leaves(module: nn.Module) -> Iterator[nn.Module]:
    if type(module).forward is nn.Sequential.forward:
        for child in module._modules.values():  # children() would skip a ReLU that is used twice.
            assert child is not None
            yield from _leaves(child)
    elif not (type(module) in (nn.Identity, nn.Flatten) or _only_converts(module)):
        yield module


def _only_converts(module: nn.Module) -> bool:
    return type(module) is ToFloat and module.gain == 1.0


def _tensors(layers: list[Layer]) -> list[Tensor]:
    """In flat order: a layer's weights, then its biases."""
    names = "weight", "bias"
    return [getattr(module, name) for layer in layers for name in names for module in layer]


def _plan(layers: list[Layer], batch_size: int) -> tuple[np.ndarray, np.ndarray]:
    """The kernels' table of layers, and scratch space to match."""
    stride = _round_up(batch_size, TILE_COLUMNS)
    table, weights_at, input_at, longest = [], 0, 0, 0
    for layer in layers:
        inputs, outputs = layer[0].in_features, sum(module.out_features for module in layer)
        biases_at = weights_at + inputs * outputs
        output_at = input_at + _round_up(inputs, BLOCK) * stride
        table.append((inputs, outputs, weights_at, biases_at, input_at, output_at))
        weights_at, input_at = biases_at + outputs, output_at
        transposed = _round_up(inputs, TILE_COLUMNS) * max(stride, outputs)
        longest = max(longest, transposed, output_at + outputs * stride)
    scratch = _aligned_rows(5, longest)
    scratch[kernels.ONES] = 1.0
    return np.array(table), scratch


def _aligned_rows(rows: int, length: int) -> np.ndarray:
    """Zeroed rows that each begin on a cache line, as torch's allocations do."""
    return torch.zeros(rows, _round_up(length, 16)).numpy()


def _round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
