"""The built-in network: an MLP for vectors, with convolutions in front for images."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise

import torch
from torch import nn

from per_dqn.errors import SettingsError
from per_dqn.networks.layers import Dueling, NoisyLinear, ReLUOrSiLU

Convolutions = Sequence[Sequence[int]]  # channels, kernel, stride

_ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "relu": partial(nn.ReLU, inplace=True),
    "silu": nn.SiLU,
    "auto": ReLUOrSiLU,
}
_NATURE = ((32, 8, 4), (64, 4, 2), (64, 3, 1))


class Network(nn.Sequential):
    """Maps [batch, *input_shape] to [batch, outputs].

    A dueling head shares an MLP's hidden layers. After convolutions each of its two streams has
    its own, as in the paper. `atoms` is the number of outputs for one action. `layer_norm` puts
    one before each hidden linear layer's activation.
    """

    def __init__(
        self,
        input_shape: Sequence[int],
        outputs: int,
        hidden: Sequence[int] = (64, 64),
        dueling: bool = False,
        conv: Convolutions | None = None,
        atoms: int = 1,
        noise_std: float | None = None,
        layer_norm: bool = False,
        activation: str = "relu",
    ) -> None:
        def linear(inputs: int, outputs: int) -> nn.Module:
            if noise_std is None:
                return nn.Linear(inputs, outputs)
            return NoisyLinear(inputs, outputs, noise_std)

        def hidden_layers(inputs: int) -> list[nn.Module]:
            layers: list[nn.Module] = []
            for pair in pairwise([inputs, *hidden]):
                # Noise on the layer that reads the observation would drown a few small numbers.
                make = linear if layers or is_image else nn.Linear
                layers += [make(*pair), *[nn.LayerNorm(pair[1])] * bool(layer_norm)]
                layers.append(_ACTIVATIONS[activation]())
            return layers

        is_image = len(input_shape) == 3
        torso, features = _convolutions(input_shape, conv) if is_image else ([], input_shape[0])
        last_width = hidden[-1] if hidden else features
        if not dueling:
            head = [*hidden_layers(features), linear(last_width, outputs)]
        elif is_image:
            value, advantage = (
                nn.Sequential(*hidden_layers(features), linear(last_width, size))
                for size in (atoms, outputs)
            )
            head = [Dueling(value, advantage)]
        else:
            streams = linear(last_width, atoms), linear(last_width, outputs)
            head = [*hidden_layers(features), Dueling(*streams)]
        super().__init__(*torso, *head)


def _convolutions(shape: Sequence[int], conv: Convolutions | None) -> tuple[list[nn.Module], int]:
    channels, height, width = shape
    layers: list[nn.Module] = []
    for outputs, kernel, stride in _fitting(min(height, width)) if conv is None else conv:
        if kernel > min(height, width):
            raise SettingsError(
                f"network.conv: a kernel of {kernel} does not fit an input of {height}x{width}"
            )
        layer = nn.Conv2d(channels, outputs, kernel, stride)
        layer.weight.data = layer.weight.data.contiguous(memory_format=torch.channels_last)
        layers += [layer, nn.ReLU(inplace=True)]
        channels = outputs
        height, width = (height - kernel) // stride + 1, (width - kernel) // stride + 1
    return [*layers, nn.Flatten()], channels * height * width


def _fitting(side: int) -> Convolutions:
    if side >= 48:
        return _NATURE
    if side >= 16:
        return (32, 4, 2), (32, 3, 1)
    return ((16, min(side, 3), 1),)
