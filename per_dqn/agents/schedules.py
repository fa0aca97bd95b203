"""Values that change over a run. Each is a function of the step, so none has state to lose."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Linear:
    """From `start` at step 0 to `end` at step `duration`, and `end` from then on."""

    start: float
    end: float
    duration: float

    def at(self, step: int) -> float:
        if step >= self.duration:
            return self.end
        return self.start + (self.end - self.start) * (step / self.duration)
