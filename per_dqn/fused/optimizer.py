"""One optimiser's tensors as flat rows, with Adam and the target's update over them."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from per_dqn.agents.adam import BETA1, BETA2, CLIP_EPS, Adam
from per_dqn.fused import algebra
from per_dqn.fused.program import Call, call, numbers
from per_dqn.fused.refusal import NotFusable
from per_dqn.fused.stack import Group, Stack
from per_dqn.jit import recorded

ONLINE, TARGET, MEANS, SQUARES, GRADIENTS, NOISY = range(6)

Weights = Callable[[Group], tuple[np.ndarray, np.ndarray]]  # A group's weights and biases.

_TINY = np.float32(1e-30)


class FlatAdam:
    """Turns the tensors, their targets and their moments into views of `rows`.

    So torch sees every step, and checkpoints, evaluation and export have one format.
    """

    def __init__(
        self, adam: Adam, tensors: Sequence[Tensor], targets: Sequence[Tensor] = ()
    ) -> None:
        if set(adam.parameters) != set(tensors):
            raise NotFusable("the optimiser holds other weights than the network's layers")
        if any(tensor.dtype != torch.float32 for tensor in tensors):
            raise NotFusable("the weights are not float32")
        ends = np.cumsum([tensor.numel() for tensor in tensors]).tolist()
        self._starts = dict(zip(tensors, [0, *ends], strict=False))
        self.rows = algebra.zeros(NOISY + 1, algebra.round_up(ends[-1], algebra.LINE))
        self._adam = adam
        self._numbers = numbers(lr=0, count=0, eps=adam.eps, max_norm=adam.max_norm or math.inf)
        for row, owners, moved in (
            (MEANS, adam.parameters, adam.means),
            (SQUARES, adam.parameters, adam.squares),
            (TARGET, tensors, targets),
            (ONLINE, tensors, tensors),
        ):
            for owner, tensor in zip(owners, moved, strict=False):
                view = torch.from_numpy(self.view(row, owner))
                tensor.data = (view.movedim(3, 1) if view.ndim == 4 else view).copy_(
                    tensor.detach()
                )

    def view(self, row: int, *neighbours: Tensor) -> np.ndarray:
        """The tensors' place in a row, stacked. A convolution's channels come last."""
        first = neighbours[0]
        start, size = self._starts[first], sum(tensor.numel() for tensor in neighbours)
        shape = first.movedim(1, 3).shape if first.ndim == 4 else first.shape
        return self.rows[row, start : start + size].reshape((-1, *shape[1:]) if shape else ())

    def weights(self, row: int) -> Weights:
        return lambda group: (
            self.view(row, *(module.weight for module in group)),
            self.view(row, *(module.bias for module in group)),
        )

    def step(self) -> Call:
        rows = (self.rows[row] for row in (ONLINE, GRADIENTS, MEANS, SQUARES))
        return call(_adam, *rows, self._numbers)

    def prepare_step(self, lr: float) -> None:
        """Comes before each run of `step`."""
        self._adam.count += 1
        self._numbers.lr, self._numbers.count = lr, self._adam.count

    def follow(self, tau: float) -> Call:
        return call(_follow, self.rows[TARGET], self.rows[ONLINE], numbers(tau=tau))


def tensors_of(*stacks: Stack) -> list[Tensor]:
    """In flat order, in which the like tensors of a group are neighbours."""
    return [
        getattr(module, name)
        for stack in stacks
        for group in stack.groups
        for name, _ in group[0].named_parameters()
        for module in group
    ]


@recorded
def _adam(
    weight: np.ndarray, gradient: np.ndarray, mean: np.ndarray, square: np.ndarray, given: np.void
) -> None:
    clip = np.float32(1)
    if given["max_norm"] < math.inf:
        norm = math.sqrt(algebra.dot(gradient, gradient))
        clip = np.float32(min(1.0, given["max_norm"] / (norm + CLIP_EPS)))
    step_size = np.float32(given["lr"] / (1 - BETA1 ** given["count"]))
    unbias = np.float32(1 / math.sqrt(1 - BETA2 ** given["count"]))
    eps, zero = np.float32(given["eps"]), np.float32(0)
    for i in range(len(weight)):
        g = gradient[i] * clip
        m = mean[i] + np.float32(1 - BETA1) * (g - mean[i])
        v = np.float32(BETA2) * square[i] + np.float32(1 - BETA2) * g * g
        # Behind a dead unit the moments decay into denormals, which are very slow on some CPUs.
        mean[i], square[i] = zero if abs(m) < _TINY else m, zero if v < _TINY else v
        weight[i] -= step_size * m / (np.sqrt(v) * unbias + eps)


@recorded
def _follow(target: np.ndarray, online: np.ndarray, given: np.void) -> None:
    tau = np.float32(given["tau"])
    for i in range(len(target)):
        target[i] = online[i] if tau == 1 else target[i] + tau * (online[i] - target[i])
