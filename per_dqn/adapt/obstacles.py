"""Why a mechanism can't serve a run. One that the user has asked for is then refused."""

from collections.abc import Iterator
from typing import Any

from per_dqn.adapt.decisions import Ruling, spelled
from per_dqn.agents.control_variate import ControlVariate
from per_dqn.agents.dqn import DQN
from per_dqn.agents.learner import Learner
from per_dqn.agents.target_rules import AdvantageLearning
from per_dqn.config import Settings
from per_dqn.config.settings import AUTO
from per_dqn.envs.actions import MOST_COMBINATIONS, Parts, form_for, how_many
from per_dqn.errors import SettingsError

_UNSCALED = "values are not scaled, so the rewards are not measured"


def rulings(settings: Settings, learner: Learner, has_actors: bool) -> Iterator[Ruling]:
    """What is settled before the first step."""
    given = settings.by_key()
    if "agent.branches" in given:
        ruling = _branches(settings, learner.task.actions)
        if given[ruling.key] not in (AUTO, ruling.value):
            asked = spelled(ruling.key, given[ruling.key])
            raise SettingsError(f"{asked} can't apply, as {ruling.reason}")
        yield ruling
        if ruling.value:
            reason = "in a longer return, the other parts' later choices drown each part's share"
            yield Ruling("agent.n_step", 1, reason)
    for key, off, obstacle in _obstacles(settings, learner):
        if obstacle and given.get(key) == AUTO:
            yield Ruling(key, off, obstacle)
        elif obstacle and given.get(key):
            raise SettingsError(f"{spelled(key, given[key])} can't apply, as {obstacle}")
    if not settings.scales_values:
        yield Ruling("agent.gamma", settings.agent.usual_gamma, _UNSCALED)
        yield Ruling("agent.random_steps", 0, _UNSCALED)
    elif has_actors:
        yield Ruling("agent.random_steps", 0, "each actor explores with an epsilon of its own")
    if obstacle := to_finding_a_horizon(settings):
        yield Ruling("agent.finite_horizon", False, obstacle)
    if settings.explore == "deep" and (obstacle := to_lower_discount(settings)):
        yield Ruling("agent.seek_steps", 0, obstacle)
    if obstacle := _own_agent(learner) or AdvantageLearning.obstacle(settings, learner.task):
        yield Ruling("agent.advantage_learning", False, obstacle)
    elif settings.explore != "deep":
        yield Ruling("agent.advantage_learning", True, "small gaps drown in a network's errors")


def to_finding_a_horizon(settings: Settings) -> str | None:
    if settings.agent.gamma != AUTO:
        return "agent.gamma is set, so a time limit is taken to cut a task that goes on"
    if settings.hindsight or settings.replay.stages:
        return "hindsight, or a stage of your own, may end a return at any step"
    if not settings.replay.provenance:
        return "finding a clock takes replay.provenance"
    return None if settings.scales_values else _UNSCALED


def to_bounding_values(learner: Learner) -> str | None:
    is_distribution = learner.head.size > 1
    return "the head gives a distribution, which its atoms bound" if is_distribution else None


def to_lower_discount(settings: Settings) -> str | None:
    """Why deep exploration may not treat the task as a race to the goal."""
    if settings.agent.gamma != AUTO:
        return "agent.gamma is set, and brief seeking goes with a lower one"
    if settings.demos:
        return "demonstrations show the way"
    return None if settings.scales_values else _UNSCALED


def _branches(settings: Settings, actions: Any) -> Ruling:
    """The task has settled this already, since the network is built for it."""
    form = actions.form
    is_on = form == "branched"
    if not isinstance(actions, Parts):
        return Ruling("agent.branches", False, "a Discrete action has no parts")
    if form != form_for(actions.space, settings.agent):
        reason = f"the stored weights have {'branches' if is_on else 'no branches'}"
        return Ruling("agent.branches", is_on, reason)
    amount = f"more than the {MOST_COMBINATIONS:,} that can" if is_on else "few enough to"
    count = f"the action's parts make {how_many(actions.combinations)} combinations"
    return Ruling("agent.branches", is_on, f"{count}, {amount} have an output each")


def _own_agent(learner: Learner) -> str | None:
    return None if isinstance(learner, DQN) else "the agent's class does not extend DQN"


def _obstacles(settings: Settings, learner: Learner) -> Iterator[tuple[str, Any, str | None]]:
    unscaled = None if settings.scales_values else _UNSCALED
    yield "agent.bound_values", False, unscaled or to_bounding_values(learner)
    yield "normalize.center_rewards", False, unscaled
    not_robust = None if settings.normalize.robust else "normalize.robust is off"
    yield "normalize.clip_rare_rewards", False, unscaled or not_robust
    if settings.hindsight:
        yield "agent.finite_horizon", False, "hindsight ends its copies by their own goals"
    if not settings.normalize.observations:
        yield "normalize.ignore_outliers", False, "observations are not scaled"
    obstacle = _own_agent(learner) or ControlVariate.obstacle(settings, learner.task)
    yield "agent.remove_luck", False, obstacle
    if settings.explore == "deep":
        yield "agent.seek_steps", 0, unscaled
