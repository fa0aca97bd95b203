"""Adam with gradient clipping.

`torch.optim` would spend over a second on imports, and more per step than a small update takes.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

BETA1, BETA2 = 0.9, 0.999
CLIP_EPS = 1e-6  # As in torch.nn.utils.clip_grad_norm_.
# torch has the step as one private call. On Apple's MPS it ignores `grad_scale`, and does not clip.
_fused_adam: Any = getattr(torch, "_fused_adam_", None)
_ONE_CALL_ON = ("cpu", "cuda") if _fused_adam else ()
_TINY = 1e-30


def minimize(loss: Tensor, optimizers: Sequence["Adam"], lr: Any) -> None:
    """One step down the gradient, for these optimisers' parameters alone."""
    parameters = [parameter for adam in optimizers for parameter in adam.parameters]
    for parameter in parameters:
        parameter.grad = None
    loss.backward(inputs=[parameter for parameter in parameters if parameter.requires_grad])
    for adam in optimizers:
        adam.step(lr)


class _Slot(NamedTuple):
    """What Adam keeps of one parameter. Those that began to learn together share a count."""

    weight: Tensor
    mean: Tensor
    square: Tensor
    steps: Tensor  # The count. It sticks at 2^24, long after it matters.

    @classmethod
    def of(cls, weight: Tensor, count: Tensor) -> "_Slot":
        return cls(weight, torch.zeros_like(weight), torch.zeros_like(weight), count)


class Adam:
    def __init__(self, parameters: Iterable[Tensor], eps: float, max_norm: float | None) -> None:
        self.eps, self.max_norm = eps, max_norm
        self._slots: list[_Slot] = []
        self.adopt(parameters)

    @property
    def parameters(self) -> list[Tensor]:
        return [slot.weight for slot in self._slots]

    def adopt(self, parameters: Iterable[Tensor]) -> None:
        """These are the parameters now. One that is new, or newly thawed, starts afresh."""
        self._offered, held = list(parameters), {id(slot.weight): slot for slot in self._slots}
        wanted = [each for each in self._offered if each.requires_grad or id(each) in held]
        if [*map(id, wanted)] != [*held]:
            count = self._offered[0].new_zeros(())
            self._slots = [held.get(id(each)) or _Slot.of(each, count) for each in wanted]

    def minimize(self, loss: Tensor, lr: Any) -> None:
        minimize(loss, [self], lr)

    @torch.no_grad()
    def step(self, lr: Any) -> None:
        """One step down the gradients that the parameters hold. The compiler's `lr` is a tensor."""
        used = [(slot.weight.grad, *slot) for slot in self._slots if slot.weight.grad is not None]
        if not used:
            return
        gradients, weights, means, squares, counts = zip(*used, strict=True)
        divisor = self._clipping(gradients)
        for count in dict.fromkeys(counts):
            count.add_(1)
        if counts[0].device.type in _ONE_CALL_ON and not isinstance(lr, Tensor):
            options = {"lr": lr, "beta1": BETA1, "beta2": BETA2, "eps": self.eps}
            options |= {"weight_decay": 0.0, "amsgrad": False, "maximize": False}
            state: Any = weights, gradients, means, squares, [], counts
            return _fused_adam(*state, grad_scale=divisor, **options)

        corrections, share = {}, 1 if divisor is None else 1 / divisor
        for count in dict.fromkeys(counts):
            first, second = (-(count * math.log(beta)).expm1() for beta in (BETA1, BETA2))
            corrections[count] = lr / first, second.rsqrt()
        for gradient, weight, mean, square, count in used:
            clipped, (size, unbias) = gradient * share, corrections[count]
            mean.lerp_(clipped, 1 - BETA1)
            square.mul_(BETA2).addcmul_(clipped, clipped, value=1 - BETA2)
            weight.sub_(size * mean / (square.sqrt() * unbias + self.eps))

    def forget_tiny_moments(self) -> None:
        """Behind a dead unit they decay into denormals, which are very slow on some CPUs."""
        for slot in self._slots:
            for moment in slot.mean, slot.square:
                moment.masked_fill_(moment.abs() < _TINY, 0.0)

    def state_dict(self) -> dict[str, Any]:
        places = {id(weight): place for place, weight in enumerate(self._offered)}
        return {
            "places": [places[id(slot.weight)] for slot in self._slots],
            "counts": [int(slot.steps) for slot in self._slots],
            "means": [slot.mean for slot in self._slots],
            "squares": [slot.square for slot in self._slots],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Without `places`, the moments are those of the parameters that it has now."""
        places = state["places"]
        weights = self.parameters if places is None else [self._offered[n] for n in places]
        counts = {count: self._offered[0].new_full((), count) for count in state["counts"]}
        self._slots = list(map(_Slot.of, weights, map(counts.__getitem__, state["counts"])))
        for slot, mean, square in zip(self._slots, state["means"], state["squares"], strict=True):
            slot.mean.copy_(torch.as_tensor(mean, device="cpu"))
            slot.square.copy_(torch.as_tensor(square, device="cpu"))

    def _clipping(self, gradients: tuple[Tensor, ...]) -> Tensor | None:
        """What the gradients are divided by."""
        if self.max_norm is None:
            return None
        norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
        return norm.add_(CLIP_EPS).div_(self.max_norm).clamp_(min=1.0)
