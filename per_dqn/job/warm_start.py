"""`init_from`: a new run that begins with another's network, weights, scaling and exploration."""

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from per_dqn.config import DQNSettings, Settings, validate
from per_dqn.config.settings import AUTO
from per_dqn.errors import SettingsError
from per_dqn.run.folder import RunFolder, Warn
from per_dqn.run.trust import trusted

if TYPE_CHECKING:  # A sweep's launching process reads this file, and does without torch.
    from per_dqn.training.loop import Trainer

# The keys of `normalize` that the weights do not depend on.
_FREE = "ignore_outliers", "clip_rare_rewards", "center_rewards"


def agent_of(source: str) -> tuple[str, str]:
    """The option of `agent=` that its weights fit, and their kind of actions."""
    with _source(source) as folder:
        agent = folder.read_settings().agent
    return agent.name if agent.name in ("rainbow", "ddpg") else agent.kind, agent.actions


def adopt(
    settings: Settings, trust: bool, say: Callable[[str], None], begun: Settings | None = None
) -> Settings:
    """Weights mean something only in their own network, and in the units they were learned in.

    A job that has `begun` keeps the exploration that it began with, wherever its source is by now.
    """
    with _source(settings.init_from) as folder:
        source = folder.read_settings()
        own_network = source.network == settings.network  # Then the user has named it already.
        with trusted(folder.root, trust or own_network, ["network"]):
            then, now = source.agent, settings.agent
            if then.actions != now.actions or {then.kind, now.kind} == {"sac", "td3"}:
                raise SettingsError(
                    f"its agent is {then.name}, not {now.name}; add agent={then.name}"
                )
            if source.memory != settings.memory:  # Too much hangs on it to be taken over.
                raise SettingsError(f"its weights need memory={str(source.memory).lower()}")
        left = dict(begun.agent) if begun else _exploration_left(source, folder, settings)
    given = [key for key, value in settings.normalize if key in _FREE and value != AUTO]
    normalize = _with(source.normalize, settings.normalize, *given)
    changes: dict[str, Any] = {
        "network": settings.network if own_network else source.network,
        "recurrent": _with(settings.recurrent, source.recurrent, "size"),
        "normalize": normalize.model_copy(update={"values": source.scales_values}),
        "preprocess": _with(settings.preprocess, source.preprocess, "frame_stack", "image"),
    }
    if source.agent.support and settings.agent.support:
        changes["agent"] = _with(settings.agent, source.agent, "atoms", "v_min", "v_max")
    adopted = settings.model_copy(update=changes)
    if taken := [f"{key}={new}" for key, (new, _) in adopted.differences(settings).items()]:
        say(f"The weights of init_from need {', '.join(taken)}, so this run has that too.")
    unset = set(settings.agent.exploring) - settings.agent.model_fields_set
    left = {key: value for key, value in left.items() if key in unset}
    if left:
        words = ", ".join(f"agent.{key}={value}" for key, value in left.items())
        say(f"Exploration goes on from where init_from ended: {words}.")
    agent = adopted.agent.model_copy(update=left)
    agent.model_fields_set.difference_update(left)  # A job with no checkpoint yet looks again.
    return adopted.model_copy(update={"agent": agent})


def _exploration_left(source: Settings, folder: RunFolder, settings: Settings) -> dict[str, Any]:
    then, now = source.agent, settings.agent
    if not (isinstance(then, DQNSettings) and isinstance(now, DQNSettings)):
        return {key: getattr(then, key) for key in then.exploring}
    with folder.read_checkpoint(lambda _: None) as stored:
        step = stored["trainer"]["step"]
    start, end, duration = then.epsilons(source.horizon)
    epsilon = end if step >= duration else round(start + (end - start) * step / duration, 6)
    holds = then.hold_fraction if then.hold_zipf else 0.0
    if holds is not None:  # For as many more steps as the source would have held its actions.
        holds = round(min(max(holds * source.horizon - step, 0) / settings.horizon, 1.0), 6)
    end = min(now.epsilon_end, end)
    return {"epsilon_start": epsilon, "epsilon_end": end, "hold_fraction": holds}


def task_of(settings: Settings) -> dict[str, Any] | None:
    with _source(settings.init_from) as folder:
        return next(folder.recorded("task"), None)


def take_over(trainer: "Trainer", warn: Warn) -> None:
    """Every network, from the newest sound checkpoint. The optimisers and buffer start afresh."""
    with _source(trainer.settings.init_from) as folder, folder.read_checkpoint(warn) as stored:
        trainer.learner.load_networks(stored["trainer"]["learner"])
        trainer.adapter.inherit(stored["trainer"]["adapter"])
        source = validate(stored["settings"])
        explorer = getattr(trainer.collector, "explorer", None)
        state = stored["trainer"]["collector"].get("explorer")  # Ape-X keeps none.
        if explorer and state and source.explore == trainer.settings.explore:
            explorer.inherit(state, stored["trainer"]["step"] / source.horizon)


def _with(section: Any, source: Any, *keys: str) -> Any:
    return section.model_copy(update={key: getattr(source, key) for key in keys})


@contextlib.contextmanager
def _source(path: str | None) -> Iterator[RunFolder]:
    assert path is not None
    try:
        yield RunFolder(path)
    except SettingsError as error:
        raise SettingsError(f"init_from={path}: {error}") from None
