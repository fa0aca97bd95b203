"""One run from start to summary: build it, claim its folder, train, and report."""

import contextlib
import importlib.metadata
import platform
import shlex
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from per_dqn import __version__, build, hardware
from per_dqn.agents.learner import Learner
from per_dqn.build import Stream, Task
from per_dqn.config import Settings
from per_dqn.envs.make import make_env
from per_dqn.envs.spaces import describe
from per_dqn.errors import RunError, SettingsError
from per_dqn.jit import shared_compilation
from per_dqn.replay import PrioritizedReplayBuffer
from per_dqn.request import Request
from per_dqn.run.folder import RunFolder
from per_dqn.training.collector import Source
from per_dqn.training.console import Console
from per_dqn.training.evaluation import evaluate
from per_dqn.training.loop import Trainer
from per_dqn.training.monitor import Monitor

_PACKAGES = "torch", "gymnasium", "numpy", "numba", "hydra-core", "tensorboard"

MakeSource = Callable[[Settings, Task, Learner, PrioritizedReplayBuffer], Source]


@dataclass(frozen=True)
class Result:
    """A finished run. It also stands for its folder: `load_policy(result)` works."""

    run_dir: Path
    summary: dict[str, Any] = field(repr=False)
    final_return: float
    best_return: float

    def __fspath__(self) -> str:
        return str(self.run_dir)


def _local_source(
    settings: Settings, task: Task, learner: Learner, replay: PrioritizedReplayBuffer
) -> Source:
    return build.build_collector(settings, task, learner, replay.add)


def run(
    request: Request,
    console: Console,
    command: str = "per-dqn",
    make_source: MakeSource = _local_source,
) -> Result:
    """`command` is how the user starts a run, for the hint on resuming."""
    settings, folder = request.settings, request.folder
    with contextlib.ExitStack() as stack:
        if folder and request.resumes:
            stack.enter_context(folder.locked(request.lock_wait))
            summary = folder.read_summary()
            if summary and summary["steps"] == settings.steps:
                console.say(
                    f"This run is already finished. To extend it, add steps={2 * settings.steps}."
                )
                return _conclude(folder, summary, console)
            settings = _on_this_machine(request, console)

        stack.enter_context(shared_compilation(console.say))
        env = stack.enter_context(make_env(settings))
        task = Task.of(settings, env.observation_space, env.action_space)
        hardware.check_memory(settings, task.observations, task.actions)
        device = hardware.pick_device(settings, task.observations)
        stack.enter_context(hardware.torch_set_up(settings, task.observations))
        torch.manual_seed(Stream.TORCH.integers(settings, 1)[0])
        replay = build.build_replay(settings, task)
        learner, reason = build.build_learner(settings, task, device)
        source = make_source(settings, task, learner, replay)
        stack.callback(source.close)
        trainer = Trainer(settings, source, replay, learner)
        eval_env = task.episodes(env, Stream.EVALUATION.seed(settings))
        eval_seeds = Stream.EVALUATION.integers(settings, settings.eval.episodes)

        def play(watch: Callable[[int], None]) -> list[float]:
            with learner.without_noise():
                return evaluate(eval_env, learner.act, eval_seeds, settings.eval.max_steps, watch)

        # Every refusal has had its turn, so only now is a folder made.
        if folder is None:
            folder = RunFolder.under(Path("runs"), f"{settings.env}-{settings.agent.name}")
        if not request.resumes:
            stack.enter_context(folder.locked(request.lock_wait))
            folder.check_unused()
        description = {
            "settings": settings.as_dict(),
            "observation_space": describe(env.observation_space),
            "action_space": describe(env.action_space),
        }
        monitor = Monitor(trainer, play, description, folder, console, command)
        console.say(
            f"{settings.env}: {settings.agent.name} with {settings.replay.name} replay, "
            f"{settings.steps:,} steps, seed {settings.seed}, on {device}"
        )
        console.say(f"Backend: {learner.backend} ({reason})")
        if settings.train.learning_starts >= settings.steps:
            console.warn("train.learning_starts is not below steps, so this run learns nothing")
        if request.resumes:
            _restore(monitor, trainer, folder, console)
        for outdated in folder.summary_file, folder.failure_file:
            outdated.unlink(missing_ok=True)
        folder.write_settings(settings)
        monitor.run()
        summary = _summary(trainer, monitor, env.spec and env.spec.reward_threshold)
        folder.write_summary(summary)
    return _conclude(folder, summary, console)


def _on_this_machine(request: Request, console: Console) -> Settings:
    """A stored run goes on without the GPU that it began on."""
    settings = request.settings
    if "device" in request.changed or hardware.device_exists(settings.device):
        return settings
    console.warn(f"this run used device={settings.device}, which is not here; using device=auto")
    return settings.model_copy(update={"device": "auto"})


def _restore(monitor: Monitor, trainer: Trainer, folder: RunFolder, console: Console) -> None:
    settings, before = trainer.settings, folder.read_settings()
    monitor.restore()
    if not trainer.step and folder.policy_file("last").exists():
        raise RunError(
            f"{folder.path} has lost its checkpoints, and starting again would overwrite its "
            "results; start a new run"
        )
    if settings.steps != before.steps and trainer.step >= settings.steps:
        raise SettingsError(f"steps={settings.steps}: this run is at step {trainer.step} already")
    start = f"step {trainer.step:,}" if trainer.step else "the start, as it has no checkpoint yet"
    console.say(f"Resuming {folder.path} from {start}.")
    if settings.horizon != before.horizon:
        console.say(
            f"It now runs to step {settings.steps:,}. The schedules for beta, epsilon and the "
            "learning rate stretch to that length, and go on from where such a run would be now."
        )
    elif settings.steps != before.steps:
        console.say(
            f"It now runs to step {settings.steps:,}. The schedules still end at "
            f"train.horizon={settings.horizon}, and hold their last values after it."
        )


def _summary(trainer: Trainer, monitor: Monitor, threshold: Any) -> dict[str, Any]:
    settings, learner = trainer.settings, trainer.learner
    assert monitor.best is not None
    versions = {name: importlib.metadata.version(name) for name in _PACKAGES}
    return {
        "env": settings.env,
        "agent": settings.agent.name,
        "replay": settings.replay.name,
        "seed": settings.seed,
        "steps": trainer.step,
        "updates": learner.updates,
        "backend": learner.backend,
        "device": str(learner.device),
        "actors": trainer.collector.actors,
        "seconds": monitor.seconds,
        "steps_per_second": trainer.step / monitor.seconds,
        "final_return": monitor.last_return,
        "best_return": monitor.best["return"],
        "best_step": monitor.best["step"],
        "reward_threshold": None if threshold is None else float(threshold),
        "versions": {"per-dqn": __version__, "python": platform.python_version(), **versions},
    }


def _conclude(folder: RunFolder, summary: dict[str, Any], console: Console) -> Result:
    final, best = summary["final_return"], summary["best_return"]
    console.say(
        f"Final return {final:.2f} (best {best:.2f}) after {summary['steps']:,} steps "
        f"in {summary['seconds']:.1f} s, {summary['steps_per_second']:,.0f} steps/s\n"
        f"Run folder: {folder.path}\n"
        f"View it:    tensorboard --logdir {shlex.quote(str(folder.path))}"
    )
    return Result(folder.path, summary, final, best)
