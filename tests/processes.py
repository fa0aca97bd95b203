"""Other processes for tests, without the seconds that a new interpreter spends on imports.

    process = start_warm(ROOT / "train.py", "steps=1e9")  # as `python ...` would; also -m, -c
    process = fork(function, *arguments)                  # any callable, closures included
    code, output = finish(process)

On Linux both are forked from one process that has imported the project, and so are the joblib
workers that they start. `start` gives a real new interpreter, for a test of start-up itself.
"""

import contextlib
import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from unittest import mock

import cloudpickle
import pytest

ROOT = Path(__file__).resolve().parents[1]
_PATH = {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")])}
_context = multiprocessing.get_context("forkserver" if sys.platform == "linux" else "spawn")
_context.set_forkserver_preload(["warm"])
_running = []

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals or limits")


class Forked:
    """As much of `subprocess.Popen` as tests need. Its output joins stdout and stderr."""

    def __init__(self, function, arguments, variables):
        handle, self._log = tempfile.mkstemp(".log")
        os.close(handle)
        call = cloudpickle.dumps((function, arguments))
        self._process = _context.Process(target=_run, args=(call, _environ(variables), self._log))
        with mock.patch.dict(os.environ, _PATH):  # For the server, which the first call starts.
            self._process.start()
        self.pid = self._process.pid
        _running.append(self)

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def output(self):
        """So far."""
        return Path(self._log).read_text(encoding="utf-8", errors="replace")

    def communicate(self, timeout=None):
        self._process.join(timeout)
        assert self.returncode is not None, f"still running, with this output:\n{self.output()}"
        return self.output(), None

    def send_signal(self, number):
        os.kill(self.pid, number)

    def terminate(self):
        self._process.terminate()

    def kill(self):
        self._process.kill()

    def discard(self):
        for end in self.terminate, self.kill:
            end()
            self._process.join(5)
        with contextlib.suppress(OSError):
            os.unlink(self._log)


def fork(function, *arguments, **variables):
    """Call `function` in another process, with these further environment variables."""
    return Forked(function, arguments, variables)


def start_warm(*arguments, **variables):
    return fork(as_python, *arguments, **variables)


def start(*arguments, **variables):
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env=_environ(variables),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(process, timeout=300):
    try:
        output = process.communicate(timeout=timeout)[0]
    finally:
        process.terminate()
    return process.returncode, output


def wait_until(condition, process):
    deadline = time.monotonic() + 200
    while not condition():
        assert process.poll() is None, process.communicate()[0]
        assert time.monotonic() < deadline
        time.sleep(0.02)


def discard_all():
    while _running:
        _running.pop().discard()


def as_python(*arguments):
    """Do in this process what `python ARGUMENTS` would."""
    first, *rest = map(str, arguments)
    if first == "-m":
        sys.argv = rest
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    elif first == "-c":
        sys.argv = [first, *rest[1:]]
        exec(rest[0], {"__name__": "__main__"})
    else:
        sys.argv = [first, *rest]
        sys.path.insert(0, str(Path(first).absolute().parent))
        runpy.run_path(first, run_name="__main__")


def _environ(variables):
    return os.environ | _PATH | {name: str(value) for name, value in variables.items()}


def _run(call, variables, log):
    os.environ.clear()
    os.environ.update(variables)
    sys.path[:0] = variables["PYTHONPATH"].split(os.pathsep)
    with open(log, "ab") as file:
        for stream in 1, 2:
            os.dup2(file.fileno(), stream)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    if hasattr(signal, "SIGHUP"):
        signal.signal(signal.SIGHUP, signal.SIG_DFL)  # And so does one under nohup.
    function, arguments = cloudpickle.loads(call)
    try:
        function(*arguments)
    finally:
        threading._shutdown()  # As at an interpreter's exit, where pools dismiss their workers.
