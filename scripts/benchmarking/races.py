"""Who races whom, and on what."""

import dataclasses
import os
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarking import floors, workloads
from benchmarking.floors import Work, convolution, dense
from benchmarking.turns import Contestant
from benchmarking.workloads import ATARI, CARTPOLE, MINATAR, PENDULUM, TAXI, per_dqn

OURS = "per-dqn"


class Race(NamedTuple):
    """`OURS` is compared with each of the other contestants."""

    title: str
    contestants: dict[str, Contestant]
    work: Work | None = None


def _cartpole(changes: str, turn: int, warm_up: int = 1200) -> Contestant:
    return Contestant(partial(per_dqn, workloads.REFERENCE, changes), CARTPOLE, warm_up, turn)


def _pong(changes: str, pinned: bool = True, turn: int = 24) -> Contestant:
    return Contestant(partial(per_dqn, workloads.ATARI_DQN, changes), ATARI, 140, turn, 4, pinned)


def _sb3_pong(device: str, turn: int) -> Contestant:
    return Contestant(partial(workloads.sb3_atari, device), ATARI, 140, turn, 4)


def _dqn(width: int, turn: int, others: dict[str, Contestant]) -> Race:
    hidden = f"network.hidden=[{width},{width}]"
    contestants = {
        OURS: _cartpole(hidden, turn),
        "SB3": Contestant(partial(workloads.sb3_dqn, width), CARTPOLE, 1100, 100),
        "backend=torch": _cartpole(f"{hidden} backend=torch", 150),
    }
    work = Work(floors.dqn(dense(4, width, width, 2), 64), "CartPole-v1")
    return Race(f"DQN, CartPole, {width}-{width}, batch 64", contestants | others, work)


def _actor_critic(agent: str, width: int, batch: int, turn: int) -> Race:
    changes = f"agent={agent} network.hidden=[{width},{width}] agent.batch_size={batch}"
    ours = partial(per_dqn, workloads.ACTOR_CRITIC, changes)
    contestants = {OURS: Contestant(ours, PENDULUM, 120, 10 * turn)}
    for name, library, share in ("SBX", "sbx", 4), ("SB3", "stable_baselines3", 1):
        peer = partial(workloads.actor_critic, library, agent, width, batch)
        contestants[name] = Contestant(peer, PENDULUM, 120, share * turn)
    outputs, judges, delay = (2, 2, 1) if agent == "sac" else (1, 1, 2)
    actor, critic = dense(3, width, width, outputs), dense(4, width, width, 1)
    work = Work(floors.actor_critic(actor, critic, batch, judges, delay), "Pendulum-v1")
    return Race(f"{agent.upper()}, Pendulum, {width}-{width}, batch {batch}", contestants, work)


def _rainbow() -> Race:
    rainbow = partial(per_dqn, workloads.RAINBOW)
    contestants = {
        OURS: Contestant(rainbow, CARTPOLE, 200, 600),
        "backend=torch": Contestant(partial(rainbow, "backend=torch"), CARTPOLE, 200, 50),
    }
    work = Work(floors.dqn(dense(4, 64, 64, 3 * 51), 64, double=True), "CartPole-v1")
    return Race("Rainbow, CartPole, 64-64, batch 64", contestants, work)


def _own_code() -> Race:
    module = "benchmarking.own_code"
    own = f"network._target_={module}.Residual agent._target_={module}.Conservative"
    contestants = {
        OURS: _cartpole(f"{own} backend=fused", 2000),
        "backend=torch": _cartpole(f"{own} backend=torch", 150),
    }
    return Race("A user's residual network and loss term", contestants)


def against(race: Race, checkout: Path) -> Race:
    """Our side of the race, and the same from another version of the project."""
    ours = race.contestants[OURS]
    other = dataclasses.replace(ours, train=partial(ours.train, checkout=checkout))
    return Race(race.title, {OURS: ours, checkout.name: other})


def _minatar() -> Race:
    contestants = {
        OURS: Contestant(partial(per_dqn, workloads.MINATAR_DQN), MINATAR, 200, 300),
        "SB3": Contestant(workloads.sb3_minatar, MINATAR, 200, 50),
    }
    layers = [convolution(4, 16, 3, 8), *dense(1024, 128, 6)]
    work = Work(floors.dqn(layers, 32), "MinAtar/Breakout-v0")
    return Race("DQN, MinAtar Breakout, batch 32", contestants, work)


def _atari() -> Race:
    contestants = {
        OURS: _pong(""),
        "SB3": _sb3_pong("cpu", 24),
        "backend=torch": _pong("backend=torch"),
    }
    torso = [convolution(4, 32, 8, 20), convolution(32, 64, 4, 9), convolution(64, 64, 3, 7)]
    work = Work(floors.dqn([*torso, *dense(3136, 512, 6)], 32, every=4), "ALE/Pong-v5")
    return Race("DQN, Atari Pong, batch 32", contestants, work)


def _full(size: int) -> Contestant:
    """Every item has had time to be drawn."""
    changes = f"replay.capacity={size} train.learning_starts={size}"
    return _cartpole(changes, 3000, size + size // 20)


def _wide_sac(changes: str) -> Contestant:
    sizes = "agent=sac network.hidden=[256,256] agent.batch_size=256"
    train = partial(per_dqn, workloads.ACTOR_CRITIC, sizes, changes)
    return Contestant(train, PENDULUM, 120, 25, pinned=False)


def _default(changes: str, turn: int) -> Contestant:
    train = partial(per_dqn, f"env=CartPole-v1 steps={workloads.ENDLESS} eval.every=0", changes)
    return Contestant(train, CARTPOLE, 1500, turn)


def _taxi(masked: str) -> Contestant:
    return Contestant(partial(per_dqn, workloads.MASKED, f"action_mask={masked}"), TAXI, 200, 600)


_OWN_PARTS = "replay.fields=[benchmarking.own_code.Clock] replay.stages=[per_dqn.replay.Stage]"
_OPTIONS = {
    "replay=uniform": _cartpole("replay=uniform", 3000),
    "no scaling": _cartpole("normalize.observations=false normalize.values=false", 3000),
    "Tianshou": Contestant(workloads.tianshou_per, CARTPOLE, 1050, 50),
}
DEFAULT = {
    "reference": _dqn(64, 3000, _OPTIONS),
    "wide": _dqn(256, 500, {}),
    "own-code": _own_code(),
    "rainbow": _rainbow(),
    "sac": _actor_critic("sac", 64, 128, 30),
    "td3": _actor_critic("td3", 64, 128, 40),
    "wide-sac": _actor_critic("sac", 256, 256, 8),
    "minatar": _minatar(),
    "atari": _atari(),
}
ON_REQUEST = {
    "threads": Race(
        "Atari, all cores",
        {
            OURS: _pong("", pinned=False),
            "threads=1": _pong("threads=1", pinned=False),
            "backend=torch": _pong("backend=torch", pinned=False),
        },
    ),
    "sac-threads": Race(
        "SAC, 256-256, all cores",
        {
            OURS: _wide_sac(""),
            "threads=1": _wide_sac("threads=1"),
            "backend=torch": _wide_sac(f"backend=torch threads={os.cpu_count()}"),
        },
    ),
    "memory": Race("memory=true, CartPole", {OURS: _default("memory=true", 400)}),
    "deep": Race("explore=deep, CartPole", {OURS: _default("explore=deep", 800)}),
    "plain": Race(
        "The reference workload, with a user's field and stage",
        {OURS: _cartpole(_OWN_PARTS, 2000), "built-in parts": _cartpole("", 3000)},
    ),
    "masks": Race("DQN, Taxi, with masks", {OURS: _taxi("true"), "without": _taxi("false")}),
    "compiled": Race(
        "Atari, backend=torch",
        {
            OURS: _pong("backend=torch"),
            "train.compile=true": _pong("train.compile=true"),
            "train.precision=bfloat16": _pong("train.precision=bfloat16"),
        },
    ),
    "scale": Race("A full buffer of 1M", {OURS: _full(1_000_000), "100,000": _full(100_000)}),
    "cuda": Race(
        "Atari, CUDA", {OURS: _pong("device=cuda", turn=400), "SB3": _sb3_pong("cuda", 400)}
    ),
}
