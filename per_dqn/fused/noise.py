"""Noisy layers. A pass runs on weights that have the noise added, as a plain layer would."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from per_dqn.fused.optimizer import GRADIENTS, NOISY, FlatAdam
from per_dqn.fused.program import Call, call
from per_dqn.fused.stack import Group
from per_dqn.jit import recorded
from per_dqn.networks.layers import NoisyLinear


class Noise:
    """One pass's noise for `network`, whose weights lie in `row`. Plain layers have none."""

    def __init__(self, flat: FlatAdam, row: int, network: nn.Module, online: nn.Module) -> None:
        self._flat, self._row = flat, row
        # Torch's generator, called in torch's order: both backends then see the same noise.
        self._draws = [(layer, torch.zeros(sum(layer.weight.shape))) for layer in _noisy(network)]
        self._noises = {
            layer: draws.numpy()
            for layer, (_, draws) in zip(_noisy(online), self._draws, strict=True)
        }

    def weights(self, group: Group) -> tuple[np.ndarray, np.ndarray]:
        """They hold from `add` until the next pass's."""
        return self._flat.weights(NOISY if group[0] in self._noises else self._row)(group)

    def draw(self) -> None:
        for layer, draws in self._draws:
            if layer.noisy:
                draws.normal_()
            else:
                draws.zero_()

    def add(self) -> Iterator[Call]:
        for layer, noise in self._noises.items():
            out, _ = self._views(NOISY, layer)
            means, stds = self._views(self._row, layer)
            yield call(_add, *out, *means, *stds, noise)

    def std_gradients(self) -> Iterator[Call]:
        for layer, noise in self._noises.items():
            d_means, d_stds = self._views(GRADIENTS, layer)
            yield call(_std_gradients, *d_stds, *d_means, noise)

    def _views(self, row: int, layer: Any) -> list[list[np.ndarray]]:
        pairs = (layer.weight, layer.bias), (layer.weight_std, layer.bias_std)
        return [[self._flat.view(row, tensor) for tensor in pair] for pair in pairs]


def _noisy(network: nn.Module) -> list[NoisyLinear]:
    return [module for module in network.modules() if type(module) is NoisyLinear]


@recorded
def _add(
    out_weight: np.ndarray,
    out_bias: np.ndarray,
    weight: np.ndarray,
    bias: np.ndarray,
    weight_std: np.ndarray,
    bias_std: np.ndarray,
    noise: np.ndarray,
) -> None:
    """`noise` holds a normal draw for each output, then for each input, and is left as factors."""
    for i in range(len(noise)):
        noise[i] = np.copysign(np.sqrt(abs(noise[i])), noise[i])
    of_inputs = noise[len(bias) :]
    for j in range(len(bias)):
        factor = noise[j]
        out_bias[j] = bias[j] + bias_std[j] * factor
        for k in range(len(of_inputs)):
            out_weight[j, k] = weight[j, k] + weight_std[j, k] * (factor * of_inputs[k])


@recorded
def _std_gradients(
    d_weight_std: np.ndarray,
    d_bias_std: np.ndarray,
    d_weight: np.ndarray,
    d_bias: np.ndarray,
    noise: np.ndarray,
) -> None:
    of_inputs = noise[len(d_bias) :]
    for j in range(len(d_bias)):
        factor = noise[j]
        d_bias_std[j] = d_bias[j] * factor
        for k in range(len(of_inputs)):
            d_weight_std[j, k] = d_weight[j, k] * (factor * of_inputs[k])
