"""`demos`: a dataset's episodes enter the buffer as the agent's own do, and are learned first."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from per_dqn.agents.exploration import Explorer, Masks
from per_dqn.config.streams import Stream
from per_dqn.envs.datasets import Playback, open_dataset
from per_dqn.envs.episodes import Episodes
from per_dqn.envs.make import Recipe
from per_dqn.envs.masks import MaskInInfo
from per_dqn.envs.task import Task
from per_dqn.errors import RunError, SettingsError
from per_dqn.experiment import build
from per_dqn.replay.demonstrations import DemonstrationBuffer
from per_dqn.training.collector import Collector
from per_dqn.training.console import Console
from per_dqn.training.loop import Trainer


def learn_from_demonstrations(
    trainer: Trainer, recipe: Recipe, env: gym.Env, console: Console
) -> None:
    """All of this follows from the run's seed, so a run that stops here loses only the time."""
    _load(trainer, recipe, env, console)
    settings = trainer.settings
    if settings.agent.kind == "dqn" and (updates := settings.imitation.pretrain_updates):
        console.say(f"Learning from them alone for {updates:,} updates.")
        trainer.calibrator.refit(trainer.replay)
        for _ in range(updates):
            trainer.learn(settings.agent.batch_size, 0)


def _load(trainer: Trainer, recipe: Recipe, env: gym.Env, console: Console) -> None:
    settings, task, replay = trainer.settings, trainer.learner.task, trainer.replay
    assert settings.demos is not None
    assert isinstance(replay, DemonstrationBuffer)
    if settings.preprocess.frame_stack > 1:
        env = env.env  # type: ignore[attr-defined]
    dataset = open_dataset(settings.demos, env)
    steps = int(dataset.total_steps)
    if steps > 0.9 * replay.capacity:
        raise SettingsError(
            f"demos={settings.demos} has {steps:,} steps, which stay in the buffer for good; "
            f"make room with replay.capacity={steps + replay.capacity}"
        )
    playback, fields = Playback(dataset, env), build.build_fields(settings, task, recorded=True)
    demonstrator = _Demonstrator(playback, task)
    stage, _ = build.build_stages(settings, task, replay.add, fields)
    step = 0
    try:
        seen = recipe.stacked(MaskInInfo(playback) if task.masked else playback)
        episodes = Episodes(seen, task, Stream.DEMONSTRATIONS.seed(settings), console.warn)
        collector = Collector(settings, [episodes], [stage], demonstrator, fields)
        for step in range(1, steps + 1):
            collector.step(step)
    except (RunError, OSError, LookupError, ValueError) as error:
        raise SettingsError(f"demos={settings.demos}, at its step {step}: {error}") from error
    replay.keep()
    mean = np.mean([episode.score for episode in collector.finished])
    console.say(
        f"Demonstrations: {len(collector.finished):,} episodes, {steps:,} steps, "
        f"mean return {mean:.2f}"
    )


class _Demonstrator(Explorer):
    def __init__(self, playback: Playback, task: Task) -> None:
        super().__init__(0)
        self._playback, self._actions = playback, task.actions

    def act(self, observations: Sequence[np.ndarray], step: int, masks: Masks = None) -> list[Any]:
        action = self._actions.encode(self._playback.action)
        if masks is not None and not masks[0][action]:
            raise ValueError(f"its action {self._playback.action} is illegal by its own mask")
        return [action]
