"""Numbers from an episode's last `info`, and above all whether it was a success."""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from per_dqn.envs.interface import one_number
from per_dqn.errors import EnvError

SUCCESS = "is_success"


def success_of(info: Mapping[str, Any]) -> float | None:
    """Libraries differ in what they call it."""
    return next((number_in(info, key) for key in (SUCCESS, "success") if key in info), None)


def number_in(info: Mapping[str, Any], key: str) -> float | None:
    """A dotted key may also lead into nested dicts."""
    outer, _, inner = key.partition(".")
    if key not in info:
        return number_in(info[outer], inner) if isinstance(info.get(outer), Mapping) else None
    try:
        value = one_number(key, info[key])
    except EnvError:
        return None
    return value if math.isfinite(value) else None


def success_rate(found: Sequence[float | None]) -> float | None:
    """Some environments speak of success only when it comes, so silence counts as failure."""
    return None if set(found) <= {None} else statistics.fmean(value or 0.0 for value in found)
