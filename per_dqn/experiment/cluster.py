"""What a sweep needs of Slurm beyond Hydra's submitit launcher."""

import contextlib
import itertools
import math
import subprocess
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from hydra.core.utils import JobReturn, JobStatus
from omegaconf import DictConfig

from per_dqn.config import Settings
from per_dqn.envs.make import make_env

_FITTED = -1  # In place of a launcher's number.
_PROCESS_GB, _WORKER_GB = 2.0, 0.3  # The interpreter and its libraries.
_SLOW_DISK = 50e6  # Bytes a second.
_SECONDS_BETWEEN_QUERIES = 10
_ENDED = (
    *("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY"),
    *("PREEMPTED", "TIMEOUT", "GONE"),
)


def fitted(launcher: DictConfig, runs: Iterable[Settings]) -> list[str]:
    """Overrides for the memory, and for the time to save in, that the largest run needs."""
    keys = [key for key in ("mem_gb", "signal_delay_s") if launcher.get(key) == _FITTED]
    if not keys:
        return []
    from per_dqn.experiment import memory  # Only this launcher pays for importing torch.

    needed = workers = 0
    for settings in {repr(run.by_key() | {"seed": 0}): run for run in runs}.values():
        with make_env(settings) as env:
            needed = max(needed, memory.needed(settings, env))
        workers = max(workers, settings.env_workers)
    values = {
        "mem_gb": math.ceil(_PROCESS_GB + workers * _WORKER_GB + 1.2 * needed / 2**30),
        # Slurm may signal a minute earlier still, and the job must get some work done.
        "signal_delay_s": min(60 + int(needed / _SLOW_DISK), 30 * launcher.timeout_min),
    }
    return [f"hydra.launcher.{key}={values[key]}" for key in keys]


@contextlib.contextmanager
def outliving_dead_jobs(on_death: Callable[[int, str], None]) -> Iterator[None]:
    """The launcher asks its jobs for their results in order, and would give up at a dead one."""
    import submitit

    usual, numbers, queue = submitit.Job.results, itertools.count(), _Queue()

    def results(job: Any) -> list[JobReturn]:
        number = next(numbers)
        state = queue.wait(job) if isinstance(job, submitit.SlurmJob) else None
        try:
            if state is None:
                return usual(job)
            reason = f"Slurm ended its job as {state}"
        except submitit.core.utils.UncompletedJobError:
            reason = "its process died"
        on_death(number, f"{reason}; see {job.paths.stderr}")
        return [JobReturn(status=JobStatus.COMPLETED, _return_value=-math.inf)]

    submitit.Job.results = results  # type: ignore[assignment,method-assign]
    try:
        yield
    finally:
        submitit.Job.results = usual  # type: ignore[method-assign]


class _Queue:
    """Asks `squeue`. submitit asks `sacct`, which not every cluster has, and ever more rarely."""

    def __init__(self) -> None:
        self._array, self._asked = "", 0.0
        self._seen: list[dict[str, str]] = []

    def wait(self, job: Any) -> str | None:
        """None once the job has left a result, or else the state in which it ended."""
        if (array := job.job_id.partition("_")[0]) != self._array:
            self._array, self._seen = array, []
        while not job.paths.result_pickle.exists():
            # Twice, since a job may be about to be requeued, or its result on its way.
            states = [seen.get(job.job_id, "GONE") for seen in self._seen]
            if len(states) == 2 and all(state in _ENDED for state in states):
                return states[0]
            if time.monotonic() > self._asked + _SECONDS_BETWEEN_QUERIES:
                self._ask()
            time.sleep(0.5)
        return None

    def _ask(self) -> None:
        command = ["squeue", "--me", "--array", "--noheader", "--states=all", "--format=%i %T"]
        answer = subprocess.run(command, capture_output=True, text=True)
        self._asked = time.monotonic()
        if not answer.returncode:  # A busy controller may fail to answer.
            self._seen = [*self._seen[-1:], dict(map(str.split, answer.stdout.splitlines()))]
