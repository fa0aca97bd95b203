"""What a policy is held against: random play, the best constant action, and the user's rule."""

import inspect
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.spaces import flatdim

from per_dqn.agents.exploration import Act, Masks
from per_dqn.envs.actions import RoundedActions
from per_dqn.envs.episodes import Episodes
from per_dqn.envs.masks import MASK
from per_dqn.envs.spaces import bounds, row_of
from per_dqn.errors import SettingsError

_GRID_POINTS = 32  # Constant actions to try, however few the episodes.

TotalReturn = Callable[[Act, int], float]  # Over the first so many of some fixed episodes.


def random_play(actions: Any, rng: np.random.Generator) -> Act:
    def act(observations: Sequence[np.ndarray], masks: Masks = None) -> list[Any]:
        if actions.kind != "discrete":
            return [rng.uniform(-1, 1, actions.size).astype(np.float32)]
        return [actions.random(rng, None if masks is None else masks[0])]

    return act


def constant(actions: Any, action: Any) -> Act:
    """Where the action is illegal, it takes the legal one with the nearest number."""

    def act(observations: Sequence[np.ndarray], masks: Masks = None) -> list[Any]:
        return [action if masks is None else actions.nearest_legal(action, masks[0])]

    return act


def constants(actions: Any, episodes: int, rng: np.random.Generator) -> list[Any]:
    """The actions to try: all, or else as many as a round of `episodes` can play, spread evenly."""
    most = max(episodes, _GRID_POINTS)
    if actions.kind != "discrete":
        return _grid(actions.size, most, rng)
    if actions.form == "numbered":
        return actions.spread(most)
    found = {each.tobytes(): each for each in actions.spread(most // 2)}
    while len(found) < min(most, actions.combinations):
        drawn = actions.random(rng, None)
        found[drawn.tobytes()] = drawn
    return list(found.values())


def best_constant(
    actions: Any, candidates: list[Any], total_return: TotalReturn, episodes: int
) -> Any:
    """By successive halving. A round plays about `episodes`, and at least one for each action."""
    while len(candidates) > 1:
        count = math.ceil(episodes / len(candidates))
        candidates.sort(key=lambda action: -total_return(constant(actions, action), count))
        del candidates[(len(candidates) + 1) // 2 :]
    return candidates[0]


def users_rule(rule: Any, env: Episodes, is_stack: bool) -> Act:
    """`rule` is a function of the observation, or an object with `act` and perhaps `reset`.

    It also gets those of `mask`, `info` and `reward` that it names. Of a stack of frames it gets
    the newest, unless it is a policy that was trained on stacks.
    """
    function = getattr(rule, "act", rule)
    if not callable(function) or inspect.isclass(rule):
        raise SettingsError(f"rule must be a function of the observation, got {rule!r}")
    wanted = _keywords(function)
    own_space = getattr(getattr(function, "__self__", None), "observation_space", None)
    unstacks = is_stack and (
        own_space is None or flatdim(own_space) != flatdim(env.env.observation_space)
    )
    score = 0.0

    def act(observations: Sequence[np.ndarray], masks: Masks = None) -> list[Any]:
        nonlocal score
        if not env.length and hasattr(rule, "reset"):
            rule.reset()
        reward, score = env.score - score if env.length else None, env.score
        offered = {"mask": env.info.get(MASK), "info": env.info, "reward": reward}
        obs = row_of(env.raw, -1) if unstacks else env.raw
        chosen = function(obs, **{name: offered[name] for name in wanted & offered.keys()})
        actions, is_logged = env.task.actions, bool(env.task.of_table)
        space, own = actions.space, env.env.action_space
        try:
            may_stray = is_logged and isinstance(actions, RoundedActions)
            action = actions.encode(np.rint(chosen).clip(*bounds(space)) if may_stray else chosen)
        except (TypeError, ValueError) as error:
            which = "is no action" + " that the policy's log shows" * is_logged
            raise SettingsError(f"the rule gave {chosen!r}, which {which}: {error}") from None
        if masks is not None and not masks[0][action].all():
            raise SettingsError(
                f"the rule chose {chosen}, which is illegal at step {env.length} of an episode; "
                "give it a parameter named mask to see the legal actions"
            )
        if isinstance(space, spaces.Box):
            # By way of [-1, 1], a 0 could come back as 1e-8, and an order of nothing pay a fee.
            exact = np.reshape(chosen, space.shape)
            if isinstance(own, spaces.Box):  # A log's policy keeps to a narrower range.
                exact = np.clip(exact, *(x.reshape(space.shape) for x in (own.low, own.high)))
            env.decode = lambda action: np.asarray(exact, own.dtype)
        return [action]

    return act


def _keywords(function: Any) -> set[str]:
    try:
        return set(list(inspect.signature(function).parameters)[1:])
    except ValueError:  # Some built-in functions have no signature.
        return set()


def _grid(size: int, most: int, rng: np.random.Generator) -> list[Any]:
    """Points in [-1, 1], with the centre among them."""
    per_axis = max(int(_GRID_POINTS ** (1 / size)) | 1, 3)
    if per_axis**size > most + 1:
        points = [np.zeros(size), *rng.uniform(-1, 1, (most - 1, size))]
    else:
        points = list(np.array(list(itertools.product(np.linspace(-1, 1, per_axis), repeat=size))))
    return [point.astype(np.float32) for point in points]
