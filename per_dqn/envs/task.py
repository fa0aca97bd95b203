"""What an agent knows of an environment."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from per_dqn.config.settings import AUTO, Settings
from per_dqn.envs import masks
from per_dqn.envs.actions import (
    Form,
    Parts,
    RoundedActions,
    actions_for,
    form_for,
)
from per_dqn.envs.encoding import Choice, Encoding, decide
from per_dqn.envs.observations import ImageObservations, observations_for
from per_dqn.envs.spaces import (
    Labels,
    Row,
    describe,
    difference,
    leaves,
    named_leaves,
    one_line,
    rebuild,
    unbatched,
)
from per_dqn.errors import EnvError, SettingsError


class Task:
    """How observations are stored, how actions are numbered, and whether masks are obeyed.

    Without `encodings`, the spaces alone decide what is an image. `padded` says that one
    observation comes with an extra axis of length 1, and so looks like a batch. `square_is_grid`
    says that a 2x2 action mask is a grid of the combinations. Without an `action_form`, the space
    alone decides what an agent's action is.
    """

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        masked: bool = False,
        encodings: Sequence[Encoding] = (),
        padded: bool = False,
        square_is_grid: bool = False,
        action_form: Form | None = None,
    ) -> None:
        self.encodings = encodings or decide(observation_space)
        self.observations = observations_for(observation_space, self.encodings)
        self.actions = actions_for(action_space, square_is_grid, action_form)
        self.masked, self.padded, self._square_is_grid = masked, padded, square_is_grid
        self._refuses_masks = False
        self.of_table = self if isinstance(observation_space, Row) else None

    @classmethod
    def of(
        cls,
        settings: Settings,
        observed: Space,
        acted: Space,
        first: tuple[Any, Mapping[str, Any]] | None = None,
        stored: Mapping[str, Any] | None = None,
    ) -> "Task":
        """A run's task. `first` is what its first reset gave, and `stored` an earlier `describe()`.

        Weights mean something only for the inputs that they were learned on, so `stored` wins.
        """
        obs, info = first or (None, {})
        if stored:
            task = cls.rebuild(stored).on(observed, acted)
        else:
            frames, scaled = settings.preprocess.frame_stack, settings.normalize.observations
            encodings = decide(observed, obs, _image_choice(settings, observed), frames, scaled)
            padded = obs is not None and unbatched(observed, obs) is not None
            form = form_for(acted, settings.agent)
            task = cls(observed, acted, encodings=encodings, padded=padded, action_form=form)
        task.masked = settings.action_mask is True
        has_mask = info.get(masks.MASK) is not None or masks.in_observations(observed)
        if settings.action_mask == AUTO and has_mask and isinstance(task.actions, RoundedActions):
            raise SettingsError(
                f"the environment gives an action mask, which {settings.agent.name} can't obey; "
                "use agent=dqn, or action_mask=false"
            )
        if settings.action_mask == AUTO and task.actions.kind == "discrete":
            task.masked = has_mask
            task._refuses_masks = first is not None and not task.masked
        return task

    @classmethod
    def rebuild(cls, data: Mapping[str, Any]) -> "Task":
        observed, acted = rebuild(data["observation_space"]), rebuild(data["action_space"])
        encodings = [Encoding(**each) for each in data["readings"]]
        rest = data["padded"], data["square_is_grid"], data["action_form"]
        return cls(observed, acted, data["masked"], encodings, *rest)

    def describe(self) -> dict[str, Any]:
        """In JSON's types. A table's task keeps its columns on any environment."""
        if self.of_table not in (None, self):
            return self.of_table.describe() | {"masked": self.masked}  # type: ignore[union-attr]
        return {
            "observation_space": describe(self.observations.space),
            "action_space": describe(self.actions.space),
            "masked": self.masked,
            "readings": [encoding._asdict() for encoding in self.encodings],
            "padded": self.padded,
            "square_is_grid": self._square_is_grid,
            "action_form": self.actions.form,
        }

    def on(self, observed: Space, acted: Space) -> "Task":
        """This task for an environment with these spaces, if they mean what its own do."""
        if self.of_table and isinstance(observed, spaces.Box):
            return self.of_table._on_columns(observed, acted)
        pairs = {"observation": (self.observations, observed), "action": (self.actions, acted)}
        for role, (own, space) in pairs.items():
            if found := difference(own.space, space, bounds_count=role == "action"):
                raise SettingsError(
                    f"the policy was trained on the {role} space {found[0]}, but the environment "
                    f"has {found[1]}; give it the spaces that it had, or train a new policy"
                )
        task = copy.copy(self)
        form: Any = self.actions.form
        task.actions = actions_for(acted, self._square_is_grid, form)  # Its type may be another.
        return task

    def _on_columns(self, observed: spaces.Box, acted: Space) -> "Task":
        """The environment's numbers are the table's columns. Actions keep to the logged ones."""
        columns, own = leaves(self.observations.space), self.actions
        if observed.shape != (len(columns),) or any(isinstance(x, Labels) for x in columns):
            raise SettingsError(
                f"the policy reads the columns {one_line(self.observations.space)}, but the "
                f"environment gives {one_line(observed)}; it must give those numbers, in order"
            )
        kept: Any = own.space
        if own.kind == "discrete":
            logged = [own.decode(number) for number in range(own.size)]  # type: ignore[arg-type]
        else:
            shape = () if acted.shape == () and own.size == 1 else kept.shape
            logged = [np.asarray(end, acted.dtype).reshape(shape) for end in (kept.low, kept.high)]
            dtype: Any = acted.dtype
            if isinstance(own, RoundedActions) and dtype.kind == "f":
                dtype = kept.dtype
            kept = spaces.Box(logged[0].astype(dtype), logged[1].astype(dtype), shape, dtype)
        if not all(each.dtype.kind != "U" and acted.contains(each) for each in logged):
            raise SettingsError(
                f"the policy's actions are {one_line(own.space)}, which the environment's "
                f"{one_line(acted)} does not hold"
            )
        origins = Encoding(origin=[encoding.origin for encoding in self.encodings])
        form: Any = own.form
        task = Task(observed, kept, self.masked, [origins], action_form=form)
        task.of_table = self
        return task

    def legal(self, info: Mapping[str, Any], terminated: bool) -> np.ndarray | None:
        """One new boolean for each action, in the state that `info` came with."""
        if not self.masked:
            if self._refuses_masks and info.get(masks.MASK) is not None:
                raise EnvError(
                    "the environment gives an action mask now, but its first reset gave none; "
                    "give one with every state, or set action_mask=false"
                )
            return None
        actions: Any = self.actions
        if terminated:  # Nothing is bootstrapped from here, so its mask may be anything.
            return np.zeros(actions.size, bool)
        if (mask := info.get(masks.MASK)) is None:
            raise EnvError(
                f"this run obeys masks, but the environment has no mask in {masks.PLACES}. "
                "action_mask=false does without"
            )
        try:
            legal = actions.legal(mask)
        except ValueError as error:
            raise EnvError(f"{error}. action_mask=false ignores masks") from None
        if not actions.any_legal(legal):
            raise EnvError(
                "the action mask leaves no legal action in a state that does not end the episode; "
                "return terminated=True there, or allow an action that waits"
            )
        return legal

    def summary(self) -> list[str]:
        """How each part is read, in words."""
        parts = zip(named_leaves(self.observations.space), self.encodings, strict=True)
        words = [f"{name} {_in_words(leaf, encoding)}".strip() for (name, leaf), encoding in parts]
        lines = [f"Observation: {'; '.join(words)}"]
        if isinstance(self.actions, Parts) and isinstance(self.actions.space, spaces.Box):
            lines.append(f"Actions: {_whole_numbers_in_words(self.actions)}")
        if self.masked:
            lines.append("Actions: only those that the environment's mask allows")
        return lines


def _image_choice(settings: Settings, observed: Space) -> Choice:
    """Whoever brings convolutions, or a network of their own, for a Box with channels means it."""
    options, network = settings.preprocess, settings.network
    own_network = network.conv != AUTO or network.users_class
    if options.image != AUTO or not own_network or not isinstance(observed, spaces.Box):
        return options.image
    return True if len(observed.shape) - (options.frame_stack > 1) in (3, 4) else AUTO


def _in_words(leaf: Any, encoding: Encoding) -> str:
    if encoding.image:
        channels, height, width = ImageObservations(leaf, encoding).shape
        return f"as an image of {height}x{width}, with {_counted(channels, 'channel')}"
    size = spaces.flatdim(leaf)
    if isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete):
        return f"as categories, with {_counted(size, 'value')} in all"
    flat = ", not as an image (see preprocess.image)" if len(leaf.shape) > 1 else ""
    return f"as a row of {_counted(size, 'number')}{flat}"


def _whole_numbers_in_words(actions: Parts) -> str:
    ranges = f"whole numbers, with up to {_counted(max(actions.counts), 'value')} in a range"
    if isinstance(actions, RoundedActions):
        return f"{ranges}, rounded from a continuous action (agent=dqn would value each one)"
    return f"{ranges}, each valued apart (agent=sac would round a continuous action)"


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
