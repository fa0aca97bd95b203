"""`python scripts/compare.py` and `per-dqn-compare`."""

import argparse
import os
import sys

from per_dqn.cli.common import Parser, command, count, location_of
from per_dqn.errors import RunError
from per_dqn.study.comparing import compare, is_folder

_DESCRIPTION = """\
Run several settings on several seeds, and say which is better.

  %(prog)s env=CartPole-v1 replay=uniform,smoothed --tune agent.lr=3e-4,1e-3,3e-3
  %(prog)s env=Acrobot-v1 alpha=0,0.3,0.6 beta=0.4,1 --seeds 10
  %(prog)s env=CartPole-v1,Acrobot-v1 --methods methods.yaml
  %(prog)s runs/FOLDER runs/OTHER --output report

Swept overrides or named methods form the arms, and the first is the baseline. The same command
again skips finished runs and resumes broken ones. Given folders, it reports on the runs in them."""


@command
def main() -> None:
    parser = Parser(description=_DESCRIPTION, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_config_arguments()
    parser.add_argument(
        "--methods", metavar="FILE", help="YAML: each method's name, with its settings and its tune"
    )
    parser.add_argument("--seeds", type=count, default=10, help="runs per arm, from seed= upwards")
    parser.add_argument(
        "--tune",
        action="append",
        default=[],
        metavar="KEY=a,b,c",
        help="first pick each arm's best value, on other seeds; repeat it for a grid",
    )
    parser.add_argument("--tune-seeds", type=count, default=3, help="runs per candidate")
    parser.add_argument("--threshold", type=float, help="the return that counts as solved")
    parser.add_argument("--output", help="the folder for the runs and the report")
    parser.add_argument("--force", action="store_true", help="replace files that are in the way")
    args = parser.parse_intermixed_args()
    args.config_dir = location_of(args).sources
    arms, options = args.overrides, vars(args)
    del options["overrides"], options["config_path"]
    if any(map(is_folder, arms)):
        sys.path.remove(os.getcwd())  # It may be someone's run, and reading runs needs no code.
    if failed := compare(arms, **options).failed:
        raise RunError(f"{failed} of the runs are unfinished or damaged; the report lists them")
