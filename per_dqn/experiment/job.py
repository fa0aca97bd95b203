"""One run from start to summary: build it, claim its folder, train, and report."""

import contextlib
import importlib.metadata
import platform
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import gymnasium as gym
import torch

from per_dqn import __version__
from per_dqn.agents.learner import Learner
from per_dqn.config import Settings
from per_dqn.config.streams import Stream
from per_dqn.envs import goals, masks
from per_dqn.envs.advisories import advisories
from per_dqn.envs.fleet import Fleet
from per_dqn.envs.make import Recipe
from per_dqn.envs.spaces import describe
from per_dqn.errors import EnvError, RunError, SettingsError
from per_dqn.experiment import build, hardware, imitation, memory, warm_start
from per_dqn.experiment.backend import choose_backend, was_fused_in_format_1
from per_dqn.experiment.request import Request
from per_dqn.fused.step import obstacle
from per_dqn.jit import shared_compilation
from per_dqn.replay import PrioritizedReplayBuffer
from per_dqn.run.archive import DamagedError
from per_dqn.run.folder import RunFolder, shell_word
from per_dqn.training.advice import advice
from per_dqn.training.collector import Source
from per_dqn.training.console import Console
from per_dqn.training.evaluation import Evaluator
from per_dqn.training.keeper import Keeper
from per_dqn.training.loop import Trainer
from per_dqn.training.monitor import Monitor
from per_dqn.training.recorder import Recorder
from per_dqn.training.signals import DeferredSignals

_PACKAGES = "torch", "gymnasium", "numpy", "numba", "hydra-core", "tensorboard"

MakeSource = Callable[[Settings, Learner, PrioritizedReplayBuffer], Source]


@dataclass(frozen=True)
class Result:
    """A finished run. It also stands for its folder: `load_policy(result)` works."""

    run_dir: Path
    summary: dict[str, Any] = field(repr=False)
    final_return: float
    best_return: float

    def __fspath__(self) -> str:
        return str(self.run_dir)


def run(
    request: Request,
    console: Console,
    command: str = "per-dqn",
    make_source: MakeSource | None = None,
) -> Result:
    """`command` is how the user starts a run. `make_source` replaces the local collector."""
    settings, folder = request.settings, request.folder
    with DeferredSignals() as signals, contextlib.ExitStack() as stack:
        if folder and request.resumes:
            stack.enter_context(folder.locked(request.lock_wait))
            summary = folder.read_summary()
            if summary and _is_finished(request, summary):
                console.say(
                    f"This run is already finished. To extend it, add steps={2 * settings.steps}."
                )
                return _conclude(folder, summary, console)
            settings = _on_this_machine(request, console)
        elif settings.init_from:
            settings = warm_start.with_its_scaling(settings, console.say)

        callbacks = build.build_callbacks(settings, request.given)
        recipe = Recipe.of(settings, request.given)
        stack.enter_context(shared_compilation(console.say))
        fleet = stack.enter_context(contextlib.closing(Fleet(recipe)))
        env = fleet.first
        if settings.hindsight:
            goals.check_goal_env(settings, env)
        task = memory.checked_task(settings, env)
        if request.old_auto_backend and not was_fused_in_format_1(settings, task):
            settings = settings.model_copy(update={"backend": "torch"})
        device = hardware.pick_device(settings, task.observations)
        threads = stack.enter_context(hardware.torch_set_up(settings, task.observations))
        torch.manual_seed(Stream.TORCH.integers(settings, 1)[0])
        replay = build.build_replay(settings, task)
        learner = build.build_learner(settings, task, device)
        reason = choose_backend(settings, learner, threads)
        source, evaluator = _open_envs(settings, learner, replay, fleet, console, make_source)
        trainer = Trainer(settings, source, replay, learner)
        begins = not (folder and request.resumes and folder.checkpoints())
        if begins and settings.init_from:
            warm_start.take_over(trainer)
        if begins and settings.demos:
            imitation.learn_from_demonstrations(trainer, recipe, env, console)

        # Every refusal has had its turn, so only now is a folder made.
        if folder is None:
            label = "-".join(filter(None, [settings.env, settings.agent.name, request.label]))
            folder = RunFolder.under(Path("runs"), label)
        if not request.resumes:
            stack.enter_context(folder.locked(request.lock_wait))
            folder.check_unused()
        description = {
            "settings": settings.as_dict(),
            "observation_space": describe(env.observation_space),
            "action_space": describe(env.action_space),
        }
        recorder = Recorder(trainer, console, callbacks)
        keeper = Keeper(trainer, recorder, description, folder, console)
        _introduce(trainer, env, reason, console)
        if request.resumes:
            _restore(keeper, trainer, folder, console)
            if request.goes_past_a_stop:
                recorder.stopped_by = None
        for outdated in folder.summary_file, folder.failure_file:
            outdated.unlink(missing_ok=True)
        folder.write_settings(settings)
        summary = None
        for callback in callbacks:
            callback.on_start(folder.path, settings.by_key())
            stack.callback(lambda callback=callback: callback.on_end(summary))  # type: ignore[misc]
        Monitor(trainer, evaluator, recorder, keeper, signals, console, command).run()
        summary = _summary(trainer, keeper, recorder, env.spec and env.spec.reward_threshold)
        if not summary["stopped_by"]:
            with contextlib.suppress(DamagedError):  # The user has been warned of that.
                curves = folder.read_curves(summary["metrics_crc"])
                summary["advice"] = advice(settings, curves, summary["reward_threshold"])
        folder.write_summary(summary)
        return _conclude(folder, summary, console)


def _is_finished(request: Request, summary: dict[str, Any]) -> bool:
    stopped = summary.get("stopped_by") and not request.goes_past_a_stop
    return bool(stopped) or summary["steps"] == request.settings.steps


def _open_envs(
    settings: Settings,
    learner: Learner,
    replay: PrioritizedReplayBuffer,
    fleet: Fleet,
    console: Console,
    make_source: MakeSource | None,
) -> tuple[Source, Evaluator]:
    evaluator = Evaluator(settings, learner, fleet)
    try:
        if make_source or fleet.evaluates_apart:
            evaluator.open()  # First, so that a fault of the environment is not blamed on sharing.
        if make_source:
            return make_source(settings, learner, replay), evaluator
        collector = build.build_collector(settings, learner, fleet, replay.add, console.warn)
    except EnvError as error:
        raise EnvError(f"stopped at step 0: {error}") from error.__cause__
    if settings.eval.share_env:
        evaluator.lent = collector.envs[0]
    return collector, evaluator


def _introduce(trainer: Trainer, env: gym.Env, reason: str, console: Console) -> None:
    settings, learner = trainer.settings, trainer.learner
    console.say(
        f"{settings.env}: {settings.agent.name} with {settings.replay.name} replay, "
        f"{settings.steps:,} steps, seed {settings.seed}, on {learner.device}"
    )
    if learner.twin and (why := obstacle(trainer)):
        reason += f"; the replay around it runs in Python, as {why}"
    console.say(f"Backend: {learner.backend} ({reason})")
    for advisory in advisories(settings, learner.task, env):
        console.warn(advisory)
    in_info = any(masks.MASK in each.info for each in trainer.collector.envs)
    unused = settings.agent.kind == "dqn" and not settings.action_mask
    if unused and (in_info or masks.offers_mask(env)):
        console.say("Hint: this environment marks its legal actions; add action_mask=true.")
    if not settings.hindsight and goals.has_goals(env.observation_space):
        console.say("Hint: this environment has goals; hindsight=4 learns from the missed ones.")


def _on_this_machine(request: Request, console: Console) -> Settings:
    """A stored run goes on without the GPU that it began on."""
    settings = request.settings
    if "device" in request.changed or hardware.device_exists(settings.device):
        return settings
    console.warn(f"this run used device={settings.device}, which is not here; using device=auto")
    return settings.model_copy(update={"device": "auto"})


def _restore(keeper: Keeper, trainer: Trainer, folder: RunFolder, console: Console) -> None:
    settings, before = trainer.settings, folder.read_settings()
    keeper.restore()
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


def _summary(
    trainer: Trainer, keeper: Keeper, recorder: Recorder, threshold: Any
) -> dict[str, Any]:
    settings, learner = trainer.settings, trainer.learner
    assert keeper.best is not None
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
        "seconds": recorder.seconds,
        "steps_per_second": trainer.step / recorder.seconds,
        "final_return": recorder.last_return,
        "best_return": keeper.best["return"],
        "best_step": keeper.best["step"],
        "success_rate": recorder.success_rate,
        "stopped_by": recorder.stopped_by if trainer.step < settings.steps else None,
        "reward_threshold": None if threshold is None else float(threshold),
        "limit_changed_at": keeper.limit_changed_at,
        "metrics_crc": recorder.metrics.crc,
        "advice": None,
        "versions": {"per-dqn": __version__, "python": platform.python_version(), **versions},
    }


def _conclude(folder: RunFolder, summary: dict[str, Any], console: Console) -> Result:
    final, best = summary["final_return"], summary["best_return"]
    if summary.get("stopped_by"):
        by = summary["stopped_by"].replace("StopAt", "eval.stop_at")
        console.say(f"Ended early by {by}.")
    rate = summary.get("success_rate")
    success = "" if rate is None else f", success rate {rate:.0%},"
    console.say(
        f"Final return {final:.2f} (best {best:.2f}){success} after {summary['steps']:,} steps "
        f"in {summary['seconds']:.1f} s, {summary['steps_per_second']:,.0f} steps/s\n"
        f"Run folder: {folder.path}\n"
        f"View it:    tensorboard --logdir {shell_word(folder.path)}"
    )
    if summary.get("advice"):
        console.say(summary["advice"])
    return Result(folder.path, summary, final, best)
