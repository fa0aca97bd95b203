"""Comparing from Python: run the arms, or find them in folders, and write the report."""

import contextlib
import numbers
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from per_dqn.config.application import Location
from per_dqn.config.overrides import parse, public, split_hydra, split_paths
from per_dqn.config.settings import flatten
from per_dqn.errors import RunError, SettingsError, import_extra
from per_dqn.job.api import split_arguments
from per_dqn.job.request import OtherRunError
from per_dqn.run.archive import writing
from per_dqn.run.folder import safe_name, shell_word
from per_dqn.run.outputs import check_output, output_file
from per_dqn.secrets import scrub
from per_dqn.study import launch
from per_dqn.study.methods import Method, Methods, Tune, read_methods, swept_line, tuning_lines
from per_dqn.training.console import Console

if TYPE_CHECKING:
    from per_dqn.analysis.report import Comparison

Name = str | os.PathLike[str]

_FILE_SUFFIXES = ".pdf", ".png", ".svg", ".jpg", ".html", ".tex", ".csv", ".md", ".txt", ".xlsx"


def compare(
    *arms: Name | Iterable[Name] | Mapping[str, Any],
    methods: Methods | None = None,
    seeds: int = 10,
    tune: Tune = (),
    tune_seeds: int = 3,
    threshold: float | None = None,
    output: Name | None = None,
    force: bool = False,
    config_name: str = "train",
    config_dir: Name | Iterable[Name] | None = None,
    quiet: bool = False,
    **settings: Any,
) -> "Comparison":
    """Do what `python scripts/compare.py` does, and return the tables and figures.

    Arms are swept overrides, keywords with a list, or `methods`; the first is the baseline. Other
    keywords are those of `train`. Given runs or folders, it reports on those, and trains nothing.

        compare("env=CartPole-v1", "replay=uniform,smoothed", tune="agent.lr=3e-4,1e-3")
        compare(env=make_env, alpha=[0, 0.3, 0.6], tune={"agent.lr": [3e-4, 1e-3]})
        compare(env=ids, methods={"DQN": {}, "Mine": {"agent": Mine, "tune": {"agent.k": [1, 3]}}})
        compare("runs/first", "runs/second")
    """
    for module in "scipy", "pandas", "matplotlib", "jinja2", "joblib":
        import_extra(module, "compare", "comparing")
    from per_dqn.analysis.comparison import tables
    from per_dqn.analysis.grouping import Found, find_arms
    from per_dqn.analysis.report import Comparison, file_names
    from per_dqn.study.arms import Plan, digest

    words = [word for arm in arms if not isinstance(arm, Mapping) for word in _listed(arm)]
    mappings = [arm for arm in (*arms, settings) if isinstance(arm, Mapping)]
    settings = {key: value for mapping in mappings for key, value in mapping.items()}
    folders = [Path(word) for word in words if is_folder(word)]
    tuned, named = tuning_lines(tune), [] if methods is None else read_methods(methods)
    if folders and (len(folders) < len(words) or settings or tuned or named):
        raise SettingsError(f"{folders[0]} is no KEY=VALUE; give settings or folders, not both")
    if not (words or settings or named) and config_name == "train":
        raise SettingsError("name the arms, such as replay=uniform,smoothed, or run folders")
    _check_numbers(seeds, tune_seeds, threshold)
    console = Console(quiet)

    identity: object
    content: object
    if folders:
        found = find_arms(folders)
        envs = list(dict.fromkeys(arm.env for arm in found.arms))
        names = [scrub(folder.name) for folder in folders]
        identity = content = [folder.expanduser().resolve() for folder in folders]
    else:
        location = Location.of(config_name, *_listed(config_dir or ()))
        shared, hydra_overrides = _shared(words, settings, tuned)
        # First, so that the arms' folders know every secret.
        names = [*(method.name for method in named), *public(shared.overrides)]
        plan = Plan(shared, named, seeds, tune_seeds, location)
        envs, identity, content = plan.envs, plan.identity, plan.content()

    name = f"compare-{safe_name('_'.join(names), 60)}-{digest(content)}"
    folder = _output_folder(Path("runs", name) if output is None else Path(output))
    owner = folder / ".reports" / digest(identity)  # Another comparison's files are not ours.
    for file in file_names(envs):
        check_output(folder / file, owner, force)
    if not folders:

        def run_jobs(jobs: list[launch.Job], stage: str) -> None:
            console.say(stage)
            try:
                launch.run_jobs(jobs, hydra_overrides, folder, location, quiet, all_cores=True)
            except OtherRunError as error:  # As when a default has changed since.
                word = shell_word(folder)
                raise SettingsError(
                    f"{error}. To report on its runs as they are, give only: "
                    f"{word} --output {word} --force"
                ) from None

        found = Found(plan.run(folder, run_jobs))

    left_out = [f"Failed: {path}: {cause}" for path, cause in found.unreadable.items()]
    if not found.arms:
        raise RunError("\n".join(["none of the runs can be read", *left_out]))
    comparison = Comparison(folder, tables(found.arms, threshold), found.unreadable)
    comparison.tables[-1].notes += map(scrub, found.notes + left_out)
    console.say(f"\n{comparison}")
    with writing(folder):
        owner.mkdir(parents=True, exist_ok=True)
    outdated = set(file_names(envs))
    for file, data in comparison.files():
        with output_file(folder / file, owner, force) as path:
            path.write_bytes(data)
        outdated.remove(file)
    for file in outdated:  # Such as the tuning of a method that has been dropped.
        with contextlib.suppress(SettingsError):  # It is not ours.
            check_output(folder / file, owner).unlink(missing_ok=True)
    console.say(f"\nReport: {folder / 'report.html'}")
    return comparison


def is_folder(word: Name) -> bool:
    """As against an override."""
    return not isinstance(word, str) or "=" not in word or os.path.isdir(word)


def _listed(names: Any) -> list[Any]:
    return [names] if isinstance(names, str | os.PathLike) else list(names)


def _shared(
    words: Sequence[Any], settings: Mapping[str, Any], tuned: Sequence[str]
) -> tuple[Method, list[str]]:
    """What is given for all arms, and the overrides of Hydra itself."""
    swept = {
        key: values
        for key, values in settings.items()
        if isinstance(values, list | tuple | range | np.ndarray)
        and not ("." in key or key in ("wrappers", "callbacks"))  # There a list may be one value.
    }
    fixed = {key: value for key, value in settings.items() if key not in swept}
    lines = [*words, *(swept_line(key, values) for key, values in swept.items())]
    lines, keywords, callbacks = split_arguments(lines, fixed)
    lines, paths = split_paths(lines)
    if twice := flatten(keywords).keys() & {parse(each).key_or_group for each in [*lines, *tuned]}:
        raise SettingsError(f"{twice.pop()} is given twice, and the keyword would always win")
    if other := {"run_dir", "resume"} & {*paths, *keywords}:
        raise SettingsError(f"{other.pop()}= does not apply to a comparison; use --output")
    lines, for_hydra = split_hydra(lines)
    return Method("", lines, paths | keywords, callbacks, tuned), for_hydra


def _check_numbers(seeds: int, tune_seeds: int, threshold: float | None) -> None:
    for name, count in ("seeds", seeds), ("tune_seeds", tune_seeds):
        if not isinstance(count, numbers.Integral) or count < 1:
            raise SettingsError(f"{name} must be a whole number of at least 1, got {count!r}")
    if threshold is not None and not (
        isinstance(threshold, numbers.Real) and np.isfinite(threshold)
    ):
        raise SettingsError(f"threshold must be a number, got {threshold!r}")


def _output_folder(path: Path) -> Path:
    path = path.expanduser()
    if not os.path.isdir(path) and (os.path.exists(path) or path.suffix.lower() in _FILE_SUFFIXES):
        raise SettingsError(
            f"--output {path} names a file; name a folder, which gets the page, the tables and "
            "each figure as PDF and PNG"
        )
    return path
