"""Runs a checkout's `train.py env=CartPole-v1`, and prints its seconds of start-up and training."""

import contextlib
import io
import json
import sys
import time
from pathlib import Path
from typing import Any

from gymnasium.envs.classic_control import CartPoleEnv


def measure(checkout: str) -> list[float]:
    step, found = CartPoleEnv.step, []

    def first_step(*arguments: Any) -> Any:
        found.append(time.process_time())
        CartPoleEnv.step = step  # type: ignore[method-assign]
        return step(*arguments)

    CartPoleEnv.step = first_step  # type: ignore[method-assign]
    sys.path.insert(0, checkout)
    sys.argv = ["train.py", "env=CartPole-v1"]
    from per_dqn.cli.train import main

    with contextlib.redirect_stdout(io.StringIO()):
        main()
    (summary,) = Path("runs").glob("*/summary.json")
    return [*found, json.loads(summary.read_text())["seconds"]]


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1])))
