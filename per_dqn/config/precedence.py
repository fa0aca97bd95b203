"""Where a preset's value gives way to another choice of the user's, and not only to its own key.

The warm-up and a user's network are settled in `Settings`, which is told the `suggested` keys.
"""

import re
from collections.abc import Mapping
from typing import Any

from per_dqn.config.settings import Settings
from per_dqn.config.sources import Source
from per_dqn.config.validation import validate

_PROPORTIONAL = {"replay.eps", "replay.clip"}


def settled(values: dict[str, Any], sources: Mapping[str, Source], family: str | None) -> Settings:
    def source(key: str) -> Source:
        return sources.get(key, Source.DEFAULT)

    suggested = {key for key in sources if source(key) < Source.USERS_FILE}
    agent, replay = dict(values["agent"]), dict(values["replay"])

    # The three keys of the target rule are one choice.
    if source("agent.munchausen") == Source.PRESET and (
        source("agent.double") or agent.get("target_rule") or agent.get("categorical")
    ):
        agent["munchausen"] = False
    typed = {k.split(".")[1] for k in sources if k[:6] == "agent." and source(k) == Source.TYPED}
    chosen = {key for key in typed & {"munchausen", "target_rule"} if agent.get(key)}
    if chosen or "double" in typed:
        off = {"munchausen": False, "target_rule": None}
        agent |= {key: off[key] for key in off.keys() & agent.keys() - chosen}

    # Another of our schemes, named by its class, has none of the proportional one's keys.
    is_other = re.match(r"per_dqn\.(?!.*(Proportional|Smoothed))", str(replay.get("_target_")))
    if is_other and "replay._target_" not in suggested:
        replay = {k: v for k, v in replay.items() if f"replay.{k}" not in suggested & _PROPORTIONAL}

    if "replay.halvings" in suggested and not str(replay.get("_target_")).endswith(".Smoothed"):
        replay.pop("halvings", None)

    values = values | {"agent": agent, "replay": replay}
    settings = validate(values, family=family, suggested=suggested)
    # `init_from` fills in the exploration that counts as unset.
    unset = [key for key in settings.agent.exploring if source(f"agent.{key}") <= Source.PRESET]
    settings.agent.model_fields_set.difference_update(unset)
    return settings
