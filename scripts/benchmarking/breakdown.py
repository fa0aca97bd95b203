"""Where a step's time goes."""

import contextlib
import io
import json
import sys
import time
from collections import defaultdict
from typing import Any

from benchmarking import workloads
from per_dqn.agents.learner import Learner
from per_dqn.envs.episodes import Episodes
from per_dqn.replay import PrioritizedReplayBuffer
from per_dqn.training.loop import Trainer
from per_dqn.training.monitor import Monitor


def measure(backend: str, steps: int) -> dict[str, float]:
    """Microseconds per step of the reference workload, timers included. Call once per process."""
    parts: dict[str, list[tuple[type, str]]] = {
        "environment": [(Episodes, "step"), (Episodes, "reset")],
        "acting": [(Learner, "act")],
        "storing": [(PrioritizedReplayBuffer, "add")],
        "learning": [(Trainer, "learn")],
        "logging": [(Monitor, "visit")],
        "total": [(Trainer, "run")],
    }
    seconds: dict[str, float] = defaultdict(float)
    in_the_loop: dict[str, float] = {}

    def timed(part: str, method: Any) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            if part == "total":
                seconds.clear()  # What came before the loop is set-up.
            began = time.perf_counter()
            result = method(*args, **kwargs)
            seconds[part] += time.perf_counter() - began
            if part == "total":
                in_the_loop.update(seconds)
            return result

        return call

    for part, methods in parts.items():
        for owner, name in methods:
            setattr(owner, name, timed(part, getattr(owner, name)))
    changes = f"backend={backend} steps={steps} train.learning_starts=0 eval.episodes=1"
    with contextlib.redirect_stdout(io.StringIO()):
        workloads.per_dqn(workloads.REFERENCE, changes, "eval.max_steps=1")
    found = {part: in_the_loop[part] / steps * 1e6 for part in parts}
    total = found.pop("total")
    return found | {"rest": total - sum(found.values()), "total": total}


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1], int(sys.argv[2]))))
