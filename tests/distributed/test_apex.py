"""Real jobs of several processes, on loopback."""

import contextlib
import socket
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
from gymnasium.envs.toy_text import TaxiEnv
from helpers import ROOT, TINY, UNSCALED, events, learner_for, plain, settings_for, task_for, train
from hypothesis import given
from hypothesis import strategies as st
from processes import as_python, finish, fork, posix_only, start_warm, wait_until

import per_dqn
from per_dqn.adapt.adapter import Adapter
from per_dqn.agents import DQN
from per_dqn.agents.exploration import EpsilonGreedy
from per_dqn.distributed import wire
from per_dqn.distributed.actor import Outbox, actors_settings, epsilon_of
from per_dqn.distributed.apex import learner_threads, run_learner
from per_dqn.distributed.frames import FrameReceiver, FrameSender
from per_dqn.errors import SettingsError
from per_dqn.replay.building import build_replay
from per_dqn.run.archive import read_archive
from per_dqn.run.folder import RunFolder

pytestmark = posix_only
APEX = ROOT / "scripts/apex.py"


def loopback():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    interface = socket.if_indextoname(1)
    return {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": interface}


def torchrun(job, processes=3, restarts=0):
    """The real launcher. On Linux it forks its workers, which spares each the imports."""
    place = loopback()
    options = f"--master-addr=127.0.0.1 --master-port={place['MASTER_PORT']} --run-path"
    options += " --start-method=fork" * (sys.platform == "linux")
    options += f" --max-restarts={restarts} --nproc-per-node={processes}"
    return start_warm("-m", "torch.distributed.run", *options.split(), APEX, *job.split(), **place)


def one_actor(job, prepare=lambda: None, options=f"{TINY} apex.send_every=20"):
    """A learner and an actor, as torchrun would start them. Each calls `prepare` first."""

    def run():
        prepare()
        as_python(APEX, *f"{options} {job} run_dir=run".split())

    place = loopback()
    outcomes = list(map(finish, [fork(run, RANK=rank, WORLD_SIZE=2, **place) for rank in (0, 1)]))
    assert [code for code, _ in outcomes] == [0, 0], outcomes


def worker(launcher, rank):
    children = psutil.Process(launcher.pid).children()
    workers = [child for child in children if "resource_tracker" not in str(child.cmdline())]
    return sorted(workers, key=lambda child: (child.create_time(), child.pid))[rank]


def stored_buffer():
    settings = RunFolder("run").read_settings()
    replay = build_replay(settings, task_for(settings))
    with read_archive(RunFolder("run").checkpoints()[-1]) as state:
        replay.load_state_dict(state["trainer"]["replay"])
    return replay


def logged_step():
    with contextlib.suppress(StopIteration, ValueError, IndexError):
        return int(
            next(Path("runs").glob("*/metrics.csv")).read_text().splitlines()[-2].split(",")[0]
        )
    return 0


@pytest.mark.processes
def test_a_job_outlives_a_stalled_actor_a_dead_actor_and_a_dead_learner():
    job = f"{TINY} steps=8000 checkpoint.every=1000 log.every=200 train.every=10 apex.send_every=50"
    launcher = torchrun(f"{job} env=faulty:Slow-v0", restarts=2)
    wait_until(lambda: logged_step() >= 1000, launcher)
    worker(launcher, 1).suspend()
    stalled_at = logged_step()
    wait_until(lambda: logged_step() >= stalled_at + 600, launcher)
    worker(launcher, 1).kill()
    wait_until(lambda: "Resuming" in launcher.output(), launcher)
    wait_until(lambda: logged_step() >= stalled_at + 3000, launcher)
    reached = logged_step()
    worker(launcher, 0).kill()
    code, output = finish(launcher)
    assert code == 0, output

    [folder] = Path("runs").iterdir()
    resumed_from = int(output.split(" from step ")[-1].split(".")[0].replace(",", ""))
    assert output.count("Resuming") == 2
    assert reached - resumed_from <= 1000
    summary, curves = RunFolder(folder).read_summary(), events(folder)
    assert (summary["steps"], summary["updates"]) == (8000, 795)
    assert [step for step, _ in curves["replay/beta"]] == list(range(200, 8001, 200))
    for actor in 0, 1:
        assert max(rate for _, rate in curves[f"actors/{actor}/steps_per_second"]) > 0
        assert np.median([age for _, age in curves[f"actors/{actor}/weight_age"]]) < 200
    assert per_dqn.load_policy(folder).act(np.zeros(4)) in (0, 1)
    assert per_dqn.train(resume=folder, steps=8100).summary["steps"] == 8100


@pytest.mark.processes
def test_rainbow_on_atari():
    small = "network.conv=[[4,8,8]] apex.refresh_every=40 train.every=10 steps=100"
    one_actor(f"env=ALE/Pong-v5 agent=rainbow {small}")
    assert RunFolder("run").read_summary()["updates"] == 5


@pytest.mark.processes
def test_actions_of_many_parts_cross_the_wire():
    one_actor("env=tasks:Dials-v0 +env_kwargs.dials=many +env_kwargs.masked=true steps=100")
    batch = stored_buffer().get(np.arange(100))
    assert (batch.action // 8 == np.arange(15)).all()
    assert batch.discount == pytest.approx(0.995)


@pytest.mark.processes
def test_first_priorities_are_the_errors():
    job = "steps=100 train.learning_starts=100 replay=proportional alpha=1 replay.eps=0"
    one_actor(f"{UNSCALED} {job} agent.advantage_learning=false")
    replay, policy = stored_buffer(), per_dqn.load_policy("run")
    batch = replay.get(np.arange(100))
    targets = batch.reward + batch.discount * policy.q_values(batch.next_obs).max(1)
    errors = abs(targets - policy.q_values(batch.obs)[np.arange(100), batch.action])
    assert errors.std() > 0.02 * errors.mean()
    np.testing.assert_allclose(replay.probabilities(), errors / errors.sum(), rtol=1e-4)


@pytest.mark.processes
def test_actors_obey_masks_and_send_them():
    one_actor("env=Taxi action_mask=true agent.n_step=1 apex.refresh_every=40 replay.capacity=300")
    batch, taxi = stored_buffer().get(np.arange(300)), TaxiEnv()
    masks, next_masks = (
        np.array([taxi.action_mask(int(state)) for state in states.argmax(1)], bool)
        for states in (batch.obs, batch.next_obs)
    )
    assert masks[np.arange(300), batch.action].all()
    assert (batch.next_mask == next_masks)[batch.discount > 0].all()


@pytest.mark.processes
def test_actors_get_the_learners_scaling():
    def note_what_the_actor_has():
        errors = DQN.errors

        def noting(learner, batch):
            torch.save(learner.scaling.state_dict(), "actor.pt")
            return errors(learner, batch)

        DQN.errors = noting
        refit = Adapter.refit
        Adapter.refit = lambda self, replay, step: replay.added < 200 and refit(self, replay, step)

    job = "normalize.observations=true normalize.values=true agent.lr=0 apex.refresh_every=20"
    one_actor(job, note_what_the_actor_has)
    fitted = per_dqn.load_policy("run", "last").scaling.state_dict()
    assert plain(fitted) != plain(learner_for(job).scaling.state_dict())
    assert plain(torch.load("actor.pt")) == plain(fitted)


@pytest.mark.processes
def test_actors_explore_by_the_step_of_the_whole_run():
    """Holds end at a share of the run, which none of many actors would reach by itself."""

    def note_the_steps():
        act = EpsilonGreedy.act

        def noting(explorer, observations, step, masks=None):
            with open("steps", "a") as file:
                print(step, file=file)
            return act(explorer, observations, step, masks)

        EpsilonGreedy.act = noting

    train("steps=200", run_dir="run")  # The actor's own count begins at 1 all the same.
    one_actor("resume=run", note_the_steps, options="steps=300 apex.send_every=20")
    steps = np.loadtxt("steps")
    assert 200 < steps.min() < 260 < steps.max() <= 300


@pytest.mark.processes
def test_images_arrive_as_they_were_seen():
    def note_what_the_actor_saw():
        add = Outbox.add

        def noting(outbox, obs, action, reward, next_obs, *rest, **extras):
            with open("seen", "ab") as file:
                file.write(obs.tobytes() + next_obs.tobytes())
            add(outbox, obs, action, reward, next_obs, *rest, **extras)

        Outbox.add = noting

    job = "env=toys:Spaces-v0 +env_kwargs.obs=float_image preprocess.frame_stack=3 num_envs=2"
    one_actor(f"{job} agent.n_step=3 steps=100 backend=torch", note_what_the_actor_saw)
    batch = stored_buffer().get(np.arange(100))
    assert Path("seen").read_bytes().startswith(np.stack([batch.obs, batch.next_obs], 1).tobytes())


@given(st.integers(1, 6), st.lists(st.lists(st.integers(0, 9), min_size=1), max_size=9))
def test_frames_come_back_whatever_has_been_forgotten(window, messages):
    sender, receiver = FrameSender(window), FrameReceiver(window, (2,), np.dtype(np.int16))
    for values in messages:
        stack = np.repeat(np.int16(values), 2).reshape(-1, 2)
        numbers = np.array(sender.numbers(stack))
        if len(new := sender.take_new()):
            receiver.add(new)
        np.testing.assert_array_equal(receiver.stacks(numbers), stack)


def test_each_frame_is_sent_once():
    job = "env=toys:Spaces-v0 +env_kwargs.obs=grey preprocess.frame_stack=4 backend=torch"
    job += " replay.provenance=false"
    settings, learner = settings_for(f"{UNSCALED} {job} agent.n_step=3"), learner_for(job)
    frames = np.random.default_rng(0).integers(256, size=(306, 12, 12), dtype=np.uint8)
    outbox = Outbox(settings, learner)
    for i in range(300):
        outbox.add(frames[i : i + 4], 0, 0.0, frames[i + 3 : i + 7], 1.0)
    assert sum(outbox.message([], set())[1].nbytes for _ in range(3)) == frames.nbytes


def test_actors_leave_the_learners_speed_ups_alone():
    learners = settings_for("env=MinAtar/Breakout-v0 train.precision=bfloat16 train.compile=true")
    actors = actors_settings(learners.as_dict())
    assert (actors.train.precision, actors.train.compile) == ("float32", False)


def test_the_learner_gets_the_cores_that_the_actors_leave(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # As torchrun sets it.
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 16)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(32), raising=False)
    assert learner_threads() == 13


def test_without_torchrun_it_says_how_to_start(cli):
    code, _, err = cli("env=CartPole-v1", command="apex")
    assert code == 2
    assert "torchrun --nproc-per-node 3" in err


@pytest.mark.parametrize("key", ["memory=true", "explore=deep"])
def test_memory_and_deep_exploration_are_refused_by_name(key):
    with pytest.raises(SettingsError, match=key):
        run_learner(SimpleNamespace(settings=settings_for(key)), "apex")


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
    reply = wire.pack_reply(12, 345, sender)
    assert len(reply) == wire.reply_size(receiver)
    assert wire.unpack_reply(reply, receiver) == [12, 345]
    assert plain(receiver.state_dict()) == plain(sender.state_dict())


@pytest.mark.learning
@pytest.mark.parametrize("seed", [200, 201, 202])
def test_two_actors_solve_cartpole(seed):
    code, output = finish(torchrun(f"env=CartPole-v1 steps=200_000 seed={seed} run_dir=run"))
    assert code == 0, output
    assert RunFolder("run").read_summary()["final_return"] >= 475
