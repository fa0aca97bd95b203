"""Hydra's grammar and errors, made to take what users really write."""

import contextlib
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString, RangeSweep
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf.errors import OmegaConfBaseException

from per_dqn.config.limits import DEEPEST, too_deep
from per_dqn.config.validation import unknown_key
from per_dqn.errors import SettingsError, missing_extra

PATH_KEYS = "run_dir", "resume", "init_from"
MOST_JOBS = 10_000
_NESTING = dict.fromkeys("[{(", 1) | dict.fromkeys("]})", -1)
_PLUGIN_EXTRAS = {"joblib": "sweep", "optuna": "sweep", "submitit": "slurm"}


def parse(overrides: Sequence[str]) -> list[Override]:
    """Hydra's grammar, but text that it would need quotes for is taken as it stands."""
    parser, parsed = OverridesParser.create(), []
    for line in overrides:
        key, equals, value = line.partition("=")
        if max(itertools.accumulate(_NESTING.get(sign, 0) for sign in value), default=0) > DEEPEST:
            raise too_deep(key)
        try:
            parsed += parser.parse_overrides([line])
        except OverrideParseException:
            if not equals or not re.fullmatch(r"[+~]*[\w./@]+", key, re.ASCII) or value.isascii():
                raise SettingsError(
                    f"can't read {line!r}: write KEY=VALUE, with unusual text in quotes"
                ) from None
            parsed += parser.parse_overrides([f"{key}={quoted(value)}"])
    return parsed


def split_paths(overrides: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """Take out the folders. They are literal text, whatever Hydra would make of them."""
    rest, paths = [], {}
    for line in overrides:
        key, equals, value = line.partition("=")
        if key.lstrip("+") not in PATH_KEYS or not equals:
            rest.append(line)
        elif not value:
            raise SettingsError(f"{key}= is empty; name a folder")
        elif value != "null":
            in_quotes = len(value) > 2 and value[0] == value[-1] and value[0] in "'\""
            paths[key.lstrip("+")] = value[1:-1] if in_quotes else value
    return rest, paths


def quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def literal(text: str) -> str:
    """Text as an override's value, with nothing in it interpolated."""
    return quoted(text.replace("${", "\\${"))


def split_hydra(overrides: Sequence[str]) -> tuple[list[str], list[str]]:
    """The overrides of the runs, and those of Hydra itself."""
    own = [line for line in overrides if line.lstrip("+~").startswith(("hydra.", "hydra/"))]
    return [line for line in overrides if line not in own], own


def grid(overrides: Sequence[str]) -> list[list[str]]:
    """Every combination of the swept values. The last override varies fastest."""
    axes: dict[str, list[str]] = {}
    for override in parse(overrides):
        key = override.get_key_element()
        if not override.is_sweep_override():
            axes[key] = [str(override.input_line)]
        elif override.is_discrete_sweep():
            span: Any = override.value()
            if isinstance(span, RangeSweep) and span.step:  # Shuffling would list it all.
                check_job_count((float(span.stop or 0) - float(span.start or 0)) / span.step)
            values = itertools.islice(override.sweep_string_iterator(), MOST_JOBS + 1)
            axes[key] = [f"{key}={value}" for value in values]
        else:
            raise SettingsError(
                f"{override.input_line} needs a sweeper that searches, such as optuna"
            )
    check_job_count(math.prod(map(len, axes.values())))
    return [list(combination) for combination in itertools.product(*axes.values())]


def check_job_count(jobs: float) -> None:
    if jobs > MOST_JOBS:
        raise SettingsError(f"this sweep has more than {MOST_JOBS:,} jobs; split it up")


def varying(combinations: Sequence[Sequence[str]]) -> list[list[str]]:
    """Of each combination, the overrides that not all have."""
    common = set.intersection(*map(set, combinations))
    return [[line for line in lines if line not in common] for lines in combinations]


@contextlib.contextmanager
def explained_hydra_errors() -> Iterator[None]:
    try:
        yield
    except MissingConfigException as error:
        group, _, option = str(error.missing_cfg_file).rpartition("/")
        for plugin, extra in _PLUGIN_EXTRAS.items():
            if option.startswith(plugin):
                raise missing_extra(extra, f"{group}={option}") from None
        if not error.options:
            raise SettingsError(str(error).splitlines()[0] + " Check --config-dir.") from None
        options = ", ".join(name for name in error.options if not name.startswith("_"))
        raise SettingsError(f"{group}={option} is unknown; choose from {options}") from None
    except (HydraException, OmegaConfBaseException) as error:
        key = re.match(r"Could not override '([^']+)'\.\s+To append", str(error))
        cause = f" ({str(error.__cause__).splitlines()[0]})" if error.__cause__ else ""
        message = unknown_key(key[1]) if key else " ".join(str(error).split("\n")[:2]) + cause
        raise SettingsError(message) from None
