"""`torchrun scripts/apex.py` and `torchrun --no-python per-dqn-apex`."""

import os
import sys

from per_dqn.cli.common import Parser, command
from per_dqn.compose import Composer
from per_dqn.errors import SettingsError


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
    args = parser.parse_intermixed_args()
    if processes < 2 or "RANK" not in os.environ:
        raise SettingsError(
            "Ape-X needs a learner and at least one actor. Start it with:\n"
            f"  {start} env=CartPole-v1"
        )

    from per_dqn.distributed import apex

    if int(os.environ["RANK"]) > 0:
        apex.run_actor()
    else:
        composer = Composer(args.config_name, args.config_dir, under_apex=True)
        apex.run_learner(composer.request(args.overrides, apex.restartable_run), start)
