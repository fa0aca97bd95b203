"""Strike runs with random faults, resume them, and compare each with an unbroken run. POSIX only.

Every attempt is a process, forked from this one. A limit on the size of files stands in for a full
disk: writes fail midway in the same way.
"""

import argparse
import collections
import contextlib
import functools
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
import numpy as np

import per_dqn
from per_dqn.errors import RunError
from per_dqn.run.folder import RunFolder
from per_dqn.training.trackers import Tracker

assert sys.platform != "win32"

SMALL = (
    "train.learning_starts=50 train.every=4 agent.batch_size=8 network.hidden=[16] "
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
    f"env=Taxi action_mask=true {SHORT} num_envs=3 env_workers=1",
    f"{GOALS}BitFlipping-v0 +env_kwargs.bits=6 num_envs=2 env_workers=1",
]
SIGNALS = "SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGKILL"
HOOKS = "on_start", "on_scalars", "on_episode", "on_log", "on_evaluation", "on_end"
RAISERS = "step", "reset", "compute_reward", *HOOKS
FAULTS = *SIGNALS, *RAISERS, "step", "full disk", "full disk"
# These must not even end the run, so they come on top of another fault.
MISHAPS = "none", "tracker", "move"
_ORDER = "PER_DQN_SOAK"  # A variable, so that it reaches the workers.
_GROUP = "PER_DQN_SOAK_GROUP"  # The run's process group, which its workers leave.
_STRUCK = 77
_PLANTED = ZeroDivisionError  # A class of our own would exist twice: in __main__, and in soak.


def _order() -> tuple[str, int, float, str]:
    """The fault, the step at which it strikes, its size, and the mishap."""
    fault, steps, amount, mishap = os.environ.get(_ORDER, "none:-1:0:none").split(":")
    return fault, int(steps), float(amount), mishap


class Trap(gym.Wrapper):
    """Springs the ordered fault after so many steps, in whichever process it finds itself."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self._fault, self._steps_left, self._amount, _ = _order()

    def compute_reward(self, *goals_and_info: Any) -> Any:
        if self._fault == "compute_reward" and self._steps_left <= 0:
            raise _PLANTED
        return self.env.get_wrapper_attr("compute_reward")(*goals_and_info)

    def reset(self, **options: Any) -> Any:
        if self._fault == "reset" and self._steps_left <= 0:
            raise _PLANTED
        return super().reset(**options)

    def step(self, action: Any) -> Any:
        outcome = super().step(action)
        self._steps_left -= 1
        if self._steps_left == 0:
            self._spring()
        return outcome

    def _spring(self) -> None:
        if self._fault == "step":
            raise _PLANTED
        if self._fault == "full disk":
            size = int(300 ** (1 + self._amount))
            resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
        elif self._fault in SIGNALS and not hasattr(Trap, "sent"):
            Trap.sent = True  # type: ignore[attr-defined]
            # A little later, so that it may land anywhere: in an update, a save or an evaluation.
            number = getattr(signal, self._fault)
            group = int(os.environ[_GROUP])
            threading.Timer(0.02 * self._amount**2, os.killpg, (group, number)).start()


class Saboteur(per_dqn.Callback):
    """Raises in the ordered hook, or moves the folder and puts a stranger's in its place."""

    def __init__(self) -> None:
        self._fault, _, amount, self._mishap = _order()
        self._calls_left = int(3 * amount) if self._fault not in ("on_start", "on_end") else 0
        for hook in HOOKS:
            setattr(self, hook, functools.partial(self._hear, hook))

    def _hear(self, hook: str, first: Any, *_: Any) -> None:
        if hook == "on_start":
            self._folder = Path(first).absolute()
        if hook == "on_scalars" and self._mishap == "move" and not _moved(self._folder).exists():
            self._folder.rename(_moved(self._folder))
            self._folder.mkdir()
        if hook == self._fault:
            self._calls_left -= 1
            if self._calls_left < 0:
                raise _PLANTED


class Flaky(Tracker):
    """A tracker whose service fails at half of its calls. It notes each failure in a file."""

    def __init__(self, failures: Path) -> None:
        super().__init__("json")
        self._failures = failures

    def _connect(self, *_: Any) -> Any:
        if random.SystemRandom().random() < 0.5:
            self._failures.touch()
            raise ConnectionError
        return self

    _send = _finish = _connect  # type: ignore[assignment]


def _moved(folder: Path) -> Path:
    return folder.with_suffix(".moved")


def tidy_up(folder: Path) -> list[str]:
    """The mishaps that an attempt has met."""
    met = []
    if _moved(folder).exists():
        if folder.exists():
            folder.rmdir()  # It fails if the run has written anything under its old name.
        _moved(folder).rename(folder)
        met.append("move")
    with contextlib.suppress(FileNotFoundError):
        folder.with_suffix(".failures").unlink()
        met.append("tracker")
    return met


def attempt(job: list[str], folder: Path, order: str) -> bool:
    """Start or resume the run in a process group of its own. Whether the fault ended it."""
    if pid := os.fork():
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        if code > 0 and code != _STRUCK:
            sys.exit(f"{folder} ended by something other than its fault, {order}: {' '.join(job)}")
        return code != 0
    code, fault = 1, order.partition(":")[0]
    expected: Any = (
        SystemExit,
        KeyboardInterrupt,
        _PLANTED,
        *[RunError] * (fault in ("full disk", "SIGINT")),
    )
    try:
        os.setsid()
        os.environ.update({_ORDER: order, _GROUP: str(os.getpid())})
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
        with open(os.devnull, "w") as nowhere, contextlib.redirect_stderr(nowhere):
            callbacks: list[Any] = [Saboteur()]
            if order.endswith("tracker"):
                callbacks.append(Flaky(folder.with_suffix(".failures")))
            if RunFolder(folder).holds_run():
                per_dqn.train(resume=folder, callbacks=callbacks, quiet=True)
            else:
                per_dqn.train(job, run_dir=folder, callbacks=callbacks, quiet=True)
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
    with folder.read_checkpoint() as state:
        weights = state["trainer"]["learner"]["networks"] | folder.read_policy("best")["weights"]
    found |= {key: summary[key] for key in ("best_step", "best_return", "success_rate")}
    return found | {name: np.asarray(each).tobytes() for name, each in weights.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--steps", type=int, default=2000, help="of the longest runs")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    rng, struck = random.Random(args.seed), collections.Counter[str]()
    root = Path(tempfile.mkdtemp(prefix="per-dqn-soak-"))
    for number, overrides in enumerate(itertools.cycle(JOBS)):
        if struck.total() >= args.faults:
            break
        steps = args.steps // 3 if "env_workers" in overrides else args.steps  # They start slowly.
        job = f"{SMALL} {overrides} steps={steps} seed={rng.randrange(10**6)}".split()
        before = struck.total()
        whole, broken = root / f"{number}-whole", root / f"{number}-broken"
        per_dqn.train(job, run_dir=whole, quiet=True)
        faults = [each for each in FAULTS if each != "compute_reward" or "hindsight" in overrides]
        while RunFolder(broken).read_summary() is None:
            fault, mishap = rng.choice(faults), rng.choice(MISHAPS)
            order = f"{fault}:{rng.randint(1, 50)}:{rng.random()}:{mishap}"
            struck[fault] += attempt(job, broken, order)
            struck.update(tidy_up(broken))
        expected, found = outcome(whole), outcome(broken)
        if differing := [key for key in expected if found.get(key) != expected[key]]:
            sys.exit(f"{broken} differs from {whole} in {', '.join(differing)}")
        print(f"{struck.total() - before:3} faults, and the same: {overrides}", flush=True)
    shutil.rmtree(root)
    print(f"{struck.total():,} faults over {number} runs, which all ended as unbroken ones:")
    print(", ".join(f"{count} {fault}" for fault, count in struck.most_common()))


if __name__ == "__main__":
    main()
