"""Reads a torch network as a stack of layers with a ReLU between each two, or refuses it."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

from per_dqn.fused.refusal import NotFusable
from per_dqn.networks.layers import Critic, Dueling, NoisyLinear, ToFloat

Group = tuple[Any, ...]  # Modules that read the same input, and so make one product.
Layer = tuple[Group, ...]  # Groups that each read an equal share of the input.

_NOT_PLAIN = "the network is not a plain stack of Conv2d, Linear and ReLU layers"


class Stack(NamedTuple):
    """Under a dueling head, the advantages come first in each layer, and the value last."""

    layers: list[Layer]
    dueling: bool
    gain: float  # What the input is multiplied by.

    @property
    def groups(self) -> list[Group]:
        return [group for layer in self.layers for group in layer]

    @property
    def noisy(self) -> bool:
        return any(type(group[0]) is NoisyLinear for group in self.groups)


def critic_head(critic: Any) -> nn.Module:
    """The network of a critic that reads its observation as it is."""
    if (
        type(critic) is not Critic
        or type(critic.encoder) is not ToFloat
        or critic.encoder.gain != 1
    ):
        raise NotFusable("the fused actor-critics take vectors only")
    return critic.head


def read_stack(network: nn.Module) -> Stack:
    if any(_has_hooks(module) for module in network.modules()):
        raise NotFusable("the network has hooks")
    modules, gain = list(_leaves(network)), 1.0
    if modules and type(modules[0]) is ToFloat:
        gain = modules.pop(0).gain
    dueling = bool(modules) and type(modules[-1]) is Dueling
    if dueling:
        head = modules.pop()
        advantage, value = (_weighted(list(_leaves(part))) for part in (head.advantage, head.value))
        if [width(m) for m in advantage[:-1]] != [width(m) for m in value[:-1]]:
            raise NotFusable("the dueling streams differ in their hidden layers")
        trunk = _weighted([*modules, advantage[0]])[:-1]
        streams: list[Layer] = [((a,), (v,)) for a, v in zip(advantage, value, strict=True)]
        streams[0] = ((advantage[0], value[0]),)
    else:
        trunk, streams = _weighted(modules), []
    stack = Stack([((module,),) for module in trunk] + streams, dueling, gain)
    _check(stack)
    return stack


def width(*modules: Any) -> int:
    """How many outputs, or channels, the modules have between them."""
    return sum(len(module.weight) for module in modules)


def is_convolution(layer: Layer) -> bool:
    return type(layer[0][0]) is nn.Conv2d


def _weighted(modules: list[Any]) -> list[Any]:
    """The modules between the ReLUs."""
    if not len(modules) % 2 or any(type(module) is not nn.ReLU for module in modules[1::2]):
        raise NotFusable(_NOT_PLAIN)
    if any(type(module) not in (nn.Linear, NoisyLinear, nn.Conv2d) for module in modules[::2]):
        raise NotFusable(_NOT_PLAIN)
    return modules[::2]


def _check(stack: Stack) -> None:
    modules = [module for group in stack.groups for module in group]
    tensors = [tensor for module in modules for tensor in module.parameters()]
    if (
        any(module.bias is None for module in modules)
        or any(len(set(map(type, group))) > 1 for group in stack.groups)
        or len(set(tensors)) < len(tensors)
        or is_convolution(stack.layers[-1])
    ):
        raise NotFusable(_NOT_PLAIN)
    if len({tensor.requires_grad for tensor in tensors}) > 1:
        raise NotFusable("some of the network's weights are frozen")
    for layer in filter(is_convolution, stack.layers):
        (module, *others), *other_groups = layer
        if others or other_groups or not _is_plain_convolution(module):
            raise NotFusable("a convolution has padding, dilation or groups, or is in a stream")


def _is_plain_convolution(module: Any) -> bool:
    return (module.padding, module.dilation, module.groups) == ((0, 0), (1, 1), 1)


def _has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or any(tensor._backward_hooks for tensor in module.parameters(recurse=False))
        or "forward" in vars(module)
    )


def _leaves(module: nn.Module) -> Iterator[Any]:
    if type(module).forward is nn.Sequential.forward:
        for child in module._modules.values():  # children() would skip a ReLU that is used twice.
            assert child is not None
            yield from _leaves(child)
    elif type(module) is not nn.Identity and not _flattens_rows(module):
        yield module


def _flattens_rows(module: nn.Module) -> bool:
    return type(module) is nn.Flatten and (module.start_dim, module.end_dim) == (1, -1)
