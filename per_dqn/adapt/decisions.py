"""The record of what a run has decided, for each setting that was left to `auto`."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from per_dqn.config import Settings
from per_dqn.config.settings import AUTO


class Ruling(NamedTuple):
    """What a rule makes of some measurements."""

    key: str
    value: Any
    reason: str


class Decision(NamedTuple):
    step: int
    key: str
    value: Any
    reason: str

    def __str__(self) -> str:
        return f"Decided at step {self.step:,}: {spelled(self.key, self.value)}, as {self.reason}."


def spelled(key: str, value: Any) -> str:
    """As on the command line."""
    return f"{key}={value:g}" if isinstance(value, float) else f"{key}={str(value).lower()}"


def opening_values(settings: Settings) -> dict[str, Any]:
    """Each key that a rule governs, with what `auto` stands for before any decision."""
    agent = settings.agent
    return {
        "agent.gamma": agent.usual_gamma,
        "agent.n_step": agent.usual_n_step,
        "agent.branches": False,
        "agent.finite_horizon": False,
        "agent.bound_values": False,
        "agent.remove_luck": False,
        "agent.random_steps": settings.horizon,
        "agent.advantage_learning": False,
        "agent.seek_steps": 0,
        "network.activation": "relu",
        "normalize.ignore_outliers": False,
        "normalize.clip_rare_rewards": False,
        "normalize.center_rewards": False,
    }


class Decisions:
    """`in_force` holds each key's value. One that the user gave is never changed."""

    def __init__(self, settings: Settings, actions_have_parts: bool) -> None:
        given, opening = settings.by_key(), opening_values(settings)
        keys = [key for key in opening if given.get(key) is not None]  # An agent has only some.
        keys = [key for key in keys if settings.explore == "deep" or key != "agent.seek_steps"]
        keys = [key for key in keys if actions_have_parts or key != "agent.branches"]
        self.left_to_auto = [key for key in keys if given[key] == AUTO]
        self.in_force = {key: opening[key] if given[key] == AUTO else given[key] for key in keys}
        self.made: list[Decision] = []
        self.on_decision: Callable[[], None] = lambda: None

    def make(self, step: int, *rulings: Ruling | None) -> None:
        """A ruling counts if it is the first on its key, or changes the value."""
        for key, value, reason in filter(None, rulings):
            is_first = all(each.key != key for each in self.made)
            if key in self.left_to_auto and (is_first or value != self.in_force[key]):
                self.in_force[key] = value
                self.made.append(Decision(step, key, value, reason))
                self.on_decision()

    def is_refused(self, key: str) -> bool:
        """Whether the user has switched it off."""
        return key not in self.left_to_auto and not self.in_force.get(key)

    def state_dict(self) -> dict[str, Any]:
        decided = {key: self.in_force[key] for key in self.left_to_auto}
        return {"in_force": decided, "made": [each._asdict() for each in self.made]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        stored = state["in_force"]
        self.in_force |= {key: stored[key] for key in self.left_to_auto if key in stored}
        self.made = [Decision(**each) for each in state["made"]]
