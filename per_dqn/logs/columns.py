"""Which of a table's columns plays which part."""

import re
from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

from per_dqn.config.settings import AUTO, ColumnSettings
from per_dqn.logs.table import Table

# As `_plain` spells them. Of several that a table has, the first counts.
_USUAL = {
    "episode": r"(episode|ep|trajectory|traj)(id|index|number|no)?",
    "time": r"timestep|step|t|timestamp|datetime|time|date",
    "reward": r"rewards?",
    "terminated": r"terminated|terminals?|terminations?|dones?",
    "truncated": r"truncated|truncations?|timeouts?",
    "action": r"actions?\d*",
}
_NO_OBSERVATION = r"next.*|.*next|column\d+|unnamed\d+|index"  # The future, and a saved index.


class Roles(NamedTuple):
    """The columns of each, under the table's own names."""

    episode: list[str]
    time: list[str]
    reward: list[str]
    terminated: list[str]
    truncated: list[str]
    action: list[str]
    observation: list[str]


def roles_in(table: Table, settings: ColumnSettings) -> Roles:
    given = {role: getattr(settings, role) for role in Roles._fields}
    named = {role: _named(table, role, given[role]) for role in given if given[role] != AUTO}
    for role in [role for role in given if role not in named]:
        # A column that is observed can still give the time, or be refused as the reward.
        used = [named[each] for each in named if each != "observation"]
        free = [name for name in table.names if not any(name in names for names in used)]
        named[role] = _usual(role, free)
    for role in "action", "reward", "observation":
        if not named[role]:
            table.refuse(f"name its {role} with columns.{role}=NAME; {_listed(table)}")
    for role, other in combinations(["reward", "action", "terminated", "observation"], 2):
        if shared := set(named[role]) & set(named[other]):
            table.refuse(f"{shared.pop()!r} is the {role} column, so can't be in columns.{other}")
    return Roles(**named)


def may_be_no_time(name: str, settings: ColumnSettings) -> bool:
    return settings.time == AUTO and _plain(name) in ("t", "time")


def _usual(role: str, free: list[str]) -> list[str]:
    if role == "observation":
        return [name for name in free if not re.fullmatch(_NO_OBSERVATION, _plain(name))]
    if role == "action":
        return [name for name in free if re.fullmatch(_USUAL[role], _plain(name))]
    patterns = _USUAL[role].split("|") if role == "time" else [_USUAL[role]]
    return [name for each in patterns for name in free if re.fullmatch(each, _plain(name))][:1]


def _named(table: Table, role: str, given: str | Sequence[str] | bool) -> list[str]:
    found = []
    for name in [given] if isinstance(given, str) else given or []:  # type: ignore[union-attr]
        alike = [each for each in table.names if _plain(each) == _plain(name)]
        if name not in table.names and len(alike) != 1:
            table.refuse(f"columns.{role} names {name!r}, but {_listed(table)}")
        found.append(name if name in table.names else alike[0])
    return list(dict.fromkeys(found))


def _listed(table: Table) -> str:
    names = ", ".join(repr(name[:40]) for name in table.names[:30])
    names += ", ..." * (len(table.names) > 30)
    has_gaps = sum(bool(re.fullmatch(r"column\d+", name)) for name in table.names) > 1
    hint = ". If that is a title, delete the rows above the header" * has_gaps
    return f"the row that was read as its header has {names}{hint}"


def _plain(name: str) -> str:
    return re.sub(r"[\s_:.-]", "", name.casefold())
