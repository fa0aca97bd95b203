"""Many alike rows as a few arrays, since each array is a file of its own in a checkpoint."""

from collections.abc import Sequence
from typing import Any

import numpy as np


def to_columns(rows: Sequence[Any]) -> Any:
    """Rows may be nested dicts, lists and tuples. What is not alike among them stays a list."""
    kinds = set(map(type, rows))
    if kinds == {np.ndarray} and len({row.dtype for row in rows}) == 1:
        numbers = np.concatenate([row.ravel() for row in rows])
        return {"kind": "array", "numbers": numbers, "shapes": [list(row.shape) for row in rows]}
    if len(kinds) != 1 or not kinds <= {dict, list, tuple}:
        return list(rows)
    columns: dict[Any, tuple[list[int], list[Any]]] = {}
    for index, row in enumerate(rows):
        for key, value in row.items() if isinstance(row, dict) else enumerate(row):
            places, values = columns.setdefault(key, ([], []))
            places.append(index)
            values.append(value)
    parts = [[key, places, to_columns(values)] for key, (places, values) in columns.items()]
    return {"kind": kinds.pop().__name__, "count": len(rows), "parts": parts}


def to_rows(columns: Any) -> list[Any]:
    if not isinstance(columns, dict):
        return list(columns)
    if columns["kind"] == "array":
        shapes = columns["shapes"]
        ends = np.cumsum([np.prod(shape, dtype=int) for shape in shapes])
        return list(map(np.reshape, np.split(columns["numbers"], ends[:-1]), shapes))
    rows: list[dict[Any, Any]] = [{} for _ in range(columns["count"])]
    for key, places, values in columns["parts"]:
        for index, value in zip(places, to_rows(values), strict=True):
            rows[index][key] = value
    if columns["kind"] == "dict":
        return rows
    kind = tuple if columns["kind"] == "tuple" else list
    return [kind(row.values()) for row in rows]
