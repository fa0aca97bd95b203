"""Whole greedy episodes, on seeds of their own."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from per_dqn.agents.exploration import Act
from per_dqn.envs.episodes import Episodes
from per_dqn.envs.wrappers import time_limit
from per_dqn.guest import generators

_LONGEST_EPISODE = 1_000_000  # A year of minutes fits. What outlasts this is taken never to end.
_CUT = 27_000  # Where episodes are cut from then on.

Watch = Callable[[int], None]  # Called at every state, with the episode's number.


class EvaluationEpisode(NamedTuple):
    score: float
    length: int
    info: dict[str, Any]  # That of its last step.
    cut: bool  # Whether evaluation broke it off, so that `score` is only a part of its return.


def evaluate(
    env: Episodes,
    act: Act,
    seeds: Sequence[int],
    max_steps: int | None = None,
    watch: Watch = lambda episode: None,
) -> list[EvaluationEpisode]:
    """One episode for each seed. The seed settles all of its luck, so two policies are paired."""
    played = []
    with generators.seeded(0):
        for number, seed in enumerate(seeds):
            generators.seed(seed)
            env.reset(seed)
            watch(number)
            _play_to(max_steps or _CUT, env, act, watch, number)
            episode = _so_far(env)
            if episode.cut and not max_steps and not env.never_ends:
                episode = _play_out(env, act, watch, number) or episode
            played.append(episode)
    return played


def cut_note(played: Sequence[EvaluationEpisode]) -> str:
    """What must be said beside the mean return of these episodes, if anything."""
    cut = [episode.length for episode in played if episode.cut]
    return f"({len(cut)} of {len(played)} episodes cut at {max(cut):,} steps)" if cut else ""


def _play_out(env: Episodes, act: Act, watch: Watch, number: int) -> EvaluationEpisode | None:
    """None if this shows that the task never ends. Finding that out takes long, so it is kept."""
    limit = max(_LONGEST_EPISODE, 10 * (time_limit(env.env) or 0))  # A wrapper may add steps.
    if env.never_ends is None:
        env.say(
            f"An evaluation episode has passed {_CUT:,} steps, and is played on for up to "
            f"{limit:,}. If the task never ends, set eval.max_steps."
        )
    _play_to(limit, env, act, watch, number)
    if env.never_ends is None:
        env.never_ends = not env.over
    return None if env.never_ends else _so_far(env)


def _play_to(limit: int, env: Episodes, act: Act, watch: Watch, number: int) -> None:
    while not env.over and env.length < limit:
        env.step(act([env.obs], None if env.mask is None else [env.mask])[0])
        watch(number)


def _so_far(env: Episodes) -> EvaluationEpisode:
    return EvaluationEpisode(env.score, env.length, env.info, cut=not env.over)
