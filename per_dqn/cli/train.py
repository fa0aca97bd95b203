"""`python train.py` and `per-dqn`.

`hydra.main` runs every command. What comes before it finds the environment's preset, family and
agent, and refuses bad settings in one line.
"""

import argparse
import contextlib
import dataclasses
import functools

import yaml
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from per_dqn.cli import sweep
from per_dqn.cli.common import Parser, command, composer_for, program
from per_dqn.cli.help import help_text
from per_dqn.config.compose import Composer
from per_dqn.config.overrides import split_hydra, split_paths
from per_dqn.experiment.loading import load_job
from per_dqn.experiment.request import Request, request_for
from per_dqn.run.folder import RunFolder
from per_dqn.run.trust import no_imports_from
from per_dqn.training.console import Console

_INFO = "all", "config", "defaults", "defaults-tree", "plugins", "searchpath"


@command
def main() -> None:
    args = _parse()
    with no_imports_from(split_paths(args.overrides)[1].get("resume"), args.trust):
        _dispatch(args)


def _dispatch(args: argparse.Namespace) -> None:
    composer, overrides = composer_for(args), args.overrides
    if args.help:
        print(help_text(program()))
    elif args.cfg == "job" and not args.package:
        request = request_for(
            overrides, lambda: composer.compose(overrides)[1:3], lambda found, _: Request(found)
        )
        print(
            yaml.safe_dump(request.settings.as_dict(), sort_keys=False, allow_unicode=True), end=""
        )
    elif args.for_hydra:
        composer.app.main(_nothing, [*overrides, *args.for_hydra])
    elif args.cfg or args.info:
        flags = ["--cfg", args.cfg] if args.cfg else ["--info", args.info]
        flags += ["--package", args.package] * bool(args.package) + ["--resolve"] * args.resolve
        composer.app.main(_nothing, [*composer.compose(overrides).plan.overrides, *flags])
    elif args.multirun or _asks_for_sweep(composer, overrides):
        sweep.run(composer, overrides)
    else:
        _run(composer, overrides)


def _parse() -> argparse.Namespace:
    parser = Parser(add_help=False)
    parser.add_config_arguments()
    parser.add_trust_argument()
    for flags in ("--help", "-h"), ("--multirun", "-m"), ("--run", "-r"), ("--resolve",):
        parser.add_argument(*flags, action="store_true")
    for flags in ("--hydra-help",), ("--version",), ("--shell-completion", "-sc"):
        parser.add_argument(*flags, dest="for_hydra", action="append_const", const=flags[0])
    parser.add_argument("--cfg", "-c", choices=["job", "hydra", "all"])
    parser.add_argument("--package", "-p")
    parser.add_argument("--info", "-i", nargs="?", const="all")
    args = parser.parse_intermixed_args()
    if args.info not in (None, *_INFO):  # In `--info env=ID`, that is no value of the flag.
        if "=" not in args.info:
            parser.error(f"--info takes one of {', '.join(_INFO)}")
        args.overrides, args.info = [args.info, *args.overrides], "all"
    return args


def _run(composer: Composer, overrides: list[str]) -> None:
    compose = functools.cache(lambda: composer.compose(overrides))
    resumes = request_for(overrides, lambda: compose()[1:3]).resumes

    def task(config: DictConfig) -> float:
        job = load_job()  # Only now, so that refusals need not load torch.

        hydra = HydraConfig.get()
        with contextlib.chdir(hydra.runtime.cwd):  # hydra.job.chdir may have left it.
            request = request_for(overrides, lambda: compose().plan.read(config, hydra))
            if request.folder and hydra.job.chdir:
                folder = RunFolder(request.folder.path.absolute())
                request = dataclasses.replace(request, folder=folder)
        return job.run(request, Console(), program()).final_return

    composer.app.main(task, split_hydra(overrides)[1] if resumes else compose().plan.overrides)


def _nothing(_config: DictConfig) -> None:
    """The task of a command that only prints."""


def _asks_for_sweep(composer: Composer, overrides: list[str]) -> bool:
    if "hydra.mode=MULTIRUN" in overrides:
        return True
    app = composer.app
    return app.config_name != "train" and app.compose([]).hydra.mode == RunMode.MULTIRUN
