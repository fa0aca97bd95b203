import contextlib
import os
import time
import traceback
from pathlib import Path

import gymnasium as gym
import psutil
import pytest
import tasks
from helpers import final_state, finish, posix_only, start, train, wait_until
from neighbours import Drawing, Forking

import per_dqn
from per_dqn.config import Settings
from per_dqn.envs.episodes import Episodes
from per_dqn.envs.make import EnvFactory
from per_dqn.envs.workers import Workers
from per_dqn.errors import EnvError


@pytest.fixture(autouse=True)
def _no_worker_outlives_a_run():
    yield
    assert [c for c in psutil.Process().children() if "per_dqn.envs" in " ".join(c.cmdline())] == []


@contextlib.contextmanager
def in_a_worker(make):
    with contextlib.closing(Workers(EnvFactory(Settings(), make), [(0,)], 1)) as workers:
        yield Episodes(workers.envs[0], seed=0)


def play(episodes, steps):
    return [(episodes.step(0), episodes.obs.tolist()) for _ in range(steps)]


def assert_ends(process):
    deadline = time.monotonic() + 30
    with contextlib.suppress(psutil.NoSuchProcess):
        while psutil.Process(process).status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline
            time.sleep(0.02)


@pytest.mark.processes
def test_workers_change_nothing_even_when_a_run_stops_in_mid_round():
    job = "num_envs=3 train.horizon=300 eval.every=100 eval.share_env=true action_mask=true"
    own = {"env": lambda: tasks.Doors("method"), "wrappers": [lambda env: tasks.doubled(env)]}
    expected = train(job, **own)
    run = train(f"{job} env_workers=2 steps=200", **own)
    run = per_dqn.train(resume=run, steps=300, **own)
    assert final_state(run.run_dir) == final_state(expected.run_dir)
    assert run.final_return == expected.final_return


@pytest.mark.processes
def test_a_worker_knows_the_ids_draws_the_same_and_may_print_as_it_starts(monkeypatch, capfd):
    Path("sitecustomize.py").write_text("print('a banner', flush=True)")
    monkeypatch.setenv("PYTHONPATH", str(Path.cwd()), prepend=os.pathsep)
    monkeypatch.setitem(gym.registry, "Gone-v0", gym.envs.registration.EnvSpec("Gone-v0", "no:No"))
    with in_a_worker(lambda: gym.make("Drawing-v0")) as episodes:
        assert play(episodes, 5) == play(Episodes(Drawing(), seed=0), 5)
    assert capfd.readouterr() == ("a banner\n" * 2, "")  # The second is the orphans' watcher's.


@pytest.mark.processes
def test_a_workers_exception_comes_with_its_traceback():
    worker = in_a_worker(lambda: tasks.Misbehaving("raise"))
    with pytest.raises(ZeroDivisionError) as caught, worker as episodes:
        play(episodes, 21)
    assert 'tasks.py", line' in "".join(traceback.format_exception(caught.value))


@pytest.mark.processes
@posix_only
def test_a_worker_that_dies_is_named_although_its_child_lives():
    with pytest.raises(EnvError, match=r"step 3: .*worker died, with exit status 7"):
        train("env=neighbours:Forking-v0 +env_kwargs.dies=true env_workers=1", run_dir="run")
    assert final_state("run")["step"] == 2
    assert_ends(int(Path("child").read_text()))


@pytest.mark.processes
@posix_only
def test_an_environment_in_a_worker_can_end_its_children():
    with in_a_worker(lambda: Forking(dies=False)) as episodes:
        assert play(episodes, 3)[-1][1] == [3]


@pytest.mark.processes
@posix_only
def test_a_worker_that_holds_the_gil_ends_with_its_killed_parent():
    """The script has no `__main__` guard, and registers an environment of its own."""
    Path("script.py").write_text(
        "import faulty, gymnasium\n"
        "from per_dqn.config import Settings\n"
        "from per_dqn.envs.make import EnvFactory\n"
        "from per_dqn.envs.workers import Workers\n"
        "class Mine(faulty.Faulty): pass\n"
        "gymnasium.register('Mine-v0', '__main__:Mine', kwargs={'fault': 'deadlock', 'at': 1})\n"
        "[env] = Workers(EnvFactory.of(Settings(env='Mine-v0')), [(0,)], 1).envs\n"
        "env.reset(seed=0)\n"
        "env.step(0)\n"
    )
    process = start("script.py")
    wait_until(Path("struck").exists, process)
    children = psutil.Process(process.pid).children()
    process.kill()
    finish(process)  # Returns once the worker too has let go of the output.
    for child in children:
        assert_ends(child.pid)
