"""What an agent knows of an environment."""

from dataclasses import dataclass

from gymnasium import Space

from per_dqn.config import Settings
from per_dqn.envs.actions import Actions, actions_for
from per_dqn.envs.observations import Observations, observations_for


@dataclass(frozen=True)
class Task:
    observations: Observations
    actions: Actions
    masked: bool = False

    @classmethod
    def of(cls, settings: Settings, observed: Space, acted: Space) -> "Task":
        options = settings.preprocess
        observations = observations_for(observed, options.scale_by_bounds, options.nested_images)
        return cls(observations, actions_for(acted), settings.action_mask)
