"""Bounds on YAML, so that a few lines can't take all the time or memory."""

from typing import Any

import yaml

from per_dqn.errors import SettingsError

DEEPEST = 48
MOST_VALUES = 10_000


def check_yaml(text: str | bytes, name: object) -> list[Any]:
    """Measure the document as if its aliases were written out, and return its scalars."""
    anchors: dict[str | None, tuple[int, int]] = {}  # The size and height of each.
    path: list[tuple[str | None, int, int]] = []  # Anchor, values before, and deepest level within.
    scalars, values, repeated = [], 0, 0
    for event in yaml.parse(text, yaml.SafeLoader):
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
        elif isinstance(event, yaml.ScalarEvent):
            scalars.append(event)
            values += 1
        if path:
            path[-1] = (*path[-1][:2], max(path[-1][2], level))
        if level > DEEPEST:
            raise SettingsError(f"{name} is nested more than {DEEPEST} deep")
        if repeated > MOST_VALUES:
            raise SettingsError(f"{name} repeats more than {MOST_VALUES:,} values through aliases")
    return scalars
