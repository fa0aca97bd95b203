"""Strike runs with random faults, resume them, and compare each with an unbroken run. POSIX only.

Every attempt is a process, forked from this one. A limit on the size of files stands in for a full
disk: writes fail midway in the same way.
"""

import argparse
import collections
import contextlib
import itertools
import os
import random
import resource
import shutil
import signal
import sys
import tempfile
import threading
import traceback
from pathlib import Path
from typing import Any

import gymnasium as gym

import per_dqn
from per_dqn.errors import RunError
from per_dqn.run.archive import read_archive
from per_dqn.run.folder import RunFolder

SMALL = (
    "steps=2000 train.learning_starts=50 train.every=4 agent.batch_size=8 network.hidden=[16] "
    "replay.capacity=300 eval.every=250 eval.episodes=1 eval.max_steps=10 log.every=50 "
    "checkpoint.every=130 wrappers=[soak.Trap]"
)
SHORT = "+env_kwargs.max_episode_steps=23"
GOALS = "hindsight=4 env=per_dqn.envs.examples:"
JOBS = [
    "env=CartPole-v1 num_envs=3",
    "env=CartPole-v1 agent=rainbow replay=rank",
    f"env=Taxi action_mask=true {SHORT} eval.share_env=true",
    f"env=Pendulum-v1 agent=sac {SHORT} num_envs=2",
    f"env=Pendulum-v1 agent=td3 {SHORT} replay=lap",
    f"env=Pendulum-v1 agent=ddpg {SHORT} backend=torch",
    f"{GOALS}BitFlipping-v0 +env_kwargs.bits=6",
    f"{GOALS}PointRoom-v0 agent=sac",
    "env=CartPole-v1 agent.munchausen=true replay=reaper backend=torch",
    "env=MinAtar/Breakout-v0 preprocess.frame_stack=2 network.conv=[[4,3,2]]",
    f"env=Taxi action_mask=true {SHORT} num_envs=3 env_workers=1 steps=1000",
    f"{GOALS}BitFlipping-v0 +env_kwargs.bits=6 num_envs=2 env_workers=1 steps=500",
]
SIGNALS = "SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGKILL"
FAULTS = *SIGNALS, "step raises", "step raises", "reset raises", "full disk", "full disk"
_ORDER = "PER_DQN_SOAK"  # A variable, so that it reaches the workers.
_STRUCK = 77
_PLANTED = ZeroDivisionError  # A class of our own would exist twice: in __main__, and in soak.


class Trap(gym.Wrapper):
    """Springs the ordered fault after so many steps, in whichever process it finds itself."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self._fault, steps, amount = os.environ.get(_ORDER, "none:-1:0").split(":")
        self._steps_left, self._amount = int(steps), float(amount)

    def reset(self, **options: Any) -> Any:
        if self._fault == "reset raises" and self._steps_left <= 0:
            raise _PLANTED
        return super().reset(**options)

    def step(self, action: Any) -> Any:
        outcome = super().step(action)
        self._steps_left -= 1
        if self._steps_left == 0:
            self._spring()
        return outcome

    def _spring(self) -> None:
        if self._fault == "step raises":
            raise _PLANTED
        if self._fault == "full disk":
            size = int(300 ** (1 + self._amount))
            resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
        elif self._fault in SIGNALS and not hasattr(Trap, "sent"):
            Trap.sent = True  # type: ignore[attr-defined]
            # A little later, so that it may land anywhere: in an update, a save or an evaluation.
            number = getattr(signal, self._fault)
            threading.Timer(0.02 * self._amount**2, os.killpg, (0, number)).start()


def attempt(job: list[str], folder: Path, order: str) -> bool:
    """Start or resume the run in a process group of its own. Whether the fault ended it."""
    if pid := os.fork():
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        if code > 0 and code != _STRUCK:
            sys.exit(f"{folder} ended by something other than its fault, {order}: {' '.join(job)}")
        return code != 0
    code, fault = 1, order.partition(":")[0]
    expected = (
        SystemExit,
        KeyboardInterrupt,
        _PLANTED,
        *[RunError] * (fault in ("full disk", "SIGINT")),
    )
    try:
        os.setsid()
        os.environ[_ORDER] = order
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
        with open(os.devnull, "w") as nowhere, contextlib.redirect_stderr(nowhere):
            if RunFolder(folder).holds_run():
                per_dqn.train(resume=folder, quiet=True)
            else:
                per_dqn.train(job, run_dir=folder, quiet=True)
        code = 0
    except expected:
        code = _STRUCK
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)


def outcome(path: Path) -> dict[str, Any]:
    folder = RunFolder(path)
    summary = folder.read_summary()
    assert summary is not None
    curves = folder.read_curves(summary["metrics_crc"])
    del curves["train/steps_per_second"]
    found: dict[str, Any] = {
        tag: [point[::2] for point in points] for tag, points in curves.items()
    }
    with read_archive(folder.checkpoints()[-1]) as state:
        weights = state["trainer"]["learner"]["networks"] | state["best"]["weights"]
    return found | {name: tensor.tobytes() for name, tensor in weights.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    rng, struck = random.Random(args.seed), collections.Counter[str]()
    root = Path(tempfile.mkdtemp(prefix="per-dqn-soak-"))
    for number, overrides in enumerate(itertools.cycle(JOBS)):
        if struck.total() >= args.faults:
            break
        job, before = f"{SMALL} {overrides} seed={rng.randrange(10**6)}".split(), struck.total()
        whole, broken = root / f"{number}-whole", root / f"{number}-broken"
        per_dqn.train(job, run_dir=whole, quiet=True)
        while RunFolder(broken).read_summary() is None:
            fault = rng.choice(FAULTS)
            struck[fault] += attempt(job, broken, f"{fault}:{rng.randint(1, 50)}:{rng.random()}")
        expected, found = outcome(whole), outcome(broken)
        if differing := [key for key in expected if found.get(key) != expected[key]]:
            sys.exit(f"{broken} differs from {whole} in {', '.join(differing)}")
        print(f"{struck.total() - before:3} faults, and the same: {overrides}", flush=True)
    shutil.rmtree(root)
    print(f"{struck.total():,} faults over {number} runs, which all ended as unbroken ones:")
    print(", ".join(f"{count} {fault}" for fault, count in struck.most_common()))


if __name__ == "__main__":
    main()
