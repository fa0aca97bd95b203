"""Values that change over a run. Each is a function of the step, so none has state to lose."""

from dataclasses import dataclass

import numpy as np

from per_dqn.jit import Call, also_in_kernels, kernel


@dataclass(frozen=True, slots=True)
class Linear:
    """From `start` at step 0 to `end` at step `duration`, and `end` from then on."""

    start: float
    end: float
    duration: float

    def at(self, step: int) -> float:
        return _linear(self.start, self.end, self.duration, step)

    def following(self, step: np.ndarray, out: np.ndarray) -> Call:
        """What puts `at(step)` into `out[0]`."""
        return Call(_put, float(self.start), float(self.end), float(self.duration), step, out)


@also_in_kernels
def _linear(start: float, end: float, duration: float, step: int) -> float:
    return end if step >= duration else start + (end - start) * (step / duration)


@kernel
def _put(start: float, end: float, duration: float, step: int, out: np.ndarray) -> None:
    out[0] = _linear(start, end, duration, step)
