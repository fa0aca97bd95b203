"""The buffer in a run's last checkpoint, column by column and in the user's units."""

import os
import warnings
from typing import Any

import numpy as np

from per_dqn.config import Settings, validate
from per_dqn.envs.observations import MixedObservations, VectorObservations
from per_dqn.envs.spaces import named_leaves
from per_dqn.envs.task import Task
from per_dqn.errors import RunError, SettingsError
from per_dqn.replay import Mixed, Proportional, Scheme, Uniform
from per_dqn.replay.building import build_buffer, build_scheme
from per_dqn.replay.fields import fields_of
from per_dqn.run.folder import RunFolder
from per_dqn.run.trust import trusted

Columns = dict[str, Any]


class StoredReplay:
    """Rows are in the order of `ids`, which is oldest first."""

    def __init__(self, run: str | os.PathLike[str], trust: bool = False) -> None:
        folder = RunFolder(run)
        folder.read_settings()  # Refuses a folder that holds no run.
        with folder.read_checkpoint() as state:
            self.settings, self.task = validate(state["settings"]), Task.rebuild(state["task"])
            self.step, stored = state["trainer"]["step"], state["trainer"]["replay"]
            if not stored["added"]:
                raise RunError(f"the last checkpoint of {folder.path} holds no transition yet")
            self._scheme = _scheme_if_at_hand(self.settings, run, trust)
            if self._scheme is None:
                stored = stored | {"kinds": None, "scheme": {}}
            self.buffer = build_buffer(self.settings, self.task, self._scheme or Uniform())
            self.buffer.load_state_dict(stored)
        self.ids = self.buffer.ids_since()

    def column(self, name: str, rows: Any = slice(None)) -> np.ndarray:
        """A field as it is stored."""
        return self.buffer.column(name, self.ids[rows])

    def internal_fields(self) -> set[str]:
        """The run's own bookkeeping. In a run that has no use for a name, it may be a user's."""
        settings, scaled = self.settings, self.settings.scales_values
        used = {"span": scaled, "origin": scaled and settings.normalize.robust}
        used |= {"provenance": settings.replay.provenance}
        used |= dict.fromkeys(["first", "source", "state"], settings.memory)
        return {name for name in used if used[name]} | {f.name for f in fields_of(self._scheme)}

    def actions(self) -> Any:
        """As the environment took them. An action of one number is that number."""
        decoded = np.array([self.task.actions.decode(each) for each in self.column("action")])
        return decoded.ravel() if decoded[0].size == 1 else list(decoded)

    def rewards(self) -> np.ndarray:
        rewards = self.column("reward").astype(float)
        if "origin" in self.internal_fields():  # Taken off very large rewards, for their digits.
            rewards += self.column("origin") * self.column("span").astype(float)
        return rewards

    def priorities(self) -> Columns:
        """Before any mixing, the probability is proportional to `priority ** alpha`."""
        if self._scheme is None:
            return {}
        scheme, slots = self.buffer.scheme, self.ids % self.buffer.capacity
        scheme = scheme.scheme if isinstance(scheme, Mixed) else scheme
        if isinstance(scheme, Proportional):  # Its masses count in errors, or in mean errors.
            masses = scheme.state_dict()["masses"][slots]
        else:
            masses = scheme.probabilities(slots, len(slots))
            masses = masses / masses.max()
        priority = masses ** (1 / (getattr(scheme, "alpha", 1) or 1))
        return {"priority": priority, "probability": self.buffer.probabilities()}

    def uniform_draws(self) -> np.ndarray:
        """How often uniform replay would have drawn each item by now, on average.

        An item's age matters as much as its priority, so this is what its draws compare with.
        """
        settings, buffer, train = self.settings, self.buffer, self.settings.train
        demo = self.column("demo") if settings.demos else np.zeros(len(self.ids), bool)
        kept, laps = demo.sum(), (buffer.added - 1) // buffer.capacity + 1
        own = max(buffer.added - kept * laps, 1)  # Time is counted in the agent's own items.
        steps_per_item = max(self.step, 1) / own
        rate = settings.agent.batch_size * train.updates / train.every * steps_per_item
        if settings.memory:  # Only a sequence's scored steps count as drawn.
            rate *= 1 - (settings.recurrent.burn_in + 1) / settings.recurrent.length
        newer = np.cumsum(~demo[::-1])[::-1] - 1
        since = np.where(demo, 0, own - 1 - newer)
        since = np.clip(since, min(train.learning_starts / steps_per_item, own), own)

        def share_of_draws_until(time: Any) -> np.ndarray:
            """The integral of 1 / size, as the buffer fills and then stays full."""
            size = np.minimum(kept + time + 0.5, buffer.capacity)
            return np.log(size) + (kept + time + 0.5 - size) / buffer.capacity

        draws = rate * (share_of_draws_until(own) - share_of_draws_until(since))
        if kept and settings.agent.imitates:
            draws += demo * settings.imitation.pretrain_updates * settings.agent.batch_size / kept
        return draws

    def numbers(self, field: str) -> Columns:
        """A column for each number of `obs` or `next_obs`. Images are left out."""
        codec, names = self.task.observations, self._leaf_names(field)
        if isinstance(codec, VectorObservations):
            vector, rows = codec, self.column(field)
        elif isinstance(codec, MixedObservations) and codec.rest:
            pieces = np.array_split(np.arange(len(self.ids)), len(self.ids) // 1000 + 1)
            rows = np.concatenate([codec.rows(self.column(field, piece)) for piece in pieces])
            vector, names = codec.rest[0], codec.apart(names)[1]
        else:
            return {}
        return {
            name + (f"[{','.join(map(str, index))}]" if index else ""): values[:, *index]
            for name, values in zip(names, vector.decode(rows), strict=True)
            for index in np.ndindex(values.shape[1:])
        }

    def images(self, field: str, rows: Any = slice(None)) -> dict[str, np.ndarray]:
        """Each image of `obs` or `next_obs`, as an array of the shape that its space has."""
        if isinstance(self.task.observations, VectorObservations):
            return {}
        decoded = self.task.observations.decode(self.column(field, rows))
        parts = zip(self._leaf_names(field), decoded, self.task.encodings, strict=True)
        return {name: values for name, values, encoding in parts if encoding.image}

    def _leaf_names(self, field: str) -> list[str]:
        return [name for name, _ in named_leaves(self.task.observations.space, field)]


def _scheme_if_at_hand(settings: Settings, run: Any, trust: bool) -> Scheme | None:
    """Only the scheme can turn its state into probabilities. All else is plain data."""
    try:
        with trusted(run, trust, ("replay",)):
            return build_scheme(settings)
    except SettingsError as error:
        warnings.warn(f"priority and probability are left out: {error}", stacklevel=4)
        return None
