"""Choices that depend on the machine: the device and the threads."""

import contextlib
import math
from collections.abc import Iterator

import torch

from per_dqn.config import Settings
from per_dqn.envs.observations import ImageObservations, MixedObservations, Observations
from per_dqn.errors import SettingsError
from per_dqn.experiment.memory import weight_count

_LARGE_IMAGE = 48 * 48
# Multiply-adds in one forward pass of a batch. Below this a GPU only waits for its launches.
_WORTH_A_GPU = 100_000_000


def device_exists(name: str) -> bool:
    if name == "mps":
        return torch.backends.mps.is_available()
    return (
        not name.startswith("cuda") or (torch.device(name).index or 0) < torch.cuda.device_count()
    )


def pick_device(settings: Settings, observations: Observations) -> torch.device:
    if not device_exists(settings.device):
        seen = "none" if settings.device == "mps" else f"{torch.cuda.device_count()} CUDA devices"
        raise SettingsError(
            f"device={settings.device} is not there: torch sees {seen}; use device=cpu"
        )
    if settings.device != "auto":
        return torch.device(settings.device)
    wanted = settings.backend != "fused" and _is_heavy(settings, observations)
    return torch.device("cuda" if wanted and torch.cuda.is_available() else "cpu")


@contextlib.contextmanager
def torch_set_up(settings: Settings, observations: Observations) -> Iterator[int]:
    """Set threads and the random stream for one run, and give the caller theirs back after it.

    Gives the number of threads that the run may use.
    """
    threads = torch.get_num_threads()
    # On small products, threads cost more than they bring.
    torch.set_num_threads(settings.threads or (threads if _is_heavy(settings, observations) else 1))
    torch.set_flush_denormal(True)  # Adam's moments decay into denormals behind dead units.
    try:
        with torch.random.fork_rng(devices=[]):
            yield settings.threads or threads
    finally:
        torch.set_flush_denormal(False)
        torch.set_num_threads(threads)


def _is_heavy(settings: Settings, observations: Observations) -> bool:
    if isinstance(observations, MixedObservations):
        return any(_is_heavy(settings, image) for image in observations.images)
    if isinstance(observations, ImageObservations):
        return math.prod(observations.shape[1:]) >= _LARGE_IMAGE
    weights = weight_count([observations.shape[0], *settings.network.hidden])
    return weights * settings.agent.batch_size >= _WORTH_A_GPU
