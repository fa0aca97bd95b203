import csv
import re
import sys
from pathlib import Path

import gymnasium as gym
import pytest
from helpers import TINY, train

import per_dqn
from per_dqn.analysis import report
from per_dqn.analysis.grouping import find_arms
from per_dqn.errors import RunError, SettingsError
from per_dqn.run.folder import RunFolder

pytestmark = pytest.mark.extras

HERE = "hydra/launcher=basic", *TINY.split()
SHOP = """
import gymnasium as gym, toys
gym.register("Edited-v0", lambda api_key=None: gym.make("toys:OneState-v0"))
"""


@pytest.fixture(autouse=True)
def _without_figures(monkeypatch):
    monkeypatch.setattr(report, "FIGURES", [])  # They are slow, and test_report.py has them.


@pytest.fixture
def compare(cli):
    return lambda *arguments: cli(*HERE, *arguments, command="compare")


def rows(folder, sheet="results"):
    with Path(folder, f"{sheet}.csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_a_comparison_gives_verdicts_and_picks_up_where_it_stopped(compare):
    job = "env=toys:Spaces-v0 agent.gamma=0 agent.lr=0,0.02 eval.every=100 seed=10"
    arguments = *job.split(), "train.every=2", "--seeds=5", "--output=out"
    code, out, _ = compare(*arguments)
    assert code == 0
    assert re.search(r"agent.lr=0 +5 .* baseline +baseline", out)
    assert re.search(r"agent.lr=0.02 +5 .*\d +better", out)
    first = rows("out")
    assert [(row["agent.lr"], int(row["seed"])) for row in first] == [
        (rate, seed) for rate in ("0", "0.02") for seed in range(10, 15)
    ]

    kept, broken = (RunFolder(row["run_dir"]).summary_file for row in first[:2])
    written = kept.stat().st_mtime_ns
    broken.unlink()
    assert compare(*arguments)[0] == 0
    assert (kept.stat().st_mtime_ns, rows("out")) == (written, first)
    code, _, err = compare(*arguments, "alpha=0.1")
    assert code == 2
    assert "holds a run with alpha=1.0" in err


def test_each_arm_is_tuned_alike_and_its_winner_runs_on_other_seeds():
    options = {"seeds": 2, "tune_seeds": 1, "seed": 1_000_000, "output": "out", "quiet": True}
    found = per_dqn.compare(
        *(*HERE, "agent.gamma=0", "eval.every=100"),
        env=lambda: gym.make("toys:Spaces-v0"),
        replay=["uniform", "proportional"],
        tune={"agent.lr": [0, 0.02]},
        **options,
    )
    trials = found.tuning
    assert trials["agent.lr"].tolist() == [0, 0.02] * 2
    assert trials["chosen"].tolist() == [False, True] * 2
    assert set(trials["seeds"]) == {"1000002"}
    assert found.results["seed"].tolist() == [1_000_000, 1_000_001] * 2
    for folder in found.results["run_dir"]:
        assert RunFolder(folder).read_settings().agent.lr == 0.02
    assert "(agent.lr=0.02)" in Path("out/summary.tex").read_text()
    # A report on the folder must not pool the tuning runs with these.
    assert [len(arm.runs) for arm in find_arms([Path("out")]).arms] == [2, 2]


def test_a_candidate_that_fails_loses_and_an_arm_needs_one_that_does_not():
    class Fails(per_dqn.Callback):
        def on_start(self, run_dir, settings):
            if settings["agent.lr"] > 0.5:
                raise ValueError("too fast,\nsays a second line")

    def tuned(rates):
        options = {"seeds": 1, "tune_seeds": 1, "callbacks": [Fails()], "quiet": True}
        return per_dqn.compare(*HERE, "steps=60", tune=f"agent.lr={rates}", **options)

    found = tuned("1,0.1")
    assert (found.summary["agent.lr"].item(), found.failed) == (0.1, 0)
    assert re.search("candidate agent.lr=1 failed.*too fast", repr(found))
    with pytest.raises(RunError, match=r"every candidate .* too fast"):
        tuned("1,2")


def test_arms_that_cannot_differ_are_trained_once(compare):
    code, out, _ = compare("alpha=0,0.6", "beta=0.4,1", "--seeds=1", "--output=out")
    assert code == 0
    assert "beta does nothing at alpha=0." in out
    assert out.count("does nothing") == 1
    assert len(list(Path("out").rglob("summary.json"))) == 3
    assert rows("out", "summary")[1]["verdict_by_steps"] == "identical"


def test_an_edited_environment_gets_new_runs_and_no_secret_is_written(compare, monkeypatch):
    Path("edited.py").write_text(SHOP)
    monkeypatch.setitem(sys.modules, "edited", None)
    del sys.modules["edited"]
    job = "env=edited:Edited-v0", "steps=60", "+env_kwargs.api_key=hunter2hunter2", "--seeds=1"
    code, out, err = compare(*job)
    assert code == 0
    [folder] = Path("runs").iterdir()
    written = [
        str(path).encode() + path.read_bytes() for path in folder.rglob("*.*") if path.is_file()
    ]
    assert b"hunter2" not in b"".join([*written, (out + err).encode()])

    Path("edited.py").write_text(f"{SHOP}PRICE = 2\n")
    code, _, err = compare(*job, f"--output={folder}")
    assert code == 2
    assert "edited.py has changed" in err
    assert compare(*job)[0] == 0
    assert len(list(Path("runs").iterdir())) == 2


def test_failed_runs_are_reported(compare):
    arms = "+env_kwargs.fault=none,raise"
    code, out, _ = compare("env=toys:OneState-v0", arms, "--seeds=1", "--output=<b>out")
    assert code == 1
    assert "0 of 1" in out
    assert "ZeroDivisionError: the user's own bug" in out
    assert "<b>" not in Path("<b>out/report.html").read_text()
    assert [row["status"] for row in rows("<b>out")] == ["finished", "failed"]


def test_existing_folders_are_grouped_by_their_settings_and_their_files_stay(cli):
    for seed in range(2):
        train(seed=seed, steps=60, replay="uniform", run_dir=f"b/{seed}")
    train(steps=60, alpha=0.3, run_dir="a/low")
    train(steps=60, alpha=0.9, run_dir="a/more")
    arguments = "b", "a", "b/0", "--output=."
    Path("results.csv").write_text("mine")
    code, _, err = cli(*arguments, command="compare")
    assert (code, Path("results.csv").read_text(), Path("report.html").exists()) == (
        2,
        "mine",
        False,
    )
    assert "--force" in err

    code, out, _ = cli(*arguments, "--force", command="compare")
    assert code == 0
    assert "add seeds" in out
    labels = ["replay=uniform", "replay=smoothed alpha=0.3", "replay=smoothed alpha=0.9"]
    assert [row["arm"] for row in rows(".")] == [labels[0], *labels]
    assert [row["alpha"] for row in rows(".", "summary")][1:] == ["0.3", "0.9"]
    assert cli(*arguments, "--threshold=20", command="compare")[0] == 0
    assert cli("a", "--output=.", command="compare")[0] == 2  # Another comparison.


def test_runs_from_different_lambdas_are_different_arms():
    def made_with(limit, seed):
        return train(env=lambda: gym.make("CartPole-v1", max_episode_steps=limit), seed=seed)

    runs = [made_with(5, 0), made_with(5, 1), made_with(6, 0)]
    summary = per_dqn.compare(runs, quiet=True).summary
    assert summary[["runs", "final_return"]].values.tolist() == [[2, 5], [1, 6]]

    for run in runs:  # As they are stored by a release that took no digests.
        RunFolder(run.run_dir).write_summary(run.summary | {"sources": {}})
    with pytest.raises(SettingsError, match="<lambda> may stand for two things"):
        per_dqn.compare(runs)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("alpha=0,6", "alpha"),
        ("--seeds=0", "at least 1"),
        ("--threshold=nan", "must be a number"),
        ("run_dir=x", "use --output"),
        ("nowhere", "not both"),
        ("--output=paper.PDF", "name a folder"),
        ("steps=100,150", "never be evaluated at the same step"),
        ("eval.max_steps=10,20", "can't be compared"),
        ("--tune=agent.lr=0.1", "leaves no choice"),
        ("--tune=agent.lr", "KEY=VALUE"),
        ("--tune=agent.lr=0.1,-1", "agent.lr"),
        ("--tune=seed=1,2", "can't be tuned"),
        ("alpha=0,1 --tune=alpha=0.2,0.4", "second time"),
        ("--tune=alpha=0,1 --tune-seeds=1e4", "10,000 jobs"),
    ],
)
def test_a_bad_comparison_is_refused_before_any_run(compare, arguments, cause):
    code, _, err = compare(*arguments.split())
    assert (code, err.count("\n")) == (2, 1)
    assert cause in err
    assert not list(Path().iterdir())


def test_keywords_that_cannot_form_arms_are_refused():
    for keywords, cause in [
        ({"alpha": []}, "needs a list of values"),
        ({"env": [gym.make, gym.make]}, "numbers and text only"),
        ({"agent": {"lr": 0.1}, "tune": {"agent.lr": [0.1, 0.2]}}, "given twice"),
        ({"alpha": [0, 1], "seeds": 2.5}, "whole number"),
    ]:
        with pytest.raises(SettingsError, match=cause):
            per_dqn.compare(**keywords)


def test_a_job_that_never_started_is_in_a_later_report(cli):
    cli("-m", *TINY.split(), "env=toys:OneState-v0", "+env_kwargs.fault=raise", "run_dir=sweep")
    code, out, _ = cli("sweep", "--output=out", command="compare")
    assert code == 1
    assert "the user's own bug" in out


def test_the_default_launcher_takes_its_options(cli):
    arguments = *TINY.split(), "hydra.launcher.n_jobs=1", "--seeds=1", "--output=out"
    assert cli(*arguments, command="compare")[0] == 0
    assert rows("out")[0]["status"] == "finished"


def test_a_run_has_its_curves_as_a_table_and_a_plot():
    run = train("eval.every=100")
    for each in run, per_dqn.load_run(run.run_dir):
        evaluations = each.curves.dropna(subset="eval/return")
        assert evaluations["step"].tolist() == [100, 200, 300]
        assert evaluations["eval/return"].iloc[-1] == each.final_return
    assert run.plot().axes[0].lines[1].get_ydata().tolist() == evaluations["eval/return"].tolist()
    assert run.plot("train/loss")._repr_png_().startswith(b"\x89PNG")
    with pytest.raises(RunError, match=r"no curve loss; it has .*train/loss"):
        run.plot("loss")

    RunFolder(run.run_dir).summary_file.unlink()
    unfinished = per_dqn.load_run(run)
    assert unfinished.curves.equals(run.curves)
    assert "unfinished" in repr(unfinished)
