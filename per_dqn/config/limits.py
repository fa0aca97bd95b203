"""Bounds on YAML, so that a few lines can't take all the time or memory."""

from collections.abc import Iterator

import yaml

from per_dqn.errors import SettingsError

DEEPEST = 48
MOST_VALUES = 10_000
_Loader = yaml.CSafeLoader if yaml.__with_libyaml__ else yaml.SafeLoader


def check_yaml(text: str | bytes, name: object) -> None:
    """Measure the document as if its aliases were written out, without building it.

    What is written out already costs only its own length, and so is not counted.
    """
    anchors: dict[str | None, tuple[int, int]] = {}  # The size and height of each.
    path: list[tuple[str | None, int, int]] = []  # Anchor, values before, and deepest level within.
    values = repeated = 0
    for event in _events(text, name):
        level = len(path)
        if isinstance(event, yaml.CollectionStartEvent):
            path.append((event.anchor, values, level))
            anchors[event.anchor] = MOST_VALUES + 1, 0  # Until it closes, it would hold itself.
            values += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before, level = path.pop()
            anchors[anchor] = values - before, level - len(path)
        elif isinstance(event, yaml.AliasEvent):
            size, height = anchors.get(event.anchor, (1, 0))
            values, repeated, level = values + size, repeated + size, level + height
        else:
            values += 1
        if path:
            path[-1] = (*path[-1][:2], max(path[-1][2], level))
        if level > DEEPEST:
            raise too_deep(name)
        if repeated > MOST_VALUES:
            raise SettingsError(f"{name} repeats more than {MOST_VALUES:,} values through aliases")


def too_deep(name: object) -> SettingsError:
    return SettingsError(f"{name} is nested more than {DEEPEST} deep")


def _events(text: str | bytes, name: object) -> Iterator[yaml.Event]:
    try:
        yield from yaml.parse(text, _Loader)
    except yaml.MarkedYAMLError as error:
        if "nesting depth" in str(error.problem):  # The parser reads ahead, to a limit of its own.
            raise too_deep(name) from None
        raise
