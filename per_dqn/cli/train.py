"""`python train.py` and `per-dqn`."""

import yaml
from hydra.types import RunMode

from per_dqn.cli import sweep
from per_dqn.cli.common import Parser, command, program
from per_dqn.cli.help import help_text
from per_dqn.compose import Composer
from per_dqn.request import Request
from per_dqn.training.console import Console


@command
def main() -> None:
    parser = Parser(add_help=False)
    parser.add_config_arguments()
    parser.add_argument("--help", "-h", action="store_true")
    parser.add_argument("--multirun", "-m", action="store_true")
    parser.add_argument("--cfg", "-c", choices=["job"])
    parser.add_argument("--resolve", action="store_true", help="--cfg always resolves")
    args = parser.parse_intermixed_args()
    composer = Composer(args.config_name, args.config_dir)
    if args.help:
        print(help_text(program()))
    elif args.cfg:
        settings = composer.request(args.overrides, lambda settings, _: Request(settings)).settings
        print(yaml.safe_dump(settings.as_dict(), sort_keys=False, allow_unicode=True), end="")
    elif args.multirun or _asks_for_sweep(composer, args.overrides):
        sweep.run(composer, args.overrides)
    else:
        request = composer.request(args.overrides)
        from per_dqn import job  # Only now, so that help and most refusals need not load torch.

        job.run(request, Console(), program())


def _asks_for_sweep(composer: Composer, overrides: list[str]) -> bool:
    if "hydra.mode=MULTIRUN" in overrides:
        return True
    return composer.config_name != "train" and composer.config([]).hydra.mode == RunMode.MULTIRUN
