"""Sweeps in real processes."""

import csv
import os
import signal
from pathlib import Path

import psutil
import pytest
import yaml
from helpers import ROOT, TINY, composer, final_state, settings_for, train
from processes import finish, posix_only, start_warm, wait_until

from per_dqn.experiment import cluster
from per_dqn.run.folder import RunFolder


def test_joblib_survives_a_job_that_kills_its_process():
    job = f"-m hydra/launcher=joblib hydra.launcher.n_jobs=2 {TINY} env=toys:OneState-v0"
    code, output = finish(
        start_warm(ROOT / "train.py", *job.split(), "+env_kwargs.fault=die,none", "run_dir=s")
    )
    dead, alive = (RunFolder(path) for path in sorted(Path("s").glob("00*")))
    assert code == 1, output
    assert "process died" in dead.failure_file.read_text()
    assert alive.read_summary()["steps"] == 300
    assert alive.read_settings().threads == 1


def test_the_optuna_example_searches_alpha_beta_and_the_learning_rate(cli):
    search = "--config-name search hydra/launcher=basic hydra.sweeper.n_trials=3 run_dir=search"
    code, _, err = cli(*f"{search} {TINY}".split())
    assert code == 0, err
    results = yaml.safe_load(Path("search/optimization_results.yaml").read_text())
    trials = [RunFolder(path) for path in Path("search").glob("00*")]
    best = max(trials, key=lambda trial: trial.read_summary()["final_return"])
    assert len({trial.read_settings().alpha for trial in trials}) == 3
    assert results["best_params"].keys() == {"alpha", "beta", "agent.lr"}
    assert "needs a new folder" in cli(*f"{search} {TINY}".split())[2]
    assert results["best_value"] == best.read_summary()["final_return"]


def test_the_slurm_example_composes():
    launcher = composer("slurm").app.compose([]).hydra.launcher
    assert launcher._target_.endswith("SlurmLauncher")
    assert launcher.max_num_timeout > 0


@posix_only
def test_a_preempted_submitit_job_is_requeued_and_resumes():
    job = f"{TINY} env=faulty:Slow-v0 steps=3000 backend=torch train.every=20 checkpoint.every=0"
    options = "hydra/launcher=submitit_local --seeds 1 --output out"
    process = start_warm(ROOT / "scripts/compare.py", *f"{job} {options}".split())
    folder = RunFolder("out/runs/000/seed-0")
    metrics = folder.metrics_file
    wait_until(lambda: metrics.exists() and "train/loss" in metrics.read_text(), process)
    children = psutil.Process(process.pid).children(recursive=True)
    [worker] = [child for child in children if "submitit.core._submit" in child.cmdline()]
    for number in signal.SIGTERM, signal.SIGUSR2:  # What Slurm sends.
        os.kill(worker.pid, number)
    code, output = finish(process)
    assert code == 0, output
    assert len(list(folder.path.glob("events.*"))) == 2  # One for each process.
    assert final_state(folder.path) == final_state(train(job).run_dir)
    with Path("out/results.csv").open() as file:
        assert [row["status"] for row in csv.DictReader(file)] == ["finished"]


@posix_only
@pytest.mark.parametrize("whom", ["the sweep", "one worker", "all"])
def test_a_signal_to_a_joblib_sweep_saves_every_run(whom):
    job = f"-m hydra/launcher=joblib hydra.launcher.n_jobs=3 {TINY} env=faulty:Slow-v0 steps=1e6"
    process = start_warm(ROOT / "train.py", *job.split(), "seed=0,1", "run_dir=s")
    folders = [RunFolder(f"s/00{seed}-seed={seed}") for seed in (0, 1)]
    tables = [folder.metrics_file for folder in folders]
    wait_until(lambda: all(t.exists() and "train/loss" in t.read_text() for t in tables), process)
    sweep = psutil.Process(process.pid)
    busy = [child for child in sweep.children() if child.children()]  # They have a watchdog.
    targets = {"the sweep": [sweep], "one worker": busy[:1], "all": [*sweep.children(), sweep]}
    number = signal.SIGINT if whom == "all" else signal.SIGTERM
    for target in targets[whom]:
        target.send_signal(number)
    code, output = finish(process)
    assert code in (128 + number, 128 + signal.SIGTERM), output
    assert [len(folder.checkpoints()) for folder in folders] == [1, 1]
    assert not psutil.wait_procs(busy, timeout=10)[1]


def test_slurm_is_asked_for_what_the_largest_run_needs():
    launcher = composer("slurm").app.compose([]).hydra.launcher
    small, atari = settings_for(TINY), settings_for("env=ALE/Pong-v5 replay.capacity=1e6")
    asked = [
        [int(line.partition("=")[2]) for line in cluster.fitted(launcher, runs)]
        for runs in ([small], [small, atari])
    ]
    assert asked[0] == [3, 60]
    assert 9 <= asked[1][0] <= 12  # A million frames are 7 GB.
    assert asked[1][1] > 200
