"""What does each default buy? Turn it off on every task of the suite where it acts.

A figure is a change in score, averaged over those tasks. Scores below -1 count as -1, so that one
collapse does not speak for all. What these short runs can't show has a case of its own.
"""

import argparse
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from task_suite import GROUPS, TASKS, trials
from task_suite.scoring import yardsticks
from task_suite.trials import FIRST_SEED, Outcome, Trial

from per_dqn.analysis.statistics import ArmVerdict, verdict
from per_dqn.analysis.typesetting import interval
from per_dqn.cli.common import command

Acts = Callable[[Outcome], bool]


def _is(key: str, value: object = True) -> Acts:
    return lambda outcome: outcome.algorithm.get(key) == value


def _is_dqn(outcome: Outcome) -> bool:
    return "agent.random_steps" in outcome.algorithm


# Each override, and whether it would change a run.
SWITCHES: dict[str, Acts] = {
    "agent.remove_luck=false": _is("agent.remove_luck"),
    "network.activation=relu": _is("network.activation", "silu"),
    "agent.advantage_learning=false": _is("agent.advantage_learning"),
    "agent.gamma=0.995": lambda outcome: _is_dqn(outcome) and _is("agent.gamma", 1)(outcome),
    "agent.random_steps=0": lambda outcome: outcome.algorithm.get("agent.random_steps", 0) > 1500,
    "normalize.clip_rare_rewards=false": _is("normalize.clip_rare_rewards"),
    "normalize.ignore_outliers=false": _is("normalize.ignore_outliers"),
    "normalize.center_rewards=false": _is("normalize.center_rewards"),
    "agent.bound_values=false": _is("agent.bound_values"),
}


class Case(NamedTuple):
    switch: str
    tasks: list[str]
    steps: int
    given: str = ""  # To both arms.


_GLITCHY = ["Thermostat", "Admission", "Drone"], 20_000, "+env_kwargs.glitches=1"
_GAMES = [f"MinAtar/{game}-v1" for game in ("Breakout", "SpaceInvaders", "Seaquest")]
CASES = {
    "silu": Case("network.activation=relu", ["HomeBattery", "PeakBattery", "Dispatch"], 100_000),
    "queue": Case("agent.remove_luck=false", ["Dispatch"], 100_000),
    "random-steps": Case("agent.random_steps=0", ["FrozenLake8x8-v1"], 50_000),
    "outliers": Case("normalize.ignore_outliers=false", *_GLITCHY),
    "clipping": Case("normalize.clip_rare_rewards=false", *_GLITCHY),
    # Each of these undoes a file of configs/family/.
    "deep": Case(
        "agent.epsilon_start=1 agent.epsilon_end=0.05 train.learning_starts=1000",
        ["task_suite.hard:Lock-v0"],
        20_000,
        "explore=deep +env_kwargs.length=30 +env_kwargs.actions=2",
    ),
    "hindsight": Case(
        "agent.n_step=5", ["per_dqn.envs.examples:BitFlipping-v0"], 50_000, "hindsight=4"
    ),
    "noisy": Case(
        "agent.epsilon_start=1 agent.epsilon_end=0.05", ["CartPole-v1"], 20_000, "agent=rainbow"
    ),
    "memory": Case(
        "agent.batch_size=64 train.every=2 network.hidden=[128,128]",
        ["task_suite.hard:HiddenArm-v0"],
        20_000,
        "memory=true +env_kwargs.length=60 +env_kwargs.arms=4",
    ),
    "minatar": Case("presets=false", ["MinAtar/Breakout-v1"], 100_000, "train.every=8 num_envs=8"),
    "minatar-long": Case("presets=false train.every=8 num_envs=8", _GAMES, 1_000_000),
}


def scores(task: str, outcome: Outcome) -> np.ndarray:
    """Over the run, and at its end. Outside the suite they are returns."""
    if task not in TASKS:
        return np.array([outcome.area, outcome.score])
    low, high = yardsticks(task)
    return np.maximum([(outcome.area - low) / (high - low), outcome.score], -1)


def changes(switch: str, usual: list[Trial], args: argparse.Namespace) -> list[str]:
    """The row's last four cells. `usual` has each task's seeds in turn."""
    tasks = list(dict.fromkeys(trial.task for trial in usual))
    if not tasks:
        return [""] * 4
    pairs = [(t, t._replace(overrides=f"{t.overrides} {switch}")) for t in usual]
    outcomes = trials.run_all([trial for pair in pairs for trial in pair], args)
    found = [[scores(trial.task, outcomes[trial]) for trial in pair] for pair in pairs]
    table = np.reshape(found, (len(tasks), args.seeds, 2, 2))  # Task, seed, arm, measure.

    def judged(arms: np.ndarray) -> ArmVerdict:
        return verdict(dict(enumerate(arms[:, 0])), dict(enumerate(arms[:, 1])))

    means = [" ".join(interval(judged(table.mean(0)[..., i])[1], "+")) for i in range(2)]
    words = [judged(each.mean(2))[0] for each in table]
    lists = [
        [x for x, w in zip(tasks, words, strict=True) if w == word] for word in ("worse", "better")
    ]
    return [*means, *map(", ".join, lists)]


def row(name: str, args: argparse.Namespace) -> list[str]:
    seeds = range(FIRST_SEED, FIRST_SEED + args.seeds)
    if case := CASES.get(name):
        usual = [Trial(task, case.steps, seed, case.given) for task in case.tasks for seed in seeds]
        where = f"{', '.join(case.tasks)}; {case.steps:,} steps"
        return [f"`{case.switch}`", where, *changes(case.switch, usual, args)]
    tasks = [task for task in TASKS if task not in GROUPS["parts"]]
    usual = [Trial(task, trials.short_steps(task), seed) for task in tasks for seed in seeds]
    acts = {t.task for t, outcome in trials.run_all(usual, args).items() if SWITCHES[name](outcome)}
    return [f"`{name}`", str(len(acts)), *changes(name, [t for t in usual if t.task in acts], args)]


@command
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    rows = [*SWITCHES, *CASES]
    parser.add_argument("--only", nargs="+", choices=rows, default=rows, metavar="ROW")
    trials.add_arguments(parser, seeds=5)
    args = parser.parse_args()
    print("| Without | Tasks | Over the run | At the end | Worse on | Better on |")
    print("|---" * 6 + "|")
    for name in args.only:
        print(f"| {' | '.join(row(name, args))} |", flush=True)


if __name__ == "__main__":
    main()
