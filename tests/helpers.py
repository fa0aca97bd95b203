"""What several test files share."""

import contextlib
import functools
from pathlib import Path

import numpy as np
import torch
import yaml
from processes import ROOT, finish, fork, posix_only, start, start_warm, wait_until  # noqa: F401
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

import per_dqn
from per_dqn.adapt import noise, rules
from per_dqn.config.application import Location
from per_dqn.envs.make import make_env
from per_dqn.envs.task import Task
from per_dqn.job import parts
from per_dqn.job.backend import choose_backend
from per_dqn.job.build import build
from per_dqn.job.survey import survey
from per_dqn.process_state.restoring import restored
from per_dqn.replay import Batch
from per_dqn.run.archive import read_archive
from per_dqn.run.folder import RunFolder
from per_dqn.study.launch import Job
from per_dqn.training.console import Console

TINY = (
    "steps=300 train.learning_starts=50 train.every=5 eval.every=0 eval.episodes=1 "
    "eval.max_steps=30 log.every=100 agent.batch_size=8 network.hidden=[16] replay.capacity=200 "
    "backend=torch"  # So few updates would not repay compiling. A test that is about it asks.
)
UNSCALED = "normalize.observations=false normalize.values=false"


def train(overrides="", **settings):
    return per_dqn.train(f"{TINY} {overrides}".split(), quiet=True, **settings)


@functools.cache
def settings_for(overrides, config_name="train"):
    return Job.compose(overrides.split(), {}, Location(config_name)).settings


@contextlib.contextmanager
def built(settings):
    console = Console(quiet=True)
    with restored(), survey(settings, console) as envs, build(envs, console) as run:
        yield run


def shorten_the_trial(set_attribute):
    """So that a tiny run on a noisy task turns the control variate on."""
    set_attribute(noise, "_ENOUGH_ROWS", 200)
    set_attribute(rules, "SHORTEST_TRIAL", 5)
    set_attribute(rules, "_WORTHWHILE", 0)


def task_for(settings):
    with make_env(settings) as env:
        return Task.of(settings, env.observation_space, env.action_space)


def learner_for(overrides, device="cpu", config_name="train"):
    """The same overrides give the same weights. Nothing is scaled unless they ask for it."""
    settings = settings_for(f"{UNSCALED} {overrides}", config_name)
    torch.manual_seed(0)
    learner = parts.build_learner(settings, task_for(settings), torch.device(device))
    choose_backend(settings, learner)
    return learner


def random_batch(overrides, rng):
    settings = settings_for(overrides)
    task, size = task_for(settings), settings.agent.batch_size
    shape, dtype = (2, size, *task.observations.shape), task.observations.dtype
    obs, next_obs = (
        rng.integers(2, size=shape) if dtype == np.uint8 else rng.normal(size=shape)
    ).astype(dtype)
    if task.actions.form == "branched":
        action = np.array([task.actions.random(rng, None) for _ in range(size)])
    elif task.actions.kind == "discrete":
        action = rng.integers(task.actions.size, size=size)
    else:
        action = rng.uniform(-1, 1, (size, task.actions.size)).astype(np.float32)
    reward = rng.normal(0, 2, size).astype(np.float32)
    discount = rng.choice(np.float32([0, 0.9, 0.99]), size)
    weights = rng.uniform(0.1, 1, size).astype(np.float32)
    extras = {"span": rng.uniform(1, 3, size).astype(np.float32)}
    extras["demo"] = np.arange(size) % 3 > 0
    if task.masked:  # Some rows have no legal action, as terminal ones do.
        extras["mask"], extras["next_mask"] = rng.random((2, size, task.actions.size)) < 0.5
    batch = Batch(obs, action, reward, next_obs, discount, weights, np.arange(size))
    return batch.with_extras(extras)


def plain(value):
    """Nested state as built-in values, which compare bit for bit."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu().numpy()
    if isinstance(value, np.ndarray):
        return value.dtype.str, value.shape, value.tobytes()
    if isinstance(value, str | bytes) or not hasattr(value, "__iter__"):
        return value
    return [plain(item) for item in value]


def final_state(run_dir):
    """Weights, optimisers, buffer, priorities, episodes and random streams."""
    with read_archive(RunFolder(run_dir).checkpoints()[-1]) as stored:
        state = stored["trainer"]
        storage = state["replay"]["storage"]
        if "frames" in storage:  # How frames are numbered is arbitrary.
            frames = storage.pop("frames")
            storage["frame_numbers"] = [frames[n] for n in storage["frame_numbers"].ravel()]
        return plain(state)


def stored_column(run, name):
    """One field of the buffer, slot by slot, from the last checkpoint."""
    with read_archive(RunFolder(run.run_dir).checkpoints()[-1]) as stored:
        return np.concatenate(list(stored["trainer"]["replay"]["storage"]["blocks"][name]))


def events(run_dir):
    """Each tag's (step, value) pairs, from every event file, with nothing purged."""
    found = {}
    for path in sorted(Path(run_dir).glob("events.*")):
        for event in LegacyEventFileLoader(str(path)).Load():
            for value in event.summary.value:
                found.setdefault(value.tag, []).append((event.step, value.simple_value))
    return found


def curves_of(run_dir):
    """Those that do not depend on the clock."""
    found = events(run_dir).items()
    return {tag: points for tag, points in found if not tag.endswith("steps_per_second")}


def edit_config(run_dir, **changes):
    path = Path(run_dir, "config.yaml")
    path.write_text(yaml.safe_dump(yaml.safe_load(path.read_text()) | changes))


def flip_a_byte(path, position=None):
    position = path.stat().st_size // 2 if position is None else position
    with path.open("r+b") as file:
        file.seek(position)
        flipped = file.read(1)[0] ^ 0x10
        file.seek(position)
        file.write(bytes([flipped]))
