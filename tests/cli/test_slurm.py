"""On real Slurm: `scripts/with_slurm.sh pytest -m slurm`."""

import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT, TINY, final_state, train
from processes import finish, start_warm, wait_until

from per_dqn.run.folder import RunFolder

pytestmark = pytest.mark.slurm
JOB = f"{TINY} backend=torch"
SLOW = f"{JOB} env=faulty:Slow-v0 train.every=10 checkpoint.every=0"


def sweep(job):
    return start_warm(ROOT / "train.py", "-m", "--config-name=slurm", *job.split(), "run_dir=s")


def runs():
    return [RunFolder(path) for path in sorted(Path("s").glob("00*"))]


def slurm(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def own_job():
    """The id of this test's first job."""
    return next(Path("s/.submitit").glob("*/*_log.out")).parent.name


def learning():
    return any("train/loss" in path.read_text() for path in Path("s").glob("*/metrics.csv"))


def test_a_sweep_lists_a_job_that_dies_and_finishes_the_rest():
    code, output = finish(sweep(f"{JOB} env=toys:OneState-v0 +env_kwargs.fault=die,none"))
    dead, alive = runs()
    assert code == 1, output
    assert "Traceback" not in output
    assert "fault=die: failed" in output
    assert "Slurm ended its job as FAILED" in dead.read_failure()
    assert alive.read_summary()["steps"] == 300
    script = next(Path("s/.submitit").rglob("*_submission.sh")).read_text()
    assert "--mem=3GB" in script


def test_a_job_that_meets_its_time_limit_is_requeued_and_ends_as_an_unbroken_one():
    """Slurm's shortest limit is a minute, and its warning may come a minute early."""
    job = f"{SLOW} steps=1500"
    limit = "hydra.launcher.timeout_min=2 hydra.launcher.signal_delay_s=20"
    code, output = finish(sweep(f"{job} +env_kwargs.seconds=0.06 {limit}"), timeout=900)
    assert code == 0, output
    [run] = runs()
    log = "".join(path.read_text() for path in Path("s/.submitit").glob("*/*_log.*"))
    assert "this job is timed-out" in log
    assert len(list(run.path.glob("events.*.per-dqn"))) > 1  # One for each process.
    assert final_state(run.path) == final_state(train(job).run_dir)


def test_scancel_saves_and_the_sweep_says_so():
    process = sweep(f"{SLOW} steps=1e6 +env_kwargs.seconds=0.02")
    wait_until(learning, process)
    slurm("scancel", own_job())
    code, output = finish(process)
    [run] = runs()
    assert code == 1, output
    assert "Slurm ended its job as CANCELLED" in output
    assert final_state(run.path)["step"] >= 100


def test_ape_x_under_srun(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torchrun = ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", "--nproc-per-node=3"]
    job = [ROOT / "scripts/apex.py", *JOB.split(), "run_dir=run"]
    slurm("srun", "--cpus-per-task=3", sys.executable, *torchrun, *job)
    summary = RunFolder("run").read_summary()
    assert (summary["steps"], summary["actors"]) == (300, 2)
