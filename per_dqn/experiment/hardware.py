"""Choices that depend on the machine: device, threads and memory."""

import contextlib
import math
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import psutil
import torch

from per_dqn.config import Settings
from per_dqn.envs.actions import Actions
from per_dqn.envs.observations import ImageObservations, MixedObservations, Observations
from per_dqn.errors import SettingsError

_LARGE_IMAGE = 48 * 48
# Multiply-adds in one forward pass of a batch. Below this a GPU only waits for its launches.
_WORTH_A_GPU = 100_000_000
_SCHEME_BYTES = 80


def device_exists(name: str) -> bool:
    return (
        not name.startswith("cuda") or (torch.device(name).index or 0) < torch.cuda.device_count()
    )


def pick_device(settings: Settings, observations: Observations) -> torch.device:
    if not device_exists(settings.device):
        raise SettingsError(
            f"device={settings.device} is not there: torch sees {torch.cuda.device_count()} "
            "CUDA devices; use device=cpu"
        )
    if settings.device != "auto":
        return torch.device(settings.device)
    wanted = settings.backend != "fused" and _is_heavy(settings, observations)
    return torch.device("cuda" if wanted and torch.cuda.is_available() else "cpu")


@contextlib.contextmanager
def torch_set_up(settings: Settings, observations: Observations) -> Iterator[None]:
    """Set threads and the random stream for one run, and give the caller theirs back after it."""
    threads = torch.get_num_threads()
    # On small products, threads cost more than they bring.
    torch.set_num_threads(settings.threads or (threads if _is_heavy(settings, observations) else 1))
    torch.set_flush_denormal(True)  # Adam's moments decay into denormals behind dead units.
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        torch.set_flush_denormal(False)
        torch.set_num_threads(threads)


def check_memory(settings: Settings, observations: Observations, actions: Actions) -> None:
    obs_bytes = math.prod(observations.shape) * observations.dtype.itemsize
    if observations.binary:
        obs_bytes = 2 * obs_bytes // 8
    elif isinstance(observations, ImageObservations):  # One new frame, and references to the rest.
        obs_bytes = obs_bytes // settings.preprocess.frame_stack + 16 * observations.shape[0]
    elif not isinstance(observations, MixedObservations):
        obs_bytes *= 2
    item_bytes = obs_bytes + actions.blank.nbytes + 8 + _SCHEME_BYTES
    capacity, batch_size, hidden = (
        settings.replay.capacity,
        settings.agent.batch_size,
        settings.network.hidden,
    )
    needs = {
        f"replay.capacity={capacity}": capacity * item_bytes,
        # Weights, target weights, gradients and Adam's two moments, in float32.
        f"network.hidden={hidden}": 20 * _weights(hidden),
        f"agent.batch_size={batch_size}": batch_size * (item_bytes + 8 * sum(hidden)),
    }
    present = _memory_limit()
    for setting, needed in needs.items():
        if needed > present:
            raise SettingsError(
                f"{setting} needs {needed / 1e9:,.1f} GB, but this machine has "
                f"{present / 1e9:,.1f} GB of memory; lower it"
            )


def _memory_limit() -> int:
    limit = psutil.virtual_memory().total
    with contextlib.suppress(OSError, ValueError):  # A container may be allowed less.
        limit = min(limit, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return limit


def _is_heavy(settings: Settings, observations: Observations) -> bool:
    if isinstance(observations, MixedObservations):
        return any(_is_heavy(settings, image) for image in observations.images)
    if isinstance(observations, ImageObservations):
        return math.prod(observations.shape[1:]) >= _LARGE_IMAGE
    weights = _weights([observations.shape[0], *settings.network.hidden])
    return weights * settings.agent.batch_size >= _WORTH_A_GPU


def _weights(widths: list[int]) -> int:
    return sum(inputs * outputs for inputs, outputs in pairwise(widths))
