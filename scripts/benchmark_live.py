"""The figures of docs/live.md: the suite's simulators, called as plants.

A score of 0 is random play, and 1 is the reference policy, each on the plant in question.
"""

import argparse
import contextlib
import functools
import os
import random
import signal
import struct
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
from benchmarking.forks import Fork, forked_learner
from task_suite import TASKS
from task_suite.task import SuiteEnv

import per_dqn
from per_dqn.cli.common import command, count
from per_dqn.live import link

Plant = type[SuiteEnv]

SHIFTS = {
    **dict.fromkeys(["Thermostat", "Drone", "Mixer"], ("gain", 0.7)),
    **dict.fromkeys(["Inventory", "Bakery"], ("demand", 1.3)),
}
_SCORING = range(10**6, 10**6 + 200)  # Seeds of episodes.
_COUNT = struct.Struct("q")


@functools.cache
def shifted(name: str) -> Plant:
    key, factor = SHIFTS[name]
    return type(f"Shifted{name}", (TASKS[name],), {key: factor * getattr(TASKS[name], key)})


def returns(plant: Plant, choose: Callable[..., Any], seeds: Sequence[int]) -> np.ndarray:
    """All episodes run side by side, so that a network sees them as one batch."""
    envs, totals = dict(enumerate(plant() for _ in seeds)), np.zeros(len(seeds))
    seen = [env.reset(seed=seed)[0] for env, seed in zip(envs.values(), seeds, strict=True)]
    while envs:
        actions, seen = choose(envs.values(), np.array(seen)), []
        for (index, env), action in zip(list(envs.items()), actions, strict=True):
            obs, reward, terminated, truncated, _ = env.step(np.asarray(action))
            totals[index] += reward
            if terminated or truncated:
                del envs[index]
            else:
                seen.append(obs)
    return totals


@functools.cache
def yardsticks(plant: Plant) -> tuple[float, float]:
    """The return that scores 0, and how much more scores 1."""
    (space := plant().action_space).seed(0)
    worst = returns(plant, lambda envs, _: [space.sample() for _ in envs], _SCORING).mean()
    best = returns(plant, lambda envs, _: [env.reference() for env in envs], _SCORING).mean()
    return worst, best - worst


def scores(plant: Plant, run: Any, seeds: Sequence[int] = _SCORING) -> np.ndarray:
    policy, (worst, span) = per_dqn.load_policy(run), yardsticks(plant)
    return (returns(plant, lambda _, obs: policy.act(obs), seeds) - worst) / span


def drive(agent: per_dqn.Live, env: SuiteEnv, first_seed: int) -> Iterator[tuple[float, Any]]:
    """For each step, the seconds that `act` took, and the return if the episode has ended."""
    for seed in range(first_seed, 2**31):
        (obs, _), total, over = env.reset(seed=seed), 0.0, False
        while not over:
            began = time.perf_counter()
            action = agent.act(obs)
            seconds = time.perf_counter() - began
            obs, reward, terminated, truncated, _ = env.step(action)
            agent.observe(obs, reward, terminated, truncated)
            total, over = total + reward, terminated or truncated
            yield seconds, total if over else None


def opened(plant: Plant, folder: Path, *overrides: Any, **settings: Any) -> per_dqn.Live:
    spaces = plant().observation_space, plant().action_space
    return per_dqn.Live(*spaces, *overrides, run_dir=folder, quiet=True, **settings)


def live(plant: Plant, args: Any, seed: int, **settings: Any) -> tuple[Path, np.ndarray, range]:
    """The run, and the score and the seed of each episode that it has played."""
    folder, (worst, span) = Path(tempfile.mkdtemp(dir=args.folder)), yardsticks(plant)
    first = 10_000 * seed
    with opened(plant, folder, args.set, steps=args.steps, seed=seed, **settings) as agent:
        made = zip(range(args.steps), drive(agent, plant(), first), strict=False)
        totals = np.array([total for _, (_, total) in made if total is not None])
    return folder, (totals - worst) / span, range(first, first + len(totals))


def trained(name: str, args: Any, seed: int) -> Path:
    if not (folder := args.folder / f"{name}-{args.steps}-{seed}").exists():
        job = {"steps": args.steps, "seed": seed, "eval.episodes": 0}
        per_dqn.train(job, env=TASKS[name], run_dir=folder, quiet=True)
    return folder


def from_nothing(name: str, args: Any, seed: int) -> dict[str, float]:
    runs = {"train": trained(name, args, seed), "live": live(TASKS[name], args, seed)[0]}
    return {label: scores(TASKS[name], run).mean() for label, run in runs.items()}


def same_plant(name: str, args: Any, seed: int) -> dict[str, float]:
    """The frozen policy plays the very episodes that the live one has."""
    start = trained(name, args, seed)
    _, played, seeds = live(TASKS[name], args, seed, init_from=start)
    leads = played - scores(TASKS[name], start, seeds)
    tenths = [tenth.mean() for tenth in np.array_split(leads, 10)]
    return {"lead in the worst tenth": min(tenths), "lead over the run": leads.mean()}


def shifted_plant(name: str, args: Any, seed: int) -> dict[str, float]:
    start, plant = trained(name, args, seed), shifted(name)
    run, played, seeds = live(plant, args, seed, init_from=start)
    tenths = np.array_split(played - scores(plant, start, seeds), 10)
    frozen = scores(plant, start).mean()
    return {
        "frozen loses": scores(TASKS[name], start).mean() - frozen,
        "won back in the last tenth": tenths[-1].mean(),
        "won back by load_policy": scores(plant, run).mean() - frozen,
    }


def act_time(name: str, args: Any, seed: int) -> dict[str, float]:
    """In µs, with a checkpoint every 2,000 steps. The plant calls as fast as it can."""
    job = {"network.hidden": [64, 64], "checkpoint.every": 2000, "steps": args.steps, "seed": seed}
    with opened(TASKS[name], Path(tempfile.mkdtemp(dir=args.folder)), job, args.set) as agent:
        made = zip(range(args.steps), drive(agent, TASKS[name](), 0), strict=False)
        times = [1e6 * seconds for _, (seconds, _) in made]
    return dict(zip(("median", "99.9%", "most"), np.quantile(times, [0.5, 0.999, 1]), strict=True))


def kills(name: str, args: Any, seed: int) -> dict[str, float]:
    """One folder, opened and killed again and again. Every other time the learner dies too."""
    folder, rng = Path(tempfile.mkdtemp(dir=args.folder)), random.Random(seed)
    job = {"steps": args.steps, "seed": seed, "checkpoint.every": 500}

    def plant(_: IO[bytes], counts: IO[bytes]) -> None:
        os.setpgid(0, 0)
        agent = opened(TASKS[name], folder, job, args.set)
        os.write(counts.fileno(), _COUNT.pack(agent.steps))
        for _step in drive(agent, TASKS[name](), 0):
            os.write(counts.fileno(), _COUNT.pack(agent.steps))

    answered, lost, failures = 0, 0, 0
    for kill in range(args.kills):
        process = Fork(plant)
        early = rng.random() < 0.2  # Then it may die while it opens.
        first = b"" if early else process.stdout.read(_COUNT.size)
        failures += not (early or first)
        time.sleep(rng.uniform(0.1, 2 if early else 1))
        with contextlib.suppress(ProcessLookupError):
            (os.killpg if kill % 2 else os.kill)(process.pid, signal.SIGKILL)
        failures += process.wait() != -signal.SIGKILL
        with process.stdin, process.stdout:
            counts = [number for (number,) in _COUNT.iter_unpack(first + process.stdout.read())]
        if counts:
            lost, answered = max(lost, answered - counts[0]), counts[-1]
    steps = opened(TASKS[name], folder, job, args.set).close().summary["steps"]
    return {
        "failures to open": failures,
        "most steps lost": max(lost, answered - steps),
        "steps": steps,
    }


ROWS = {row.__name__: row for row in (from_nothing, same_plant, shifted_plant, act_time, kills)}


@command
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="+", choices=list(ROWS))
    parser.add_argument("--tasks", nargs="+", choices=list(TASKS), default=list(SHIFTS))
    parser.add_argument("--steps", type=count, default=20_000)
    parser.add_argument("--seeds", type=count, default=5, help="how many")
    parser.add_argument("--first-seed", type=int, default=100)
    parser.add_argument("--kills", type=count, default=20, help="for each seed")
    parser.add_argument("--folder", type=Path, help="keep the runs here, and reuse those of train")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="for Live")
    args = parser.parse_args()
    if "shifted_plant" in args.rows and set(args.tasks) - SHIFTS.keys():
        parser.error(f"only {', '.join(SHIFTS)} have a shift")
    link.start_learner = forked_learner
    with tempfile.TemporaryDirectory() as temporary:
        (folder := args.folder or Path(temporary)).mkdir(exist_ok=True)
        args.folder, seeds = folder, range(args.first_seed, args.first_seed + args.seeds)
        per_dqn.train(steps=20, run_dir=Path(temporary, "warm"), quiet=True)  # For the forks.
        for row, name in ((row, name) for row in args.rows for name in args.tasks):
            found = [ROWS[row](name, args, seed) for seed in seeds]
            for label in found[0]:
                values = [each[label] for each in found]
                listed = " ".join(f"{value:.3f}" for value in values)
                print(f"{row}, {name}, {label}: mean {np.mean(values):.3f} of {listed}", flush=True)


if __name__ == "__main__":
    main()
