"""What does each default buy? Turn it off on every task of the suite where it acts.

A figure is a change in score, averaged over those tasks. Scores below -1 count as -1, so that one
collapse does not speak for all.
"""

import argparse
from collections.abc import Callable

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
    "agent.cut_returns=false": _is_dqn,
    "agent.hold_zipf=null": _is_dqn,
}
GLITCHES = "+env_kwargs.glitches=1"


def scores(task: str, outcome: Outcome) -> np.ndarray:
    """Over the run, and at its end."""
    low, high = yardsticks(task)
    return np.maximum([(outcome.area - low) / (high - low), outcome.score], -1)


def row(switch: str, usual: dict[Trial, Outcome], args: argparse.Namespace) -> list[str]:
    tasks = list(dict.fromkeys(t.task for t, outcome in usual.items() if SWITCHES[switch](outcome)))
    if not tasks:
        return [f"`{switch}`", "0", "", "", "", ""]
    pairs = {t: t._replace(overrides=f"{t.overrides} {switch}") for t in usual if t.task in tasks}
    off = trials.run_all(pairs.values(), args)
    found = [[scores(t.task, usual[t]), scores(t.task, off[other])] for t, other in pairs.items()]
    table = np.reshape(found, (len(tasks), args.seeds, 2, 2))  # Task, seed, arm, measure.

    def judged(arms: np.ndarray) -> ArmVerdict:
        return verdict(dict(enumerate(arms[:, 0])), dict(enumerate(arms[:, 1])))

    changes = [" ".join(interval(judged(table.mean(0)[..., i])[1], "+")) for i in range(2)]
    words = [judged(each.mean(2))[0] for each in table]
    lists = [
        [x for x, w in zip(tasks, words, strict=True) if w == word] for word in ("worse", "better")
    ]
    return [f"`{switch}`", str(len(tasks)), *changes, *map(", ".join, lists)]


@command
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SWITCHES, default=SWITCHES, metavar="SWITCH")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, metavar="TASK")
    parser.add_argument("--glitches", action="store_true", help="train with faulty instruments")
    trials.add_arguments(parser, seeds=5)
    args = parser.parse_args()
    tasks = args.tasks or [task for task in TASKS if task not in GROUPS["parts"]]
    seeds, faults = range(FIRST_SEED, FIRST_SEED + args.seeds), GLITCHES * args.glitches
    usual = [Trial(task, trials.short_steps(task), s, faults) for task in tasks for s in seeds]
    outcomes = trials.run_all(usual, args)

    print("| Without | Tasks | Over the run | At the end | Worse on | Better on |")
    print("|---" * 6 + "|")
    for switch in args.only:
        print(f"| {' | '.join(row(switch, outcomes, args))} |", flush=True)


if __name__ == "__main__":
    main()
