"""Do the default priorities pay? Areas under the learning curve, beside uniform replay's.

The lists of tasks were fixed before they were run, and every task is reported.
"""

import argparse
import statistics

from task_suite import trials
from task_suite.trials import FIRST_SEED, Trial

from per_dqn.analysis.statistics import estimate, verdict
from per_dqn.analysis.typesetting import interval
from per_dqn.cli.common import command, count

SMALL = [
    *("Drone", "NoisyLane", "KeyAndExit", "Admission", "Workshop", "Perishables", "Cruise"),
    *("TwoRooms", "BallAndBeam", "CartPole-v1", "Acrobot-v1", "LunarLander-v3"),
]
GAMES = "Asterix", "Breakout", "Freeway", "Seaquest", "SpaceInvaders"
UNIFORM = "replay=uniform"


@command
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minatar", type=count, metavar="STEPS", help="these games instead")
    parser.add_argument("--set", default="", metavar="'KEY=VALUE ...'", help="for the other arm")
    trials.add_arguments(parser, seeds=10)
    args = parser.parse_args()
    tasks = [f"MinAtar/{game}-v1" for game in GAMES] if args.minatar else SMALL
    seeds = range(FIRST_SEED, FIRST_SEED + args.seeds)

    print("| Task | Uniform | Difference | Variance gain | Ceiling |\n" + "|---" * 5 + "|")
    for task in tasks:
        steps = args.minatar or trials.short_steps(task)
        arms = [[Trial(task, steps, seed, arm) for seed in seeds] for arm in (UNIFORM, args.set)]
        found = trials.run_all([*arms[0], *arms[1]], args)
        uniform, other = ({each.seed: found[each].area for each in arm} for arm in arms)
        word, difference, *_ = verdict(uniform, other)
        cells = [
            task,
            " ".join(interval(estimate(list(uniform.values())))),
            " ".join(interval(difference, "+")) + f" **{word}**" * (word != "inconclusive"),
            f"{statistics.median(found[each].gain for each in arms[1]):.1f}",
            f"{statistics.median(found[each].ceiling for each in arms[1]):.1f}",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
