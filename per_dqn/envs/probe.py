"""A first look at an environment, whose spaces pick the defaults."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gymnasium import spaces

from per_dqn.config.compose import Traits
from per_dqn.config.given import NOTHING, Given, name_of
from per_dqn.config.settings import Pluggable
from per_dqn.envs import make
from per_dqn.envs.actions import actions_for, check_bounded
from per_dqn.envs.observations import is_image
from per_dqn.envs.registry import find_spec
from per_dqn.envs.spaces import leaves


@dataclass(frozen=True)
class Probe:
    given: Given = NOTHING

    def preset(self, name: str) -> str | None:
        """The id under which a preset would be filed. A callable has none."""
        return None if self.given.env else find_spec(name).id

    def traits(self, name: str, kwargs: Mapping[str, Any], wrappers: Sequence[Pluggable]) -> Traits:
        origin = self.given.env or find_spec(name)
        family = make.family_of(origin, kwargs)
        found = make.find_wrappers(wrappers, self.given)
        # Atari's wrappers are written for the preprocessed screen, and leave its family alone.
        with make.wrapped(
            make.make_plain(origin, kwargs), [] if family == "atari" else found
        ) as env:
            observed, acted, made = env.observation_space, env.action_space, env.unwrapped
        check_bounded(acted)
        actions = actions_for(acted).kind
        if any(map(is_image, leaves(observed))):
            family = family or "pixels"
        elif isinstance(observed, spaces.Discrete) and actions == "discrete":
            family = "tabular"
        if self.given.env:
            label = made.spec.id if made.spec else type(made).__name__
            return Traits(label, family, actions, name_of(self.given.env))
        module, known_as = name.rpartition(":")[0], find_spec(name).id
        return Traits(f"{module}:{known_as}" if module else known_as, family, actions)
