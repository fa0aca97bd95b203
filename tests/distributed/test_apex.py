"""Real torchrun jobs, on loopback."""

import contextlib
import socket
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from helpers import ROOT, TINY, events, finish, learner_for, plain, start, wait_until

import per_dqn
from per_dqn.distributed import wire
from per_dqn.distributed.actor import epsilon_of
from per_dqn.run.folder import RunFolder


def torchrun(job, processes=3, restarts=0):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    options = f"--master-addr=127.0.0.1 --master-port={port} --max-restarts={restarts}"
    launcher = f"-m torch.distributed.run {options} --nproc-per-node={processes}"
    return start(
        *launcher.split(),
        ROOT / "scripts/apex.py",
        *job.split(),
        GLOO_SOCKET_IFNAME=socket.if_indextoname(1),
    )


def worker(launcher, rank):
    children = psutil.Process(launcher.pid).children()
    return next(child for child in children if child.environ().get("RANK") == str(rank))


def logged_step():
    with contextlib.suppress(StopIteration, ValueError, IndexError):
        return int(
            next(Path("runs").glob("*/metrics.csv")).read_text().splitlines()[-2].split(",")[0]
        )
    return 0


def test_a_job_outlives_a_stalled_actor_a_dead_actor_and_a_dead_learner():
    job = "steps=24000 checkpoint.every=2000 eval.every=0 eval.episodes=1 train.every=2"
    launcher = torchrun(job, restarts=2)
    wait_until(lambda: logged_step() >= 2000, launcher)
    worker(launcher, 1).suspend()
    stalled_at = logged_step()
    wait_until(lambda: logged_step() >= stalled_at + 3000, launcher)
    worker(launcher, 1).kill()
    wait_until(lambda: logged_step() >= stalled_at + 8000, launcher)
    worker(launcher, 0).kill()
    reached = logged_step()
    code, output = finish(launcher)
    assert code == 0, output

    [folder] = Path("runs").iterdir()
    resumed_from = int(output.split(" from step ")[-1].split(".")[0].replace(",", ""))
    assert output.count("Resuming") == 2
    assert reached - resumed_from <= 2000
    summary, curves = RunFolder(folder).read_summary(), events(folder)
    assert (summary["steps"], summary["updates"]) == (24_000, 11_500)
    assert [step for step, _ in curves["replay/beta"]] == list(range(1000, 24_001, 1000))
    for actor in 0, 1:
        assert max(rate for _, rate in curves[f"actors/{actor}/steps_per_second"]) > 0
        assert np.median([age for _, age in curves[f"actors/{actor}/weight_age"]]) < 1500
    assert per_dqn.load_policy(folder).act(np.zeros(4)) in (0, 1)
    assert per_dqn.train(resume=folder, steps=24_100).summary["steps"] == 24_100


def test_rainbow_on_atari():
    small = "network.conv=[[4,8,8]] apex.send_every=20 apex.refresh_every=40 train.every=10"
    code, output = finish(torchrun(f"{TINY} env=ALE/Pong-v5 agent=rainbow {small} run_dir=run", 2))
    assert code == 0, output
    assert RunFolder("run").read_summary()["updates"] == 25


def test_without_torchrun_it_says_how_to_start(cli):
    code, _, err = cli("env=CartPole-v1", command="apex")
    assert code == 2
    assert "torchrun --nproc-per-node 3" in err


def test_the_actors_epsilons():
    assert [epsilon_of(i, 8) for i in range(8)] == pytest.approx([0.4**k for k in range(1, 9)])
    assert epsilon_of(0, 1) == 0.4


@pytest.mark.parametrize(
    "job", ["seed=0", "env=MinAtar/Breakout-v0", "network._target_=toys.Normalised"]
)
def test_weights_cross_the_wire_unchanged(job):
    sender, receiver = learner_for(job).policy, learner_for(job).policy
    for tensor in sender.state_dict().values():
        tensor.copy_(torch.rand(tensor.shape) * 9)
    reply = wire.pack_reply(12, sender)
    assert len(reply) == wire.reply_size(receiver)
    assert wire.unpack_reply(reply, receiver) == 12
    assert plain(receiver.state_dict()) == plain(sender.state_dict())


@pytest.mark.learning
@pytest.mark.parametrize("seed", [200, 201, 202])
def test_two_actors_solve_cartpole(seed):
    code, output = finish(torchrun(f"env=CartPole-v1 seed={seed} run_dir=run"))
    assert code == 0, output
    assert RunFolder("run").read_summary()["final_return"] >= 475
