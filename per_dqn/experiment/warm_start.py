"""`init_from`: a new run that begins with another's weights and scaling."""

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from per_dqn.config import Settings
from per_dqn.errors import SettingsError
from per_dqn.run.archive import read_archive
from per_dqn.run.folder import RunFolder

if TYPE_CHECKING:  # A sweep's launching process reads this file, and does without torch.
    from per_dqn.training.loop import Trainer


def with_its_scaling(settings: Settings, say: Callable[[str], None]) -> Settings:
    """Weights mean something only in the units that they were learned in."""
    assert settings.init_from is not None
    with _named(settings):
        source = RunFolder(settings.init_from).read_settings()
    normalize = {"observations": source.normalize.observations, "values": source.scales_values}
    bounds = {"scale_by_bounds": source.preprocess.scale_by_bounds}
    bounds["nested_images"] = source.preprocess.nested_images
    changes: dict[str, Any] = {
        "normalize": settings.normalize.model_copy(update=normalize),
        "preprocess": settings.preprocess.model_copy(update=bounds),
    }
    if source.agent.kind == "dqn" and settings.agent.kind == "dqn" and source.agent.categorical:
        support = {"v_min": source.agent.v_min, "v_max": source.agent.v_max}
        changes["agent"] = settings.agent.model_copy(update=support)
    adopted = settings.model_copy(update=changes)
    before = settings.by_key()
    if taken := [f"{k}={v}" for k, v in adopted.by_key().items() if v != before[k]]:
        say(f"The weights of init_from need {', '.join(taken)}, so this run has that too.")
    return adopted


def take_over(trainer: "Trainer") -> None:
    """Every network, from the last checkpoint. The optimisers and the buffer start afresh."""
    assert trainer.settings.init_from is not None
    folder = RunFolder(trainer.settings.init_from)
    with _named(trainer.settings):
        if not folder.checkpoints():
            raise SettingsError("it has no checkpoint")
        with read_archive(folder.checkpoints()[-1]) as stored:
            state = stored["trainer"]
            trainer.learner.load_networks(state["learner"])
            if "calibrator" in state:
                trainer.calibrator.inherit(state["calibrator"])


@contextlib.contextmanager
def _named(settings: Settings) -> Iterator[None]:
    try:
        yield
    except SettingsError as error:
        raise SettingsError(f"init_from={settings.init_from}: {error}") from None
