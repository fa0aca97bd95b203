"""Before format 5, what a run decided was spread over its parts, and no record was kept."""

import math
import re
from typing import Any

import numpy as np

State = dict[str, Any]

_OLD_CLASSES = r"per_dqn\.agents\.(\w+\.)?(Recurrent)?(Deep)?DQN"
_ON_TRIAL, _ON = 1, 2


def with_auto(settings: State) -> State:
    """`true` meant that the run would see whether to use it."""
    agent = {"finite_horizon": False} | settings.get("agent", {})
    if agent.get("kind") == "dqn" and settings.get("explore") != "deep":
        agent.setdefault("advantage_learning", False)
    agent |= dict.fromkeys(agent.pop("fitted", ()), "auto")
    agent |= {key: "auto" for key in ("bound_values", "remove_luck") if agent.get(key) is True}
    if re.fullmatch(_OLD_CLASSES, str(agent.get("_target_"))):
        agent["_target_"] = "per_dqn.agents.DQN"
    return settings | {"agent": agent}


def scaling(buffers: State) -> None:
    buffers["widened"] = np.zeros((), np.float32)
    if "fence" in buffers:
        buffers["clipping"] = buffers.pop("fence")
        buffers["timetable"] = np.zeros((0, len(buffers["clock"]) - 2), np.float32)
        del buffers["one_step"]


def into_adapter(trainer: State, settings: State) -> None:
    learner, old = trainer["learner"], trainer.pop("calibrator")
    learner |= {"optional": ["control_variate.", "guide."], "logged": {}}
    if "luck.trial_updates" in learner["networks"]:
        for part in "networks", "optimizers", "requires_grad", "training":
            entries = learner[part].items()
            learner[part] = {re.sub(r"^luck\b", "control_variate", k): v for k, v in entries}
    explorer = trainer["collector"].get("explorer", {})
    explorer["step"] = trainer["step"]
    endings = _endings(explorer.pop("haste")) if "haste" in explorer else None
    old = old or {"due": math.inf, "wait": 0, "inherited": False, "slack": 1, "flat": False}
    trainer["adapter"] = {
        "due": old["due"],
        "wait": old["wait"],
        "inherited": old["inherited"],
        "slack": old["slack"],
        "rewards_vary": not old["flat"],
        "survey": _survey(old, learner["scaling"]) if "rewards" in old else None,
        "endings": endings,
        "decisions": {"in_force": _in_force(learner, endings, settings), "made": []},
    }


def _survey(old: State, buffers: State) -> State:
    longest = max(old["lengths"]) if buffers.get("undiscounted", False) else math.inf
    if len(records := old["rewards"].pop("records", ())):  # The last row had recurred.
        sizes = (records[[0, -1]] * [-1, 1]).T
        old["rewards"]["records"] = np.stack([sizes, [[-1e9, -2e9]] * 2], 2)
    kept = {key: old[key] for key in ("seen", "lengths", "rewards")}
    return kept | {"clocks": True, "states_recur": old["may_stall"], "longest": longest}


def _endings(old: State) -> State:
    is_race, loops = old["switches"]
    return old | {"is_race": is_race, "loops": loops}


def _in_force(learner: State, endings: State | None, settings: State) -> State:
    networks, buffers = learner["networks"], learner["scaling"]
    phase = int(networks.get("control_variate._extra_state", 0))
    found: State = {"agent.remove_luck": phase == _ON}
    if phase in (_ON_TRIAL, _ON):
        found["agent.n_step"] = 1
    if phase == _ON:
        found["network.activation"] = "silu"
    if "value" in buffers:
        found["agent.random_steps"] = None  # The step at which rewards first varied was not kept.
        if not settings["agent"].get("categorical"):
            found["agent.bound_values"] = any(map(math.isfinite, buffers["bounds"].tolist()))
        found["normalize.center_rewards"] = bool(buffers["value"][2])
        found |= {"agent.gamma": 1.0} if buffers["undiscounted"] else {}
    if endings:
        way = endings["shortest"] * (endings["is_race"] and endings["loops"])
        found |= {"agent.advantage_learning": endings["loops"], "agent.seek_steps": way}
        if way:
            found["agent.gamma"] = min(max(0.95, 1 - 3 / way), settings["agent"]["gamma"])
    return found
