"""An actor: it collects, works out first priorities, and sends them to the learner."""

import contextlib
import itertools
from typing import Any

import numpy as np
import torch
from torch import distributed as dist

from per_dqn import build, hardware
from per_dqn.agents.dqn import DQN
from per_dqn.build import Stream, Task
from per_dqn.config import Settings, validate
from per_dqn.distributed import wire
from per_dqn.envs.make import make_env
from per_dqn.errors import PeerLostError
from per_dqn.replay import Batch
from per_dqn.replay.storage import FIELDS
from per_dqn.training.collector import Collector


def epsilon_of(index: int, actors: int) -> float:
    """From 0.4 for the first actor down to 0.4^8 for the last (Horgan et al., 2018)."""
    return 0.4 ** (1 + 7 * index / max(actors - 1, 1))


def act() -> None:
    orders = wire.share_orders()
    if orders is None:
        return
    on_cpu = {"device": "cpu", "threads": 1}
    settings = validate(orders["settings"] | on_cpu)
    with make_env(settings) as env:
        task = Task.of(settings, env.observation_space, env.action_space)
    key = dist.get_rank(), orders["step"]  # A restarted job must not replay its old episodes.
    epsilon = epsilon_of(dist.get_rank() - 1, dist.get_world_size() - 1)
    with hardware.torch_set_up(settings, task.observations):
        torch.manual_seed(Stream.TORCH.integers(settings, 1, *key)[0])
        learner, _ = build.build_learner(settings, task, torch.device("cpu"))
        assert isinstance(learner, DQN)
        outbox: list[tuple[Any, ...]] = []
        collector = build.build_collector(
            settings, task, learner, lambda *row: outbox.append(row), lambda _: epsilon, key
        )
        with contextlib.closing(collector):
            _serve(settings, task, learner, collector, outbox)


def _serve(
    settings: Settings,
    task: Task,
    learner: DQN,
    collector: Collector,
    outbox: list[tuple[Any, ...]],
) -> None:
    count, refresh_every = settings.apex.send_every, settings.apex.refresh_every
    message = np.zeros((), wire.message_dtype(task, count))
    weights_from, next_refresh = _exchange(None, learner), refresh_every
    for step in itertools.count(1):
        collector.step(step)
        while len(outbox) >= count:
            _fill(message, outbox, collector, learner)
            refresh = step >= next_refresh
            message["weights_from"], message["wants_weights"] = weights_from, refresh
            updates = _exchange(message, learner if refresh else None)
            if updates == wire.STOP:
                return
            if refresh:
                weights_from, next_refresh = updates, step - step % refresh_every + refresh_every


def _fill(
    message: np.ndarray, outbox: list[tuple[Any, ...]], collector: Collector, learner: DQN
) -> None:
    count = len(message["reward"])
    for name, column in zip(FIELDS, zip(*outbox[:count], strict=True), strict=True):
        message[name] = column
    columns = {name: message[name].copy() for name in FIELDS}
    batch = Batch(**columns, weights=np.ones(count, np.float32), ids=np.arange(count))
    message["error"] = learner.errors(batch)
    message["episode_length"] = 0
    for i, (_, score, length) in enumerate(collector.finished[:count]):
        message["episode_return"][i], message["episode_length"][i] = score, length
    del outbox[:count], collector.finished[:count]


def _exchange(message: np.ndarray | None, learner: DQN | None) -> int:
    """Send a message and await its reply, which holds new weights if `learner` is given.

    An actor has at most one message under way, which is what bounds the learner's queue.
    """
    policy = learner.policy if learner else None
    reply = torch.empty(wire.reply_size(policy), dtype=torch.uint8)
    try:
        if message is not None:
            dist.send(wire.as_tensor(message), wire.LEARNER)
        dist.recv(reply, wire.LEARNER)
    except RuntimeError as error:
        raise PeerLostError(f"actor {dist.get_rank() - 1} lost the learner") from error
    updates = wire.unpack_reply(reply, policy)
    if learner:
        learner.target.load_state_dict(learner.online.state_dict())
    return updates
