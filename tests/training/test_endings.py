"""Whatever ends a run leaves a checkpoint, from which it ends as an unbroken run would."""

import contextlib
import errno
import multiprocessing
import os
import random
import signal
import sys
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from helpers import ROOT, TINY, curves_of, final_state, train
from processes import as_python, finish, fork, posix_only, wait_until

import per_dqn
import per_dqn.replay
from per_dqn.agents import DQN
from per_dqn.errors import EnvError, NonFiniteError, SettingsError
from per_dqn.run import archive
from per_dqn.run.folder import RunFolder, shell_word
from per_dqn.training import signals

JOB = "env=faulty:Faulty-v0 checkpoint.every=0 eval.every=100 agent.n_step=3"


def ends_unbroken(job):
    Path("struck").touch()
    resumed, whole = per_dqn.train(resume="run", quiet=True), train(job)
    assert final_state("run") == final_state(whole.run_dir)
    assert curves_of("run") == curves_of(whole.run_dir)
    for key in "steps", "best_return", "best_step", "success_rate", "stopped_by":
        assert resumed.summary[key] == whole.summary[key]


def command_line(job, prepare=lambda: None):
    def run():
        signals.PATIENCE = 1.0
        prepare()
        as_python(ROOT / "train.py", *f"{TINY} {job} run_dir=run".split())

    return fork(run)


def then(owner, name, action, when=lambda *_: True):
    """Do something just before that method is called."""
    usual = getattr(owner, name)

    def patched(*arguments):
        if when(*arguments):
            action()
        return usual(*arguments)

    setattr(owner, name, patched)


@pytest.mark.processes
@pytest.mark.parametrize(
    ("fault", "raised", "saved_at"),
    [
        ("fault=raise", ZeroDivisionError, 169),
        ("fault=garbage", NonFiniteError, 169),
        ("fault=exit", SystemExit, 169),
        ("fault=raise +env_kwargs.at=101", ZeroDivisionError, 100),  # Just after an evaluation.
        ("fault=raise +env_kwargs.at=50 num_envs=3", ZeroDivisionError, 147),
        ("fault=die +env_kwargs.at=70 num_envs=2 env_workers=1", EnvError, 138),
        ("fault=raise +env_kwargs.where=reset +env_kwargs.at=7 train.every=1", Exception, None),
        ("fault=raise +env_kwargs.at=120 eval.episodes=30", ZeroDivisionError, 100),  # Within one.
    ],
)
def test_an_environment_that_fails(fault, raised, saved_at):
    job = f"{JOB} +env_kwargs.{fault}"
    with pytest.raises(raised):
        train(job, run_dir="run")
    assert final_state("run")["step"] == saved_at or saved_at is None
    ends_unbroken(job)


@pytest.mark.processes
def test_its_traceback_ends_with_the_way_back():
    code, output = finish(command_line(f"{JOB} +env_kwargs.fault=raise"))
    assert code == 1
    assert output.splitlines()[-2] == "ZeroDivisionError: the simulator's own bug"
    assert output.splitlines()[-1].startswith("Saved at step 169. Go on with: python ")
    assert output.endswith(f"train.py resume={Path('run').absolute()}\n")


def failing(hook, at=0):
    def fail(_, step, *__):
        assert hook != "on_start"
        assert step < at

    return type("Failing", (per_dqn.Callback,), {hook: fail})()


@pytest.mark.parametrize("hook", ["on_episode", "on_scalars", "on_log", "on_evaluation"])
def test_a_callback_that_fails(hook):
    job = "env=tasks:Doors-v0 action_mask=true checkpoint.every=0 eval.every=100"
    with pytest.raises(AssertionError):
        train(job, run_dir="run", callbacks=failing(hook, 200))
    assert 200 <= final_state("run")["step"] <= 204
    ends_unbroken(job)


def test_a_callback_that_fails_where_the_run_would_stop():
    job = f"{JOB} eval.stop_at=1"
    with pytest.raises(AssertionError):
        train(job, run_dir="run", callbacks=failing("on_evaluation"))
    ends_unbroken(job)
    assert final_state("run")["step"] == 100


def test_a_finished_run_stays_whole_if_on_start_fails():
    run = train("steps=60")
    files = {path: path.read_bytes() for path in run.run_dir.rglob("*") if path.is_file()}
    with pytest.raises(AssertionError):
        per_dqn.train(resume=run, steps=90, callbacks=failing("on_start"))
    assert {path: path.read_bytes() for path in run.run_dir.rglob("*") if path.is_file()} == files


def test_a_compute_reward_that_fails(monkeypatch):
    job = "env=per_dqn.envs.examples:BitFlipping-v0 +env_kwargs.bits=6 hindsight=2 steps=120"
    kind = type(gym.make(job.split()[0].removeprefix("env=")).unwrapped)
    usual, broken = kind.compute_reward, []

    class Breaker(per_dqn.Callback):
        def on_log(self, step, scalars):
            broken.append(step)

    def compute_reward(*arguments):
        in_step = sys._getframe(1).f_code.co_name == "step"
        return 1 / 0 if broken and not in_step else usual(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(kind, "compute_reward", compute_reward)
        with pytest.raises(ZeroDivisionError):
            train(job, run_dir="run", callbacks=Breaker())
    assert 100 <= final_state("run")["step"] < 110
    ends_unbroken(job)


class Keeping(per_dqn.replay.Stage):
    """What a stage keeps, it must get back."""

    kept = None

    def state_dict(self):
        return {"kept": self.kept, "rest": super().state_dict()}

    def load_state_dict(self, state):
        Keeping.restored = state["kept"]
        super().load_state_dict(state["rest"])


def test_a_stages_state_comes_back_or_is_refused_before_any_work(monkeypatch):
    monkeypatch.setitem(sys.modules, "keeping", sys.modules[__name__])
    monkeypatch.setattr(Keeping, "kept", {(1, 2): [np.ones(1), np.zeros(1)], "seen": {3}})
    job = "replay.stages=[keeping.Keeping] steps=60"
    per_dqn.train(resume=train(job, run_dir="run"), steps=70)
    assert Keeping.restored == Keeping.kept
    Keeping.kept = random.Random()
    with pytest.raises(SettingsError, match=r"Random at state\.collector\.windows\.kept"):
        train(job, run_dir="other")
    assert not Path("other").exists()


def test_an_update_that_fails_is_saved_and_named(cli, monkeypatch):
    step = DQN.step
    with monkeypatch.context() as patch:
        patch.setattr(DQN, "step", lambda s, *rest: step(s, *rest) if s.updates < 30 else 1 / 0)
        with pytest.raises(ZeroDivisionError):
            train("backend=torch", run_dir="run")
    code, _, err = cli("resume=run")
    assert code == 0
    assert "step 200 was broken off midway" in err


@pytest.mark.processes
@posix_only
@pytest.mark.parametrize("name", ["SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGXCPU"])
def test_any_signal_that_would_end_it(name):
    def prepare():
        signal.signal(number, signal.SIG_DFL)
        then(RunFolder, "write_policy", lambda: signal.raise_signal(number))

    number = getattr(signal, name)
    code, output = finish(command_line(JOB, prepare))
    assert (code, final_state("run")["step"]) == (128 + number, 100), output


class At(per_dqn.Callback):
    def __init__(self, step, action):
        self._step, self._action = step, action

    def on_log(self, step, scalars):
        if step == self._step:
            self._action()


@pytest.mark.processes
@posix_only
def test_a_child_that_is_terminated_ends_and_the_run_goes_on():
    def use_a_child():
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,))
        child.start()
        child.terminate()
        child.join(10)
        assert child.exitcode == -signal.SIGTERM
        if not (pid := os.fork()):
            os._exit(signal.set_wakeup_fd(-1) != -1)
        assert os.waitpid(pid, 0)[1] == 0

    code, output = finish(fork(lambda: train(callbacks=At(100, use_a_child))))
    assert code == 0, output


@pytest.mark.processes
@posix_only
def test_the_users_own_handlers_and_event_loop_keep_their_signals():
    def program():
        heard, (reader, writer) = [], os.pipe()
        os.set_blocking(writer, False)
        signal.set_wakeup_fd(writer)
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, lambda *_: heard.append(final_state("run")["step"]))
        callbacks = [
            At(100, lambda: [signal.raise_signal(n) for n in (signal.SIGINT, signal.SIGTERM)]),
            At(200, lambda: signal.signal(signal.SIGHUP, print)),
        ]
        assert train(run_dir="run", callbacks=callbacks).summary["steps"] == 300
        assert (heard, os.read(reader, 9)) == ([100], bytes([signal.SIGTERM]))
        assert (signal.getsignal(signal.SIGHUP), signal.set_wakeup_fd(-1)) == (print, writer)

    code, output = finish(fork(program))
    assert code == 0, output


def dead_end(ends, *streams):
    """Nobody reads these streams from now on."""
    for stream in streams:
        os.dup2(ends[1], stream)
    os.close(ends[0])


@pytest.mark.processes
@posix_only
def test_under_nohup_a_closed_terminal_changes_nothing():
    def prepare():
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        then(RunFolder, "write_settings", lambda: dead_end(os.openpty(), 1, 2))
        then(RunFolder, "write_policy", lambda: signal.raise_signal(signal.SIGHUP))

    assert finish(command_line(JOB, prepare))[0] == 0
    assert RunFolder("run").read_summary()["steps"] == 300


@pytest.mark.processes
@posix_only
def test_a_pipe_that_closes():
    def prepare():
        then(RunFolder, "write_policy", lambda: dead_end(os.pipe(), 1))

    code, output = finish(command_line(JOB, prepare))
    assert code == 128 + signal.SIGPIPE, output
    assert output.strip().splitlines()[-1].startswith("Saved at step 100. Go on with"), output
    ends_unbroken(JOB)


@pytest.mark.processes
@posix_only
def test_sigterm_in_the_final_save_of_a_sweeps_job_lets_it_finish_and_stops_the_sweep():
    def slow_save():
        signal.raise_signal(signal.SIGTERM)
        time.sleep(2 * signals.PATIENCE)

    process = command_line("-m seed=0,1", lambda: then(RunFolder, "write_checkpoint", slow_save))
    assert finish(process)[0] == 128 + signal.SIGTERM
    assert [path.parent.name for path in Path("run").glob("*/config.yaml")] == ["000-seed=0"]
    assert RunFolder("run/000-seed=0").read_summary()["steps"] == 300


@pytest.mark.processes
@posix_only
@pytest.mark.parametrize("where", ["step", "reset +env_kwargs.at=7"])
def test_sigterm_while_the_environment_hangs(where):
    job = f"{JOB} +env_kwargs.fault=hang +env_kwargs.where={where}"
    process = command_line(job)
    wait_until(Path("struck").exists, process)
    process.terminate()
    code, output = finish(process, timeout=50)
    assert code == 128 + signal.SIGTERM, output
    assert "did not answer a signal" in output
    ends_unbroken(job)


@pytest.mark.processes
@posix_only
def test_sigterm_while_it_hangs_in_native_code():
    process = command_line(f"{JOB} +env_kwargs.fault=deadlock")
    wait_until(Path("struck").exists, process)
    time.sleep(0.3)
    process.terminate()
    code, output = finish(process, timeout=50)
    assert code == -signal.SIGKILL
    assert "hangs in native code" in output


def test_on_a_full_disk_the_older_checkpoint_gives_way(cli, monkeypatch):
    def no_room_for_three(path, state):
        if path.parent.name == "checkpoints" and len(list(path.parent.iterdir())) == 2:
            with archive.writing(path):
                raise OSError(errno.ENOSPC, "No space left on device")
        archive.write_archive(path, state)

    monkeypatch.setattr("per_dqn.run.folder.write_archive", no_room_for_three)
    code, _, err = cli(*TINY.split(), "checkpoint.every=100", "run_dir=run")
    assert code == 0
    assert "the disk is full" in err
    assert [path.stem[-3:] for path in RunFolder("run").checkpoints()] == ["200", "300"]


@pytest.mark.processes
@posix_only
def test_the_main_path_needs_nothing_that_windows_lacks():
    def like_windows():
        for name in [
            "SIGHUP",
            "SIGQUIT",
            "SIGUSR1",
            "SIGUSR2",
            "SIGXCPU",
            "SIGURG",
            "SIGKILL",
            "SIGPIPE",
        ]:
            delattr(signal, name)
        sys.modules["resource"] = None
        signals.sys = type("sys", (), {"platform": "win32"})
        replace, refusals = os.replace, iter([True, False] * 99)

        def refusing_at_first(*paths):
            if next(refusals):
                raise PermissionError("the file is open in another process")
            replace(*paths)

        os.replace = refusing_at_first
        with contextlib.suppress(ZeroDivisionError):
            train(f"{JOB} +env_kwargs.fault=raise backend=torch", run_dir="run")
        assert per_dqn.train(resume="run").summary["steps"] == 300

    code, output = finish(fork(like_windows))
    assert code == 0, output


@pytest.mark.parametrize(
    ("platform", "folder", "word"),
    [
        ("win32", r"runs\a-1", r"runs\a-1"),
        ("win32", r"C:\my runs\it's", '"C:\\my runs\\it\'s"'),
        ("win32", "a=1,b=2", '"a=1,b=2"'),
        ("darwin", "my run", "'my run'"),
    ],
)
def test_the_way_back_is_quoted_for_the_users_shell(platform, folder, word, monkeypatch):
    monkeypatch.setattr(sys, "platform", platform)
    assert shell_word(folder) == word
