import errno
import itertools
import re
import shutil
import signal
from pathlib import Path
from zipfile import ZipFile

import psutil
import pytest
from helpers import ROOT, TINY, curves_of, edit_config, events, final_state, flip_a_byte, train
from processes import finish, fork, posix_only, start_warm, wait_until

import per_dqn
from per_dqn.run.folder import RunFolder
from per_dqn.training.collector import Collector
from per_dqn.training.evaluation import evaluate

SAVING = "checkpoint.every=101 eval.every=100"
# The job, and the step at which it is killed. Checkpoints fall in mid-round and mid-episode.
KILLS = [
    ("backend=fused num_envs=3", "writing"),
    ("backend=torch num_envs=3 replay=uniform", 260),
    ("backend=fused num_envs=3 replay=lap", 260),
    ("backend=fused replay.uniform_mix=0.3 replay.update_every=7 agent.hold_zipf=2", 260),
    ("backend=torch replay.uniform_mix=0.3 replay.update_every=7 replay=rank", "writing"),
    ("replay=relo network._target_=toys.Normalised", "writing"),
    ("replay=rank replay.capacity=60", 260),
    ("replay=reaper replay.capacity=60 num_envs=2", 260),
    ("seed=5", 90),  # Before the first checkpoint.
    ("env=LunarLander-v3 num_envs=2", "writing"),
    ("agent=rainbow", 260),
    ("env=tasks:Dials-v0 +env_kwargs.masked=true agent.branches=true num_envs=3", 260),
    (
        "env=tasks:Doors-v0 action_mask=true wrappers=[tasks.doubled] num_envs=3 env_workers=2",
        260,
    ),
    ("env=toys:Spaces-v0 +env_kwargs.obs=mixed eval.share_env=true checkpoint.every=102", 260),
    ("env=Pendulum-v1 agent=sac num_envs=2", 260),
    ("env=Pendulum-v1 agent=td3 replay=rank", "writing"),
    ("env=MinAtar/Breakout-v0", 260),
    ("env=ALE/Breakout-v5 network.conv=[[4,8,8]] threads=1 eval.every=0", 260),
]


def failing_in_mid_write(fail):
    """Stands in for `ZipFile.open`, and fails within the checkpoint of step 202."""
    usual = ZipFile.open

    def open_entry(archive, name, mode="r", **options):
        if mode == "w" and name == "3.npy" and "step-000000000202" in str(archive.filename):
            archive.fp.flush()
            fail()
        return usual(archive, name, mode, **options)

    return open_entry


def train_until_killed(job, moment):
    collect, kill = Collector.step, psutil.Process().kill

    def step(collector, step):
        if step == moment:
            kill()
        collect(collector, step)

    Collector.step = step
    if moment == "writing":
        ZipFile.open = failing_in_mid_write(kill)
    train(job, run_dir="run")


@pytest.mark.processes
@pytest.mark.parametrize(("job", "moment"), KILLS)
def test_a_killed_run_resumes_bit_for_bit(job, moment):
    job = f"{SAVING} {job}"
    whole = train(job)
    code, output = finish(fork(train_until_killed, job, moment))
    assert code != 0
    assert "Traceback" not in output
    assert bool(list(Path("run").glob("checkpoints/*partial"))) == (moment == "writing")
    resumed = per_dqn.train(resume="run", quiet=True)
    assert final_state("run") == final_state(whole.run_dir)
    assert curves_of("run") == curves_of(whole.run_dir)
    assert (resumed.final_return, resumed.best_return) == (whole.final_return, whole.best_return)
    assert len(list(Path("run/checkpoints").iterdir())) == 2


@pytest.mark.processes
@posix_only
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_prints_the_way_back(number, cli):
    job = "steps=1e9 eval.every=0 log.every=100 checkpoint.every=0"
    process = start_warm(ROOT / "train.py", *job.split(), "run_dir=my run")
    metrics = Path("my run/metrics.csv")
    wait_until(lambda: metrics.exists() and "train/loss" in metrics.read_text(), process)
    code, _, err = cli("resume=my run")
    assert (code, err) == (1, f"error: {Path('my run').absolute()} is in use by another process\n")
    process.send_signal(number)
    code, output = finish(process)
    assert code == 128 + number
    assert f"Saved at step {final_state('my run')['step']:,}" in output
    assert re.search(r"train.py resume='.*my run'", output)
    assert "Traceback" not in output


@pytest.mark.parametrize("evaluation", [1, 3])
def test_ctrl_c_breaks_off_an_evaluation_and_resuming_makes_up_for_it(
    evaluation, monkeypatch, request
):
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    count = itertools.count(1)

    def interrupted(*arguments):
        if next(count) == evaluation:
            signal.raise_signal(signal.SIGINT)
        return evaluate(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr("per_dqn.training.evaluator.evaluate", interrupted)
        with pytest.raises(KeyboardInterrupt):
            train(SAVING, run_dir="run")
    assert len(events("run").get("eval/return", [])) == evaluation - 1
    per_dqn.train(resume="run")
    assert curves_of("run") == curves_of(train(SAVING).run_dir)


@pytest.mark.processes
def test_a_thousand_steps_and_a_thousand_more_in_a_new_process():
    whole = train("steps=2000")
    train("steps=1000 train.horizon=2000", run_dir="halves")
    code, output = finish(start_warm(ROOT / "train.py", "resume=halves", "steps=2e3"))
    assert code == 0, output
    assert final_state("halves") == final_state(whole.run_dir)
    for tag in "train/epsilon", "replay/beta":
        assert events("halves")[tag] == events(whole.run_dir)[tag]


def test_extending_stretches_the_schedules_and_can_change_the_backend(cli):
    train("backend=fused beta=0.4", run_dir="run")
    code, out, _ = cli("resume=run", "steps=600", "backend=torch", "env=CartPole-v1", "agent=dqn")
    assert code == 0
    assert "schedules for beta, epsilon and the learning rate stretch" in out
    beta = dict(events("run")["replay/beta"])
    assert [beta[300], beta[400], beta[600]] == pytest.approx([1, 0.8, 1])
    summary = RunFolder("run").read_summary()
    assert (summary["backend"], summary["updates"]) == ("torch", 110)


def test_a_finished_run_says_so(cli):
    train(run_dir="run")
    code, out, _ = cli("resume=run")
    assert code == 0
    assert "already finished" in out


def test_a_run_killed_just_before_its_summary_gets_one():
    run = train(run_dir="run")
    Path("run/summary.json").unlink()
    assert per_dqn.train(resume="run").summary == run.summary


@pytest.mark.parametrize(
    "override", ["alpha=0.1", "steps=100", "replay=rank", "agent.lr=1", "+env_kwargs.g=1", "nope=1"]
)
def test_an_override_that_cannot_apply_is_refused(cli, override):
    train(run_dir="run")
    before = Path("run/config.yaml").read_text()
    code, _, err = cli("resume=run", override)
    assert code == 2
    assert override.lstrip("+").split("=")[0] in err
    assert Path("run/config.yaml").read_text() == before


def test_a_damaged_checkpoint_gives_way_to_the_previous_one(cli):
    expected = train(f"{SAVING} steps=400")
    train(f"{SAVING} train.horizon=400", run_dir="run")
    flip_a_byte(RunFolder("run").checkpoints()[-1])
    code, out, err = cli("resume=run", "steps=400")
    assert code == 0
    assert "warning" in err
    assert "damaged" in err
    assert "from step 202" in out
    assert final_state("run") == final_state(expected.run_dir)
    assert curves_of("run") == curves_of(expected.run_dir)


def test_with_no_sound_checkpoint_nothing_is_touched(cli):
    train(SAVING, run_dir="run")
    for path in RunFolder("run").checkpoints():
        flip_a_byte(path)
    before = {path: path.read_bytes() for path in Path("run").rglob("*.*") if path.name != ".lock"}
    code, _, err = cli("resume=run", "steps=400")
    assert code == 1
    assert "no sound checkpoint" in err
    assert {path: path.read_bytes() for path in before} == before


def test_a_run_whose_checkpoints_were_deleted_is_not_overwritten(cli):
    run = train(run_dir="run")
    shutil.rmtree("run/checkpoints")
    code, _, err = cli("resume=run", "steps=400")
    assert code == 1
    assert "lost its checkpoints" in err
    assert RunFolder("run").read_summary() == run.summary


def test_a_mistyped_extension_can_be_taken_back():
    edit_config(train(run_dir="run").run_dir, steps=10**9)
    Path("run/summary.json").unlink()
    assert per_dqn.train(resume="run", steps=400).summary["steps"] == 400


def test_a_full_disk_leaves_the_last_good_checkpoint(cli, monkeypatch):
    def fill_up():
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(ZipFile, "open", failing_in_mid_write(fill_up))
        code, _, err = cli(*f"{TINY} {SAVING} run_dir=run".split())
    assert code == 1
    assert err.endswith("No space left on device\n")
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["step-000000000101.npz"]
    assert final_state(per_dqn.train(resume="run").run_dir) == final_state(train(SAVING).run_dir)


def test_an_environment_that_cannot_be_restored_starts_anew(cli):
    train("env=toys:Unseedable-v0", run_dir="run")
    code, _, err = cli("resume=run", "steps=400")
    assert code == 0
    assert "starts a new episode" in err
    assert events("run")["train/episode_return"][-1] == (370, 70)


def test_a_run_from_a_gpu_goes_on_without_one(cli):
    edit_config(train(run_dir="run").run_dir, device="cuda:99")
    code, _, err = cli("resume=run", "steps=400")
    assert code == 0
    assert "device=cuda:99" in err


def test_a_newer_run_is_refused_by_name(cli):
    edit_config(train(run_dir="run").run_dir, format=99, future_key=1)
    code, _, err = cli("resume=run")
    assert code == 1
    assert "format 99" in err


def test_a_stored_config_cannot_call_a_function(cli):
    network = {"_target_": "os.mkdir", "hidden": [], "dueling": False, "conv": None}
    edit_config(train(run_dir="run").run_dir, network=network)
    for name in "checkpoints", "policies":  # They would give the edit away.
        shutil.rmtree(f"run/{name}")
    Path("run/summary.json").unlink()
    code, _, err = cli("resume=run", "steps=400", "--trust")
    assert code == 2
    assert "must be a class" in err
