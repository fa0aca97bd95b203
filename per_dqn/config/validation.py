"""From plain values to settings, or to one line on what is wrong with them."""

import difflib
from collections.abc import Iterator, Mapping
from typing import Any, get_args

from pydantic import TypeAdapter, ValidationError

from per_dqn.config.settings import Part, Pluggable, Section, Settings, flatten
from per_dqn.errors import SettingsError


def validate(values: Mapping[str, Any]) -> Settings:
    try:
        return Settings.model_validate(values)
    except ValidationError as error:
        raise SettingsError(_explain(error.errors()[0])) from None


def validate_wrappers(values: Mapping[str, Any]) -> list[Pluggable]:
    """These are needed before the other settings exist."""
    wrappers = values.get("wrappers", [])
    try:
        return TypeAdapter(list[Part]).validate_python(wrappers)
    except ValidationError:
        raise SettingsError(f"wrappers={wrappers}: must be a list of {{_target_: NAME}}") from None


def described_keys(
    section: type[Section] = Settings, prefix: str = ""
) -> Iterator[tuple[str, str]]:
    """Each dotted key with its description. A key that several agents share comes once for each."""
    for name, field in section.model_fields.items():
        if field.description:
            yield prefix + (field.alias or name), field.description
            continue
        for option in get_args(field.annotation) or [field.annotation]:
            if isinstance(option, type) and issubclass(option, Section):
                yield from described_keys(option, f"{prefix}{name}.")


def unknown_key(key: str) -> str:
    known = [*dict(described_keys()), "agent", "network", "replay", "run_dir", "resume"]
    if key.startswith("env_kwargs."):
        return f"{key} is new, so it needs a plus: +{key}=..."
    if key in known:
        return f"{key} does not apply to the chosen {key.split('.')[0]}; see --help"
    same_ending = [name for name in known if name.split(".")[-1] == key.split(".")[-1]]
    close = same_ending or difflib.get_close_matches(key, known, n=1)
    return f"unknown setting {key}; " + (f"did you mean {close[0]}?" if close else "see --help")


def _explain(problem: Mapping[str, Any]) -> str:
    path = [str(part) for part in problem["loc"]]
    if path[:1] == ["agent"]:
        del path[1:2]  # The union's tag.
    key, value = ".".join(path), problem["input"]
    reason = problem["msg"].removeprefix("Value error, ").replace("Input should", "must")
    if problem["type"] == "extra_forbidden":
        return unknown_key(next(iter(flatten({key: value}))))
    if problem["type"] == "missing":
        return f"{key} is missing; a config of your own should list train under defaults"
    if isinstance(value, Mapping):
        return f"{key}: {reason}" if key else reason
    if problem["type"] == "bool_type":
        reason = "must be true or false"
    if key in ("alpha", "beta", "beta_end"):
        reason = "must be a number within 0 to 1"
    if problem["type"] == "less_than_equal" and isinstance(value, int):
        reason += f". A comma separates sweep values: for 0,{value} write 0.{value}"
    return f"{key}={value}: {reason}"
