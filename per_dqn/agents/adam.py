"""Adam with gradient clipping.

`torch.optim` would spend over a second on imports, and more per step than a small update takes.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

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


class Adam:
    def __init__(self, parameters: Iterable[Tensor], eps: float, max_norm: float | None) -> None:
        self.parameters = [parameter for parameter in parameters if parameter.requires_grad]
        self.means = [torch.zeros_like(parameter) for parameter in self.parameters]
        self.squares = [torch.zeros_like(parameter) for parameter in self.parameters]
        self.count = self.parameters[0].new_zeros(())  # It sticks at 2^24, long after it matters.
        self.eps, self.max_norm = eps, max_norm

    def minimize(self, loss: Tensor, lr: Any) -> None:
        minimize(loss, [self], lr)

    @torch.no_grad()
    def step(self, lr: Any) -> None:
        """One step down the gradients that the parameters hold. The compiler's `lr` is a tensor."""
        rows = zip(self.parameters, self.means, self.squares, strict=True)
        used = [(weight, weight.grad, *rest) for weight, *rest in rows if weight.grad is not None]
        weights, gradients, means, squares = zip(*used, strict=True)
        divisor = self._clipping(gradients)
        self.count.add_(1)
        if self.count.device.type in _ONE_CALL_ON and not isinstance(lr, Tensor):
            options = {"lr": lr, "beta1": BETA1, "beta2": BETA2, "eps": self.eps}
            options |= {"weight_decay": 0.0, "amsgrad": False, "maximize": False}
            state: Any = weights, gradients, means, squares, [], [self.count] * len(used)
            return _fused_adam(*state, grad_scale=divisor, **options)

        first, second = (-(self.count * math.log(beta)).expm1() for beta in (BETA1, BETA2))
        size, unbias, share = lr / first, second.rsqrt(), 1 if divisor is None else 1 / divisor
        for weight, gradient, mean, square in used:
            clipped = gradient * share
            mean.lerp_(clipped, 1 - BETA1)
            square.mul_(BETA2).addcmul_(clipped, clipped, value=1 - BETA2)
            weight.sub_(size * mean / (square.sqrt() * unbias + self.eps))

    def forget_tiny_moments(self) -> None:
        """Behind a dead unit they decay into denormals, which are very slow on some CPUs."""
        for moment in (*self.means, *self.squares):
            moment.masked_fill_(moment.abs() < _TINY, 0.0)

    def state_dict(self) -> dict[str, Any]:
        return {"count": int(self.count), "means": self.means, "squares": self.squares}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.count.fill_(state["count"])
        for name in ("means", "squares"):
            for moment, stored in zip(getattr(self, name), state[name], strict=True):
                moment.copy_(torch.as_tensor(stored, device="cpu"))

    def _clipping(self, gradients: tuple[Tensor, ...]) -> Tensor | None:
        """What the gradients are divided by."""
        if self.max_norm is None:
            return None
        norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
        return norm.add_(CLIP_EPS).div_(self.max_norm).clamp_(min=1.0)
