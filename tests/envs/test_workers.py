import contextlib
import time
import traceback
from pathlib import Path

import psutil
import pytest
import tasks
from helpers import final_state, finish, start, train, wait_until

import per_dqn
from per_dqn.errors import EnvError


@pytest.fixture(autouse=True)
def _no_worker_outlives_a_run():
    yield
    assert [c for c in psutil.Process().children() if "envs.worker" in " ".join(c.cmdline())] == []


def test_workers_change_nothing_even_when_a_run_stops_in_mid_round():
    job = "action_mask=true num_envs=3 train.horizon=300 eval.every=100 eval.share_env=true"
    own = {"env": lambda: tasks.Doors("method"), "wrappers": [lambda env: tasks.doubled(env)]}
    expected = train(job, **own)
    run = train(f"{job} env_workers=2 steps=200", **own)
    run = per_dqn.train(resume=run, steps=300, **own)
    assert final_state(run.run_dir) == final_state(expected.run_dir)
    assert run.final_return == expected.final_return


def test_a_workers_exception_comes_with_its_traceback():
    with pytest.raises(ZeroDivisionError) as caught:
        train("env=tasks:Misbehaving-v0 +env_kwargs.fault=raise env_workers=1")
    assert 'tasks.py", line' in "".join(traceback.format_exception(caught.value))


def test_a_worker_that_dies_is_named():
    with pytest.raises(EnvError, match=r"step 21: .*worker died, with exit status 7"):
        train("env=tasks:Misbehaving-v0 +env_kwargs.fault=die env_workers=1")


def test_a_hanging_worker_of_a_script_ends_with_its_killed_parent():
    """The script has no `__main__` guard, and registers an environment of its own."""
    Path("script.py").write_text(
        "import gymnasium, tasks\n"
        "from helpers import settings_for\n"
        "from per_dqn.envs.make import Recipe\n"
        "from per_dqn.envs.workers import Workers\n"
        "class Mine(tasks.Misbehaving): pass\n"
        "gymnasium.register('Mine-v0', '__main__:Mine', kwargs={'fault': 'hang'})\n"
        "[env] = Workers(Recipe.of(settings_for('env=Mine-v0')), 1, 1).envs\n"
        "env.reset()\n"
        "while True: env.step(0)\n"
    )
    process = start("script.py")
    wait_until(lambda: list(Path().glob("struck-*")), process)
    [worker] = psutil.Process(process.pid).children()
    process.kill()
    finish(process)  # Returns once the worker too has let go of the output.
    deadline = time.monotonic() + 30
    with contextlib.suppress(psutil.NoSuchProcess):
        while worker.status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline
            time.sleep(0.02)
