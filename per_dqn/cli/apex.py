"""`torchrun scripts/apex.py` and `torchrun --no-python per-dqn-apex`."""

import argparse
import os
import sys

from per_dqn.cli.common import Parser, command, composer_for
from per_dqn.config.overrides import split_paths
from per_dqn.errors import SettingsError
from per_dqn.experiment.request import request_for
from per_dqn.run.trust import no_imports_from


@command
def main() -> None:
    script = sys.argv[0] if sys.argv[0].endswith(".py") else "--no-python per-dqn-apex"
    processes = int(os.environ.get("WORLD_SIZE", 1))
    start = f"torchrun --nproc-per-node {processes if processes > 1 else 3} {script}"
    parser = Parser(
        usage=f"{start} [KEY=VALUE ...]",
        description="Ape-X: rank 0 learns, and every other rank acts. Settings are train.py's.",
    )
    parser.add_config_arguments()
    parser.add_trust_argument()
    args = parser.parse_intermixed_args()
    if processes < 2 or "RANK" not in os.environ:
        raise SettingsError(
            "Ape-X needs a learner and at least one actor. Start it with:\n"
            f"  {start} env=CartPole-v1"
        )
    with no_imports_from(split_paths(args.overrides)[1].get("resume"), args.trust):
        _play_part(args, start)


def _play_part(args: argparse.Namespace, start: str) -> None:
    from per_dqn.distributed import apex

    if int(os.environ["RANK"]) > 0:
        apex.run_actor()
    else:
        composer, overrides = composer_for(args, under_apex=True), args.overrides
        request = request_for(
            overrides, lambda: composer.compose(overrides)[1:3], apex.restartable_run
        )
        apex.run_learner(request, start)
