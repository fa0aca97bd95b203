"""Where a step's time goes, and the least that its arithmetic could take."""

import contextlib
import io
import json
import sys
import time
import timeit
from collections import defaultdict
from typing import Any

import gymnasium as gym
import torch

from benchmarking import workloads
from per_dqn.agents.learner import Learner
from per_dqn.envs.episodes import Episodes
from per_dqn.replay import PrioritizedReplayBuffer
from per_dqn.training.loop import Trainer
from per_dqn.training.monitor import Monitor
from per_dqn.training.recorder import Recorder

_PARTS: dict[str, list[tuple[type, str]]] = {
    "environment": [(Episodes, "step"), (Episodes, "reset")],
    "acting": [(Learner, "act")],
    "replay": [(PrioritizedReplayBuffer, name) for name in ("add", "sample", "update_priorities")],
    "update": [(Learner, "update")],
    "logging": [(Recorder, "log"), (Recorder, "episodes"), (Monitor, "_save")],
    "total": [(Trainer, "run")],
}


def measure(backend: str, steps: int) -> dict[str, float]:
    """Microseconds per step of the reference workload, timers included. Call once per process."""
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

    for part, methods in _PARTS.items():
        for owner, name in methods:
            setattr(owner, name, timed(part, getattr(owner, name)))
    changes = f"backend={backend} steps={steps} train.learning_starts=0 eval.episodes=1"
    with contextlib.redirect_stdout(io.StringIO()):
        workloads.per_dqn(workloads.REFERENCE, changes, "eval.max_steps=1")
    return {part: in_the_loop[part] / steps * 1e6 for part in _PARTS} | _floor()


def _floor() -> dict[str, float]:
    """The update's multiply-adds at this core's best rate, and the bare environment."""
    square = torch.rand(768, 768)
    flops = 2 * 768**3 / min(map(_product_seconds, (square, square.numpy())))
    first, rest = 4 * 64, 64 * 64 + 64 * 2
    # Two forward passes, the weights' gradients, and the inputs' gradients past the first layer.
    work = 2 * 64 * (3 * (first + rest) + rest)
    env = gym.make("CartPole-v1").unwrapped

    def five_steps() -> float:
        env.reset()
        return timeit.timeit(lambda: env.step(0), number=5)

    bare_step = min(five_steps() for _ in range(500)) / 5
    return {"gflops": flops / 1e9, "arithmetic": work / flops * 1e6, "bare_env": bare_step * 1e6}


def _product_seconds(square: Any) -> float:
    """Torch and NumPy bring different BLAS libraries, and which is faster depends on the CPU."""
    return min(timeit.repeat(lambda: square @ square, number=1, repeat=30))


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1], int(sys.argv[2]))))
