"""`python scripts/compare.py` and `per-dqn-compare`."""

import argparse
import hashlib
import os
import sys
from pathlib import Path

from per_dqn.analysis.runs import Arm, Run, find_arms
from per_dqn.cli import sweep
from per_dqn.cli.common import Parser, command, composer_for, count
from per_dqn.config.overrides import check_job_count, grid, split_hydra, split_paths, varying
from per_dqn.errors import RunError, SettingsError, import_extra
from per_dqn.experiment.launch import Job
from per_dqn.run.archive import writing
from per_dqn.run.folder import RunFolder, safe_name

_DESCRIPTION = """\
Run several settings on several seeds, and say which is better.

  %(prog)s env=CartPole-v1 replay=uniform,proportional,rank --seeds 10
  %(prog)s env=Acrobot-v1 alpha=0,0.3,0.6,0.9 --seeds 10
  %(prog)s runs/FOLDER runs/OTHER --output report

Swept overrides form the arms, and the first is the baseline. The same command again skips
finished runs and resumes broken ones. Given folders, it reports on the runs in them."""


@command
def main() -> None:
    parser = Parser(description=_DESCRIPTION, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_config_arguments()
    parser.add_argument("--seeds", type=count, default=10, help="runs per arm, from seed= upwards")
    parser.add_argument("--output", type=Path, help="the folder for the runs and the report")
    parser.add_argument("--threshold", type=float, help="the return that counts as solved")
    args = parser.parse_intermixed_args()
    if not args.overrides and args.config_name == "train":
        parser.error("name the arms, such as replay=uniform,proportional, or some run folders")
    for module in "scipy", "matplotlib", "jinja2", "hydra_plugins.hydra_joblib_launcher":
        import_extra(module, "compare", "comparing")
    output = (args.output or _default_output(args)).expanduser()
    if output.is_file():
        raise SettingsError(f"--output {output} is a file; name a folder")

    folders = [Path(text) for text in args.overrides if "=" not in text or Path(text).is_dir()]
    if folders and len(folders) < len(args.overrides):
        raise SettingsError(f"{folders[0]} is no KEY=VALUE; give overrides or folders, not both")
    if folders:
        sys.path.remove(os.getcwd())  # It may be someone's run, and reading runs needs no code.
    arms, unreadable = find_arms(folders) if folders else (_run_arms(args, output), {})
    left_out = [f"Failed: {path}: {cause}" for path, cause in unreadable.items()]
    if not arms:
        raise RunError("\n".join(["none of the runs can be read", *left_out]))

    from per_dqn.analysis import report
    from per_dqn.analysis.comparison import compare

    comparisons = compare(arms, args.threshold)
    comparisons[-1].notes.extend(left_out)
    print(report.as_text(comparisons))
    with writing(output):
        report.write(comparisons, output, unreadable)
    print(f"Report: {output / 'report.html'}")
    if failed := len(unreadable) + sum(run.failure is not None for arm in arms for run in arm.runs):
        raise RunError(f"{failed} of the runs are unfinished or damaged; the report lists them")


def _run_arms(args: argparse.Namespace, output: Path) -> list[Arm]:
    composer = composer_for(args)
    overrides, paths = split_paths(args.overrides)
    shared = [f"init_from={paths.pop('init_from')}"] if "init_from" in paths else []
    if paths:
        raise SettingsError(f"{next(iter(paths))}= does not apply to a comparison; use --output")
    own, hydra_overrides = split_hydra(overrides)
    groups = [line for line in hydra_overrides if line.startswith("hydra/")]
    launcher = composer.app.compose(groups).hydra.launcher
    if "BasicLauncher" in launcher._target_ and "hydra/launcher=basic" not in hydra_overrides:
        hydra_overrides.insert(0, "hydra/launcher=joblib")

    seed_lines = [line for line in own if line.startswith("seed=")]
    combinations = grid([line for line in own if line not in seed_lines])
    listed = grid(seed_lines)
    check_job_count(len(combinations) * (len(listed) if len(listed) > 1 else args.seeds))
    seeds = [composer.settings([*combinations[0], *line]).seed for line in listed]
    seeds = list(dict.fromkeys(seeds) if len(seeds) > 1 else range(seeds[0], seeds[0] + args.seeds))
    arms: list[tuple[str, list[Job]]] = []
    for number, differing in enumerate(varying(combinations)):
        plan, settings, _, _ = composer.compose([*combinations[number], *shared])
        folder = output.absolute() / "runs" / sweep.numbered_name(number, differing)
        jobs = [
            Job(
                settings.model_copy(update={"seed": seed}),
                folder / f"seed-{seed}",
                [*plan.overrides, f"seed={seed}"],
            )
            for seed in seeds
        ]
        label = " ".join(line for line in differing if not line.startswith("env="))
        arms.append((label or f"replay={settings.replay.name}", jobs))
    # Seed by seed, so that a machine's changing load falls on every arm alike.
    in_turn = [job for row in zip(*(jobs for _, jobs in arms), strict=True) for job in row]
    sweep.run_jobs(composer, hydra_overrides, in_turn, output, one_bar=True)
    return [
        Arm(label, [Run.read(RunFolder(job.path), job.settings) for job in jobs])
        for label, jobs in arms
    ]


def _default_output(args: argparse.Namespace) -> Path:
    """The same command must find the same folder again."""
    words = split_hydra(args.overrides)[0]
    digest = hashlib.sha256(repr([args.config_name, args.config_dir, words]).encode()).hexdigest()
    return Path("runs", f"compare-{safe_name('_'.join(words))[:60]}-{digest[:6]}")
