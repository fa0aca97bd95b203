"""`Live`, as its caller sees it."""

import os
import random
import signal
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import flip_a_byte, fork, plain, posix_only, stored_column, train, wait_until

import per_dqn
from per_dqn.errors import EnvError, NonFiniteError, RunError, SettingsError
from per_dqn.live import journal, link
from per_dqn.live.learning import serve
from per_dqn.process_state import generators
from per_dqn.run.folder import RunFolder

pytestmark = [pytest.mark.processes, posix_only]

BOX, THREE = spaces.Box(-1e4, 1e4, (2,)), spaces.Discrete(3)
SMALL = (
    "steps=200 train.learning_starts=20 log.every=50 agent.batch_size=8 network.hidden=[16] "
    "replay.capacity=5000 backend=torch device=cpu"
)


class WarmLearner:
    def __init__(self):
        orders, replies = paths = [Path(tempfile.mkdtemp(dir="."), "pipe").absolute() for _ in "io"]
        for path in paths:
            os.mkfifo(path)
        process = fork(lambda: serve(orders.open("rb"), replies.open("wb")))
        self.stdin, self.stdout, self.pid = orders.open("wb"), replies.open("rb"), process.pid
        self.kill, self._process = process.kill, process

    def wait(self):
        self._process.communicate()
        return self._process.returncode


@pytest.fixture(autouse=True)
def _warm_learners(monkeypatch):
    monkeypatch.setattr(link, "start_learner", WarmLearner)


def live(overrides="", observed=BOX, acted=THREE, run_dir="plant", **settings):
    words = f"{SMALL} {overrides}".split()
    return per_dqn.Live(observed, acted, words, run_dir=run_dir, **{"quiet": True} | settings)


def at(*numbers):
    return np.float32(numbers)


def count(agent, steps, stream=None, name=0, length=10):
    """Observations name their stream and their step. Each step pays 1."""
    for step in range(steps):
        agent.act(at(name, step), stream=stream)
        agent.observe(at(name, step + 1), 1.0, (step + 1) % length == 0, False, stream=stream)


def until(condition):
    deadline = time.monotonic() + 100
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


class Bandit(gym.Env):
    """One step, in which the action that is shown pays."""

    observation_space, action_space = BOX, THREE

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.wanted = int(self.np_random.integers(3))
        return at(self.wanted, 0), {}

    def step(self, action):
        return at(0, 0), float(action == self.wanted), True, False, {}


def play_bandit(agent, steps):
    env, hits = Bandit(), []
    for seed in range(steps):
        outcome = env.step(agent.act(env.reset(seed=seed)[0]))
        agent.observe(*outcome)
        hits.append(outcome[1])
    return np.array(hits)


def test_it_learns_past_its_steps_in_an_ordinary_folder_and_tells_the_callers_callbacks():
    class Mine(per_dqn.Callback):
        def on_episode(self, step, score, length, info):
            heard.append(score)

    heard = []
    with live("backend=fused agent.lr=0.03 steps=100", callbacks=[Mine()]) as agent:
        hits = play_bandit(agent, 400)
        until(lambda: len(heard) == 400)
        hits = [*hits, *play_bandit(agent, 100)]
    run = agent.close()
    assert heard == hits
    assert np.mean(hits[-100:]) > 0.85
    assert (run.summary["steps"], run.summary["updates"], run.final_return) == (500, 240, None)
    assert run.curves["train/learning_rate"].dropna().iloc[-1] == pytest.approx(0.003)
    assert per_dqn.evaluate(run, env=Bandit, episodes=9).policy.mean == 1
    with pytest.raises(RunError, match="closed"):
        agent.act(at(0, 0))


def test_a_clock_that_runs_to_the_time_limit_is_found_while_it_acts():
    with live("backend=fused") as agent:
        for step in range(600):
            agent.act(at(0, step % 10))
            agent.observe(at(0, step % 10 + 1), step % 3, False, step % 10 == 9)
            until(lambda: agent.steps % 100 or agent._link.policy["step"] == agent.steps)
    assert agent.close().summary["algorithm"]["agent.finite_horizon"]


def test_streams_in_threads_keep_their_episodes_apart():
    with live("agent.gamma=0.5 agent.n_step=3 agent.cut_returns=false") as agent:
        interval = sys.getswitchinterval()
        sys.setswitchinterval(1e-5)
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda n: count(agent, 45, ("line", n), n), range(4)))
        sys.setswitchinterval(interval)
    columns = [stored_column(agent, name) for name in ("obs", "next_obs", "reward", "discount")]
    found = sorted(map(tuple, np.column_stack(columns).tolist()))
    expected = []
    for name, step in np.ndindex(4, 45):
        end = min(step + 3, step // 10 * 10 + 10, 45)  # The last episode is open, so truncated.
        discount = 0.5 ** (end - step) * (end % 10 > 0)
        expected.append((name, step, name, end, 2 - 2 * 0.5 ** (end - step), discount))
    assert found == expected


def test_each_mistake_is_named_and_the_agent_goes_on():
    with live("agent.n_step=1") as agent:
        with pytest.raises(RunError, match="on stream 'a'; call act first"):
            agent.observe(at(0, 0), 0, stream="a")
        with pytest.raises(NonFiniteError, match=r"obs\[1\] is nan"):
            agent.act(at(0, np.nan))
        with pytest.raises(EnvError, match="action_mask=True"):
            agent.act(at(0, 0), mask=[1, 1, 0])
        agent.act(at(1, 0))
        with pytest.raises(RunError, match="act was called twice"):
            agent.act(at(9, 9))
        for outcome, cause in [
            ((at(1, 1), np.nan), "reward is non-finite"),
            ((at(1, np.inf), 0), r"obs\[1\] is inf"),
            ((at(1, 1, 1), 0), "shape"),
            ((at(1, 1), 0, np.nan), "terminated is NaN"),
            ((at(1, 1), 0, False, False, 3), "info must be a dict"),
        ]:
            with pytest.raises(RunError, match=cause):
                agent.observe(*outcome)
        with pytest.raises(EnvError, match="action=3 is not in"):
            agent.observe(at(1, 1), 0, action=3)
        agent.observe(at(1, 1), 5)
        agent.act(at(1, 1))
        with pytest.raises(NonFiniteError):
            agent.observe(at(1, 2), np.nan)
        agent.act(at(2, 0))  # That outcome is given up.
        agent.forget()
        agent.act(at(3, 0))
        agent.observe(None, 7, True)
    assert stored_column(agent, "reward").tolist() == [5, 7]
    assert stored_column(agent, "provenance")[:, 1:3].tolist() == [[0, 1], [1, 1]]


def test_silent_streams_give_way_and_their_steps_are_kept(capsys):
    with live("agent.cut_returns=false", max_streams=3) as agent:
        for name in range(50):
            count(agent, 1, name, name)
            agent.act(at(name, 1), stream=name)
        assert len(agent._episodes) == len(agent._actors[0]._explorers) == 3
        with pytest.raises(RunError, match="it was dropped"):
            agent.observe(at(0, 2), 1, stream=0)
    assert capsys.readouterr().err.count("max_streams=3") == 1
    assert sorted(stored_column(agent, "next_obs").tolist()) == [[n, 1] for n in range(50)]


def test_the_action_that_was_taken_is_stored_and_no_return_reaches_past_it():
    job = "agent.epsilon_start=0 agent.epsilon_end=0 agent.random_steps=0 agent.gamma=0.5"
    with live(job, acted=spaces.Discrete(3, start=5)) as agent:
        taken = []
        for step in range(4):
            taken.append((agent.act(at(0, step)) - 5 + (step == 2)) % 3)
            agent.observe(at(0, step + 1), 1, step == 3, action=taken[-1] + 5)
    assert stored_column(agent, "action").tolist() == taken
    assert stored_column(agent, "discount").tolist() == [0.25, 0.5, 0, 0]


def test_masks_are_obeyed_and_stacks_are_kept_for_each_stream():
    masks = np.eye(3, dtype=bool)
    with live("action_mask=true preprocess.frame_stack=2 agent.n_step=1") as agent:
        with pytest.raises(EnvError, match="give mask="):
            agent.act(at(0, 0))
        for step, name in np.ndindex(20, 2):
            assert agent.act(at(name, step), masks[step % 3], stream=name) == step % 3
            info = {"action_mask": masks[(step + 1) % 3]}
            agent.observe(at(name, step + 1), 0, False, False, info, stream=name)
    steps = list(np.ndindex(20, 2))
    assert stored_column(agent, "obs").tolist() == [[n, max(t - 1, 0), n, t] for t, n in steps]
    assert stored_column(agent, "next_obs").tolist() == [[n, t, n, t + 1] for t, n in steps]
    assert stored_column(agent, "next_mask").argmax(1).tolist() == [(t + 1) % 3 for t, _ in steps]


def test_each_stream_has_its_own_memory_of_what_was_really_done():
    job = "memory=true recurrent.length=8 recurrent.size=4 train.learning_starts=999"
    with live(job) as agent:
        for step, name in np.ndindex(5, 3):
            agent.act(at(1, step), stream=name)
            agent.observe(at(1, step + 1), 0, stream=name, action=name // 2)
    states = stored_column(agent, "state").reshape(5, 3, 4)
    assert stored_column(agent, "source").tolist() == [0, 1, 2] * 5
    assert (states[:, 0] == states[:, 1]).all()
    assert (states[1:, 0] != states[1:, 2]).any(1).all()
    with live(job, run_dir="again", init_from="plant") as again:
        count(again, 3)
    assert len(stored_column(again, "state")) == 18


@pytest.mark.parametrize("job", ["backend=fused", "agent=td3", "agent=rainbow"])
def test_the_callers_process_is_left_alone(job):
    def state():
        handlers = [signal.getsignal(number) for number in signal.valid_signals()]
        return plain(generators.state_dict()), handlers, torch.get_num_threads(), os.getcwd()

    before, acted = state(), THREE if "rainbow" in job else spaces.Box(0, 5, (2,))
    with live(job, acted=acted) as agent:
        count(agent, 40)
        actions = [agent.act(at(0, 0), stream=stream) for stream in range(9)]
        assert state() == before
    assert state() == before
    assert all(action in acted for action in actions)
    assert acted is THREE or len(np.unique(actions)) == 18


@pytest.mark.parametrize(
    ("observed", "acted", "job"),
    [
        (spaces.Box(0, 255, (12, 12, 3), np.uint8), THREE, "preprocess.frame_stack=2"),
        (spaces.Dict(x=BOX, action_mask=spaces.Box(1, 1, (3,), np.int8)), THREE, "replay=reaper"),
        (spaces.Discrete(4), spaces.MultiDiscrete([3, 4]), "agent.branches=true"),
    ],
    ids=["images", "observed mask", "branches"],
)
def test_other_spaces_go_through_the_journal(observed, acted, job):
    with live(f"{job} agent.n_step=1", observed, acted) as agent:
        for step in range(30):
            assert agent.act(observed.sample()) in acted
            agent.observe(observed.sample(), step, step % 7 == 6, action=acted.sample())
    assert stored_column(agent, "reward").tolist() == list(range(30))


def test_a_logs_policy_goes_on_with_rows_and_labels():
    rows = [
        f"{n // 5},{n % 7},{'day' if n % 2 else 'night'},{'on' if n % 3 else 'off'},1"
        for n in range(50)
    ]
    Path("log.csv").write_text("\n".join(["episode,level,shift,action,reward", *rows]))
    start = per_dqn.train(data="log.csv", steps=5, backend="torch", quiet=True)
    policy, row = per_dqn.load_policy(start), {"level": 3, "shift": "night"}
    with live("", policy.observation_space, policy.action_space, init_from=start) as agent:
        assert agent.act(row) == policy.act(row)
        with pytest.raises(EnvError, match="shift is 'dusk'"):
            agent.observe(row | {"shift": "dusk"}, 0)
        agent.observe(row, 0, action="off")
    assert len(stored_column(agent, "action")) == 40 + 1


def test_an_action_beyond_a_logs_range_is_not_stored_as_one_within(capfd):
    rows = [f"{n % 7},{n % 3},{1 + n / 49},1,1" for n in range(50)]
    Path("log.csv").write_text("\n".join(["x,y,action,reward,done", *rows]))
    start = per_dqn.train(data="log.csv", steps=5, backend="torch", quiet=True)
    with live("", BOX, spaces.Box(0, 4, (1,)), init_from=start) as agent:
        for taken in 4.0, 1.5:
            agent.act(at(0, 0))
            with pytest.raises(EnvError, match=r"action=\[999\] is not in"):
                agent.observe(at(0, 1), 7, True, action=[999])
            agent.observe(at(0, 1), taken, True, action=[taken])
    assert "not among those of the policy's log" in capfd.readouterr().err
    assert stored_column(agent, "reward").tolist()[-2:] == [1, 1.5]


def test_a_network_that_only_the_caller_knows_is_trained():
    class Local(torch.nn.Linear):
        def __init__(self, input_shape, outputs):
            super().__init__(input_shape[0], outputs)

    for steps in 30, 60:
        with live(network=Local) as agent:
            count(agent, 30)
        assert agent.close().summary["updates"] == (steps - 20) // 2
    assert isinstance(per_dqn.load_policy("plant").greedy.network, Local)


def test_act_waits_neither_for_the_learner_nor_for_the_disk():
    with live() as agent:
        os.kill(agent._link._process.pid, signal.SIGSTOP)
        count(agent, 10)
        writing, written, append = threading.Event(), threading.Event(), agent._journal.append
        agent._journal.append = lambda step: (writing.set(), written.wait(), append(step))
        (slow := threading.Thread(target=count, args=(agent, 1, "slow"))).start()
        writing.wait()
        assert agent.act(at(0, 0)) in THREE
        written.set()
        slow.join()
        os.kill(agent._link._process.pid, signal.SIGCONT)
    assert per_dqn.load_run("plant").summary["steps"] == 11


def test_without_its_learner_it_acts_on_and_no_step_is_lost(capsys, monkeypatch):
    monkeypatch.setattr(journal, "_FILE_BYTES", 500)
    agent = live("checkpoint.every=40")
    with pytest.raises(RunError, match="in use by another process"):
        live()
    count(agent, 130)
    until(lambda: agent._link.policy["step"] == 130)
    agent._link._process.kill()
    until(lambda: agent._link.failure)
    count(agent, 25)
    with pytest.raises(RunError, match="process died"):
        agent.close()
    assert "learning has stopped" in capsys.readouterr().err
    assert not Path("plant/journal/000000001.steps").exists()
    flip_a_byte(RunFolder("plant").checkpoints()[-1])
    with live("checkpoint.every=40") as agent:
        assert agent.steps == 155
        count(agent, 45)
    assert len(stored_column(agent, "obs")) == 200
    with live() as agent:  # At `steps`, where another run would be finished.
        count(agent, 10)
    assert len(agent.close().curves["train/episode_return"].dropna()) == 13 + 2 + 4 + 1


def test_after_a_kill_every_observed_step_is_there():
    def plant():  # With a learner that starts as a user's does.
        with per_dqn.Live(BOX, THREE, SMALL.split(), run_dir="plant") as agent:
            for step in range(25):
                agent.act([0, step])
                agent.observe([0, step + 1], 1.0, step % 10 == 9, False)
            if not os.fork():  # A worker, which outlives the kill.
                until(Path("reopened").exists)
                os._exit(0)
            Path("done").touch()
            time.sleep(999)

    process = fork(plant)
    wait_until(Path("done").exists, process)
    process.kill()
    until(lambda: process.poll() == -signal.SIGKILL)
    run = live().close()
    Path("reopened").touch()
    assert sorted(stored_column(run, "obs")[:, 1]) == list(range(25))
    assert (stored_column(run, "discount")[20:] > 0).all()


def test_from_a_good_policy_it_is_careful_and_goes_back_when_learning_does_harm(capsys):
    start = train("steps=400 agent.lr=0.03 replay.capacity=400", env=Bandit)
    with live("agent.lr=0", run_dir="still", init_from=start) as agent:
        assert play_bandit(agent, 100).all()  # Not one random action.
    assert len(stored_column(agent, "obs")) == 500
    job = "agent.epsilon_end=1 agent.lr=0.03 steps=10"
    unjudged = live(job, run_dir="unjudged", init_from=start)
    unjudged._link._process.kill()
    until(lambda: unjudged._link.failure)
    assert play_bandit(unjudged, 50).all()
    with live(job, init_from=start) as agent:
        assert not play_bandit(agent, 200).all()
        until(lambda: agent._link.policy["step"] == 200)
        assert play_bandit(agent, 100).all()
    assert "going back to the starting policy" in capsys.readouterr().err
    best, last, theirs = (
        plain(per_dqn.load_policy(*run).state_dict())
        for run in (["plant"], ["plant", "last"], [start])
    )
    assert best == theirs != last
    with live(job, run_dir="next", init_from="plant") as agent:  # The verdict is inherited.
        assert play_bandit(agent, 100).all()
    assert plain(per_dqn.load_policy("next").state_dict()) == theirs
    start.run_dir.rename("gone")
    with live(job, init_from=start) as agent:
        assert play_bandit(agent, 100).all()


def test_the_average_that_has_acted_is_the_policy_that_ships_and_resumes():
    job, start = "agent.lr=0.03 steps=99999", train("steps=10", env=Bandit)
    with live(job, init_from=start) as agent:
        count(agent, 60, length=60)
        until(lambda: agent._link.policy["step"] == 60)
    with live(job, init_from=start) as again:
        pass
    first, acted, resumed, best, last = (
        np.concatenate([each.ravel() for each in policy["weights"].values()])
        for policy in (
            RunFolder(start).read_policy("last"),
            *(each._link.policy for each in (agent, again)),
            *map(RunFolder("plant").read_policy, ("best", "last")),
        )
    )
    assert acted.tolist() == resumed.tolist() == best.tolist()
    assert 0 < abs(best - first).sum() < 0.1 * abs(last - first).sum()


def test_the_same_call_opens_it_again_after_all_has_moved():
    train("steps=10", env=Bandit, run_dir="old/start")
    for folder in "old", "new":
        places = {"run_dir": f"{folder}/plant", "init_from": f"{folder}/start"}
        with live("agent=auto action_mask=auto", **places) as agent:
            count(agent, 5)
        Path(folder).rename("new")
    assert agent.steps == 10


def test_a_signal_handler_may_close_it_in_the_middle_of_a_call():
    agent = live()
    count(agent, 5)
    agent._journal.append = lambda step: (agent.close(), sys.exit())
    with pytest.raises(SystemExit):
        count(agent, 1)
    assert per_dqn.load_run("plant").summary["steps"] == 5


def test_each_thread_that_closes_it_gets_the_finished_run():
    agent = live()
    count(agent, 50)
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda _: agent.close().summary["steps"], range(2))) == [50, 50]


def test_the_scaling_of_init_from_stays_however_far_the_data_move():
    start = train("steps=100", env=Bandit)
    with live("agent.lr=0.1 train.every=20 train.updates=2", init_from=start) as agent:
        for _ in range(1400):
            agent.act(at(random.gauss(500, 100), 0))
            agent.observe(at(0, 0), 0, True)
    then, now = (per_dqn.load_policy(run, "last").scaling for run in (start, "plant"))
    assert plain([then.centre, then.gain]) == plain([now.centre, now.gain])
    assert plain(then.value) != plain(now.value)


def test_what_can_not_work_is_refused_by_name():
    for job, cause in {
        "env=CartPole-v1": "env is for a run that",
        "agent.lrr=1": "agent.lr",
    }.items():
        with pytest.raises(SettingsError, match=cause):
            live(job)
    with pytest.raises(SettingsError, match="is not live"):
        live(run_dir=train("steps=10"))
    live().close()
    with pytest.raises(SettingsError, match="action space"):
        live(acted=spaces.Discrete(4))
    with pytest.raises(SettingsError, match="is a live run"):
        per_dqn.train(resume="plant", steps=999)
