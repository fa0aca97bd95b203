"""Adam with gradient clipping, as one fused call.

`torch.optim` would spend over a second on imports, and more per step than a small update takes.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

BETA1, BETA2 = 0.9, 0.999
CLIP_EPS = 1e-6  # As in torch.nn.utils.clip_grad_norm_.
# On Apple's MPS the fused call ignores `grad_scale`, and so would not clip.
_FUSED_ON = "cpu", "cuda"


class Adam:
    def __init__(self, parameters: Iterable[Tensor], eps: float, max_norm: float | None) -> None:
        self.parameters = [parameter for parameter in parameters if parameter.requires_grad]
        self.means = [torch.zeros_like(parameter) for parameter in self.parameters]
        self.squares = [torch.zeros_like(parameter) for parameter in self.parameters]
        self.count = 0
        self.eps, self.max_norm = eps, max_norm
        self._step = torch.zeros((), device=self.parameters[0].device)

    def minimize(self, loss: Tensor, lr: float) -> None:
        """One step down the gradient, for this optimiser's parameters alone."""
        for parameter in self.parameters:
            parameter.grad = None
        loss.backward(inputs=self.parameters)
        self.step(lr)

    def step(self, lr: float) -> None:
        """One step down the gradients that the parameters hold."""
        self.count += 1
        rows = zip(self.parameters, self.means, self.squares, strict=True)
        used = [(weight, weight.grad, *rest) for weight, *rest in rows if weight.grad is not None]
        weights, gradients, means, squares = zip(*used, strict=True)
        with torch.no_grad():
            if self._step.device.type not in _FUSED_ON or not hasattr(torch, "_fused_adam_"):
                return self._plain_step(lr, used, self._divisor(gradients))
            torch._fused_adam_(
                weights,
                gradients,
                means,
                squares,
                [],
                [self._step.fill_(self.count)] * len(used),
                lr=lr,
                beta1=BETA1,
                beta2=BETA2,
                weight_decay=0.0,
                eps=self.eps,
                amsgrad=False,
                maximize=False,
                grad_scale=self._divisor(gradients),
            )

    def state_dict(self) -> dict[str, Any]:
        return {"count": self.count, "means": self.means, "squares": self.squares}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.count = state["count"]
        for name in ("means", "squares"):
            for moment, stored in zip(getattr(self, name), state[name], strict=True):
                moment.copy_(torch.as_tensor(stored))

    def _plain_step(self, lr: float, rows: list[tuple[Any, ...]], divisor: Tensor | None) -> None:
        """The same from public operations."""
        first, second = 1 - BETA1**self.count, 1 - BETA2**self.count
        for weight, gradient, mean, square in rows:
            if divisor is not None:
                gradient.div_(divisor)
            mean.lerp_(gradient, 1 - BETA1)
            square.mul_(BETA2).addcmul_(gradient, gradient, value=1 - BETA2)
            weight.addcdiv_(mean, (square / second).sqrt_().add_(self.eps), value=-lr / first)

    def _divisor(self, gradients: tuple[Tensor, ...]) -> Tensor | None:
        if self.max_norm is None:
            return None
        norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
        return norm.add_(CLIP_EPS).div_(self.max_norm).clamp_(min=1.0)
