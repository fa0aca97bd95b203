"""The one-call step against the loop as it is written, and fused runs against their resumes."""

import numpy as np
import pytest
from helpers import final_state, learner_for, plain, random_batch, train

import per_dqn
from per_dqn.fused import step, workspace
from per_dqn.fused.guard import fuse

SCALED = "normalize.observations=true normalize.values=true"
OWN_PARTS = "replay.fields=[toys.Length] replay.stages=[per_dqn.replay.Stage]"


@pytest.fixture
def one_call_steps(monkeypatch):
    steps, run = [], step.FusedStep.run
    monkeypatch.setattr(step.FusedStep, "run", lambda *args: steps.append(1) or run(*args))
    return steps


@pytest.mark.parametrize(
    "job",
    [
        "replay.clip=0.5 agent.target_every=7",
        "env=MinAtar/Freeway-v1 steps=120",
        "env=Taxi action_mask=true agent=rainbow replay=lap train.every=2",
        f"env=Taxi action_mask=true agent.munchausen=true {SCALED} {OWN_PARTS}",
        f"env=Pendulum-v1 agent=td3 replay=uniform {SCALED}",
    ],
)
def test_one_call_does_exactly_what_the_loop_does(job, one_call_steps, monkeypatch):
    fused = train(job, run_dir="one")
    assert len(one_call_steps) == fused.summary["updates"] > 0
    monkeypatch.setattr("per_dqn.training.loop.obstacle", lambda trainer: "a test")
    assert final_state(train(job, run_dir="three")) == final_state(fused)
    assert len(one_call_steps) == fused.summary["updates"]


@pytest.mark.parametrize(
    "job",
    [
        "env=Pendulum-v1 agent=sac network.hidden=[70,250,231] agent.batch_size=70",
        "env=MinAtar/Breakout-v0 network.conv=[[13,3,2],[20,2,1]] network.dueling=true",
    ],
)
def test_threads_change_no_bit(job, monkeypatch):
    monkeypatch.setattr(workspace, "_WORTH_A_THREAD", 1)
    batch, states = random_batch(job, np.random.default_rng(0)), []
    for threads in 1, 3:
        learner = learner_for(f"{job} backend=torch")
        fuse(learner, threads)
        assert (len(learner.twin._programs[0]._stages) > 1) == (threads > 1)
        states.append(plain([learner.update(batch, 0.01), learner.state_dict()]))
    assert states[0] == states[1]


@pytest.mark.parametrize(
    "job",
    [
        "agent=rainbow",
        "env=Pendulum-v1 agent=sac",
        "env=Pendulum-v1 agent=td3",
        "env=MinAtar/Breakout-v0 num_envs=1",
    ],
)
def test_a_fused_run_resumes_bit_for_bit(job):
    whole = train(f"{job} backend=fused", run_dir="whole")
    train(f"{job} backend=fused steps=177 train.horizon=300", run_dir="parts")
    assert final_state(per_dqn.train(resume="parts", steps=300, quiet=True)) == final_state(whole)
