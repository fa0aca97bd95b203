import numpy as np
import pytest
import torch
from helpers import (
    ROOT,
    TINY,
    built,
    events,
    final_state,
    finish,
    fork,
    learner_for,
    random_batch,
    settings_for,
    shorten_the_trial,
    task_for,
    train,
)
from processes import as_python
from torch.profiler import profile

import per_dqn
from per_dqn import load_policy
from per_dqn.agents import adam
from per_dqn.agents.control_variate import Phase
from per_dqn.agents.transfer import in_one_transfer, upload
from per_dqn.inference.export import export
from per_dqn.job import hardware
from per_dqn.networks.scan import scan

IMAGES = "env=toys:Spaces-v0 +env_kwargs.obs=channels_last"
JOBS = [
    "agent=dqn network.dueling=true agent.target_every=1 replay=lap",
    "agent=rainbow agent.atoms=5 replay=relo agent.target_every=1",
    "env=Taxi action_mask=true normalize.values=true",
    "env=toys:Spaces-v0 +env_kwargs.obs=mixed normalize.observations=true",
    "env=Pendulum-v1 agent=sac",
    "env=Pendulum-v1 agent=td3 agent.policy_delay=1 agent.max_grad_norm=1",
    f"{IMAGES} +env_kwargs.action=box agent=ddpg",
    "env=tasks:Dials-v0 +env_kwargs.masked=true action_mask=true agent.branches=true",
]
KEYS = "memory=true explore=deep recurrent.length=8 env=FrozenLake-v1"
slow = pytest.mark.learning
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def on_a_pretend_device(jobs):
    import pretend_device

    def on(device, call, *arguments, **settings):
        hardware.pick_device = lambda *_: torch.device(device)
        return call(*arguments, **settings)

    device, adam._ONE_CALL_ON = pretend_device.DEVICE, ()
    for job in jobs:
        job += " backend=torch train.horizon=80 train.every=5 eval.max_steps=3"
        expected = final_state(on("cpu", train, f"{job} steps=80").run_dir)["learner"]
        begun = on(device, train, f"{job} steps=60")
        for place, steps in ("cpu", 70), (device, 80):
            on(place, per_dqn.train, resume=begun.run_dir, steps=steps, quiet=True)
        assert final_state(begun.run_dir)["learner"] == expected, job
        policy = load_policy(begun, "last")
        assert {weights.device.type for weights in policy.parameters()} == {"cpu"}

        if job.startswith(KEYS):  # Counts and states cross too.
            continue
        learner, batch = learner_for(job, device), random_batch(job, np.random.default_rng(0))
        pretend_device.crossings.clear()
        learner.update(batch, 1e-3)
        assert pretend_device.crossings == {"up": 1, "down": 1}, job
    as_python(ROOT / "scripts/export.py", begun.run_dir, "--output", "policy.onnx")


@pytest.mark.processes
@pytest.mark.parametrize(
    "jobs",
    [JOBS[::4], pytest.param(JOBS, marks=slow), pytest.param([KEYS], marks=slow)],
    ids=["dqn and sac", "all", "both keys"],
)
def test_an_agent_trains_on_a_device_to_the_cpus_weights_and_resumes_both_ways(jobs, tmp_path):
    code, output = finish(fork(on_a_pretend_device, jobs))
    assert code == 0, output
    assert (tmp_path / "policy.onnx").stat().st_size > 1000


def waits_and_operations():
    import pretend_device

    hardware.pick_device, adam._ONE_CALL_ON = lambda *_: pretend_device.DEVICE, ()
    for job in "", "explore=deep", "memory=true agent.batch_size=64":
        settings = settings_for(f"{TINY} steps=70 train.learning_starts=65 {job}")
        with built(settings) as run:
            run.trainer.run()
            pretend_device.crossings.clear()
            for step in range(71, 91):
                run.trainer.collector.step(step)
            assert 0 < pretend_device.crossings["down"] <= 20, job
    with profile() as operations:
        scan(*torch.ones(2, 64, 2, 3))
    assert sum(each.name == "aten::add_" for each in operations.events()) == 6


def with_the_control_variate():
    import pretend_device

    adam._ONE_CALL_ON, weights = (), []
    shorten_the_trial(setattr)
    job = "env=tasks:Market-v0 steps=900 train.learning_starts=600 replay.capacity=1000"
    for device in torch.device("cpu"), pretend_device.DEVICE:
        hardware.pick_device = lambda *_, device=device: device
        run = train(f"{job} train.every=25 agent.epsilon_end=1", env_kwargs={"noise": 1})
        networks = final_state(run.run_dir)["learner"]["networks"].items()
        weights.append({name: np.frombuffer(x[2], x[0]).copy() for name, x in networks})
    torch.testing.assert_close(*weights)
    assert weights[1]["control_variate._extra_state"] == Phase.ON


@pytest.mark.processes
@pytest.mark.parametrize("check", [waits_and_operations, with_the_control_variate])
def test_on_a_pretend_device(check):
    code, output = finish(fork(check))
    assert code == 0, output


@pytest.mark.extras
def test_a_policy_exports_in_a_process_that_has_used_cuda(monkeypatch):
    run = train("steps=1")
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    assert export(run, "policy.onnx") == ["obs"]


@pytest.mark.parametrize("max_norm", [0.01, None])
def test_adam_clips_on_devices_whose_fused_call_would_not(max_norm, monkeypatch):
    monkeypatch.setattr(adam, "_ONE_CALL_ON", ())
    monkeypatch.setattr(adam, "_fused_adam", None)
    ours, theirs = (torch.linspace(-1, 2, 5).requires_grad_() for _ in range(2))
    own, reference = adam.Adam([ours], 0.01, max_norm), torch.optim.Adam([theirs], 0.1, eps=0.01)
    for _ in range(5):
        own.minimize(ours.pow(4).sum(), 0.1)
        reference.zero_grad()
        theirs.pow(4).sum().backward()
        torch.nn.utils.clip_grad_norm_([theirs], max_norm or np.inf)
        reference.step()
    torch.testing.assert_close(ours, theirs)


def test_packing_keeps_values_and_types():
    tensors = [torch.arange(15, dtype=torch.uint8).view(3, 5), torch.arange(3), torch.rand(3, 2).T]
    torch.testing.assert_close(in_one_transfer(tensors, torch.device("cpu")), tensors)


@pytest.mark.parametrize(
    ("job", "device"),
    [
        ("env=CartPole-v1", "cpu"),
        ("env=ALE/Pong-v5", "cuda"),
        ("network.hidden=[2048,2048]", "cuda"),
    ],
)
def test_auto_leaves_small_networks_on_the_cpu(job, device, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(hardware, "device_exists", lambda name: True)
    settings = settings_for(job)
    assert hardware.pick_device(settings, task_for(settings).observations).type == device


@pytest.mark.cuda
@needs_cuda
@pytest.mark.parametrize("job", ["backend=torch", "agent.categorical=true", IMAGES])
def test_cuda_agrees_with_the_cpu(job):
    learners, rng = (
        [learner_for(job, device) for device in ("cpu", "cuda")],
        np.random.default_rng(0),
    )
    for _ in range(5):
        batch = random_batch(job, rng)
        np.testing.assert_allclose(*(each.update(batch, 1e-4) for each in learners), atol=1e-2)


@pytest.mark.cuda
@needs_cuda
@pytest.mark.parametrize("job", JOBS)
def test_a_cuda_step_never_synchronises(job):
    learner, batch = learner_for(job, "cuda"), random_batch(job, np.random.default_rng(0))
    learner.update(batch, 1e-3)
    torch.cuda.set_sync_debug_mode("error")
    try:
        errors, _, _ = learner.step(learner.prepare(upload(batch, learner.device)), 1e-3)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert errors.isfinite().all()


@pytest.mark.cuda
@needs_cuda
@pytest.mark.parametrize("job", JOBS)
def test_a_cuda_run_loads_and_goes_on_on_the_cpu(job):
    run = train(job, device="cuda")
    assert run.summary["device"] == "cuda"
    policy = load_policy(run)
    assert policy.action_space.contains(policy.act(policy.observation_space.sample()))
    per_dqn.train(resume=run.run_dir, steps=400, device="cpu")
    assert events(run.run_dir)["train/loss"][-1][0] == 400
