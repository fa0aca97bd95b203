"""A linear recurrence over time, as one operation, so that the compiler need not unroll it."""

from typing import Any

import torch
from torch import Tensor


def scan(factors: Tensor, terms: Tensor) -> Tensor:
    """`h[t] = factors[t] * h[t - 1] + terms[t]`, from `h[0] = terms[0]`. A factor of 0 resets.

    Both are [time, ..., parts, features]: one part for real numbers, and two for complex ones.
    """
    return _Scan.apply(factors.expand_as(terms), terms)


def times(a: Tensor, b: Tensor, conjugate: bool = False) -> Tensor:
    """The product of such numbers, with `a` conjugated on request."""
    if a.shape[-2] == 1:
        return a * b
    (real, turn), (x, y) = a.unbind(-2), b.unbind(-2)
    turn = -turn if conjugate else turn
    return torch.stack([real * x - turn * y, real * y + turn * x], -2)


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, factors: Tensor, terms: Tensor) -> Tensor:
        states = torch.ops.per_dqn.scan(factors[1:], terms, False)
        context.save_for_backward(factors, states)
        return states

    @staticmethod
    def backward(context: Any, slopes: Tensor) -> tuple[Tensor, Tensor]:
        factors, states = context.saved_tensors
        of_terms = torch.ops.per_dqn.scan(factors[1:], slopes, True)
        of_factors = times(states[:-1], of_terms[1:], conjugate=True)
        return torch.cat([torch.zeros_like(states[:1]), of_factors]), of_terms


def _by_doubling(links: Tensor, terms: Tensor, adjoint: bool) -> Tensor:
    """`links[t]` joins steps t and t + 1. The adjoint runs backwards, with their conjugates.

    After each round a state holds twice as many terms, and a link spans twice as many steps.
    """
    states, span = terms.clone(memory_format=torch.contiguous_format), 1
    while span < len(states):
        earlier, later = states[:-span], states[span:]
        source, target = (later, earlier) if adjoint else (earlier, later)
        target += times(links, source, adjoint)
        links, span = times(links[:-span], links[span:]), 2 * span
    return states


_library = torch.library.Library("per_dqn", "FRAGMENT")
_library.define("scan(Tensor links, Tensor terms, bool adjoint) -> Tensor")
_library.impl("scan", _by_doubling, "CompositeExplicitAutograd")
