"""Values that change over a run. Each is a function of the step, so none has state to lose."""

import functools
from collections.abc import Callable

import numpy as np

from per_dqn.jit import Call, also_in_kernels, kernel


class Linear:
    """`at(step)` goes from `start` at step 0 to `end` at step `duration`, and stays there."""

    def __init__(self, start: float, end: float, duration: float) -> None:
        self._line = float(start), float(end), float(duration)
        self.at: Callable[[int], float] = functools.partial(_linear, *self._line)

    def following(self, step: np.ndarray, out: np.ndarray) -> Call:
        """What puts `at(step)` into `out[0]`."""
        return Call(_put, *self._line, step, out)


@also_in_kernels
def _linear(start: float, end: float, duration: float, step: int) -> float:
    return end if step >= duration else start + (end - start) * (step / duration)


@kernel
def _put(start: float, end: float, duration: float, step: int, out: np.ndarray) -> None:
    out[0] = _linear(start, end, duration, step)
