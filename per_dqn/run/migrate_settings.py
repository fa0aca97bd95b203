"""The settings of a run of format 1 or 2, as today's."""

import re
from typing import Any

from per_dqn.config.settings import BUILT_IN_NETWORK

# What a run did before each key existed.
_TOP: dict[str, Any] = {"action_mask": False, "memory": False, "explore": "epsilon"}
_SECTIONS: dict[str, dict[str, Any]] = {
    "agent": {"fitted": [], "bound_values": False},
    "replay": {"recent_mix": 0.0, "provenance": False},
    "normalize": {"observations": False, "values": False, "robust": False},
    "imitation": {"priority_bonus": 1.0, "margin": 0.8, "weight": 1.0, "pretrain_updates": 0},
}
_DQN = {"hold_fraction": None, "cut_returns": False, "remove_luck": False}
_PART_OF_THE_TASK = "scale_by_bounds", "nested_images"  # See migrate_task.py.


def migrated_settings(values: dict[str, Any]) -> dict[str, Any]:
    today = _TOP | values
    for name, before in _SECTIONS.items():
        today[name] = before | values.get(name, {})
    if values.get("network", {}).get("_target_") == BUILT_IN_NETWORK:
        today["network"] = {"layer_norm": False, "activation": "relu"} | values["network"]
    if today["agent"].get("kind") == "dqn":
        today["agent"] = _DQN | today["agent"]
    if "kappa" in today["replay"]:
        today["replay"].setdefault("relative", False)
    preprocess = values.get("preprocess", {})
    today["preprocess"] = {k: v for k, v in preprocess.items() if k not in _PART_OF_THE_TASK}
    kwargs = dict(values.get("env_kwargs", {}))
    limit = kwargs.get("max_episode_steps")
    if _shows_atari_screens(values) and isinstance(limit, int | float) and limit > 0:
        del kwargs["max_episode_steps"]  # It counted frames then, and counts steps now.
        today["env_kwargs"] = kwargs | {"max_num_frames_per_episode": int(limit)}
    return today


def _shows_atari_screens(values: dict[str, Any]) -> bool:
    """From the settings alone, since reading a run imports no environment."""
    env, preprocess = str(values.get("env")), values.get("preprocess", {})
    as_for_atari = preprocess.get("frame_stack") == 4 and preprocess.get("clip_rewards")
    old_id = as_for_atari and re.fullmatch(r"\w+-v[04]", env)
    is_atari = re.search(r"(^|:)(ale_py:|ALE/)|NoFrameskip-v", env) or old_id
    return bool(is_atari) and values.get("env_kwargs", {}).get("obs_type") != "ram"
