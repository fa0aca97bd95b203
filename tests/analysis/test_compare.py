import csv
import re
from pathlib import Path

import pytest
from helpers import TINY, train

from per_dqn.run.folder import RunFolder


@pytest.fixture
def compare(cli):
    def run(*arguments):
        return cli("hydra/launcher=basic", *TINY.split(), *arguments, command="compare")

    return run


def rows(folder):
    with Path(folder, "results.csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_a_comparison_gives_verdicts_and_picks_up_where_it_stopped(compare):
    job = "env=toys:Spaces-v0 agent.gamma=0 agent.lr=0,0.02 eval.every=100 seed=10"
    arguments = *job.split(), "--seeds=6", "--output=out"
    code, out, _ = compare(*arguments)
    assert code == 0
    assert re.search(r"agent.lr=0 +6 .* baseline\n", out)
    assert re.search(r"agent.lr=0.02 +6 .* better\n", out)
    first = rows("out")
    assert [int(row["seed"]) for row in first] == 2 * list(range(10, 16))
    page = Path("out/report.html").read_text()
    assert page.count('src="data:image/png') == len(list(Path("out").glob("*.png"))) == 3
    assert "http" not in re.sub("base64,[^>]*", "", page)

    kept, broken = (RunFolder(row["run_dir"]).summary_file for row in first[:2])
    written = kept.stat().st_mtime_ns
    broken.unlink()
    assert compare(*arguments)[0] == 0
    assert (kept.stat().st_mtime_ns, rows("out")) == (written, first)
    code, _, err = compare(*arguments, "alpha=0.1")
    assert code == 2
    assert "holds a run with alpha=0.6" in err


def test_failed_runs_are_reported_and_users_text_stays_text(compare):
    hostile = r"<script>$\\nope$</script>"
    arms = f"+env_kwargs.fault='{hostile}',raise"
    code, out, _ = compare("env=toys:OneState-v0", arms, "--seeds=2", "--output=<b>out")
    assert code == 1
    assert "0 of 2" in out
    assert "ZeroDivisionError: the user's own bug" in out
    page = Path("<b>out/report.html").read_text()
    assert "<script>" not in page
    assert "<b>" not in page
    assert "&lt;script&gt;" in page
    found = rows("<b>out")
    assert [row["status"] for row in found] == ["finished", "finished", "failed", "failed"]
    assert found[2]["arm"] == "'+env_kwargs.fault=raise"


def test_existing_folders_are_grouped_by_their_settings(cli):
    for seed in range(2):
        train(seed=seed, replay="uniform", run_dir=f"b/{seed}")
        train(seed=seed, alpha=0.3, run_dir=f"a/low-{seed}")
        train(seed=seed, alpha=0.9, run_dir=f"a/more-{seed}")
    code, out, _ = cli("b", "a", "b/0", "--output=out", command="compare")
    assert code == 0
    assert "add seeds" in out
    labels = ["replay=uniform", "replay=proportional alpha=0.3", "replay=proportional alpha=0.9"]
    assert [row["arm"] for row in rows("out")] == [label for label in labels for _ in range(2)]


@pytest.mark.parametrize("arguments", [["alpha=0,6"], ["--seeds=0"], ["run_dir=x"], ["nowhere"]])
def test_a_bad_comparison_is_refused_before_any_run(compare, arguments):
    code, _, err = compare(*arguments)
    assert (code, err.count("\n")) == (2, 1)
    assert not list(Path().iterdir())


def test_a_job_that_never_started_is_in_a_later_report(cli):
    cli("-m", *TINY.split(), "backend=fused", "replay=proportional,relo", "run_dir=sweep")
    code, out, _ = cli("sweep", "--output=out", command="compare")
    assert code == 1
    assert "backend=fused can't run this job" in out


def test_the_default_launcher_takes_its_options(cli):
    arguments = *TINY.split(), "hydra.launcher.n_jobs=1", "--seeds=1", "--output=out"
    assert cli(*arguments, command="compare")[0] == 0
    assert rows("out")[0]["status"] == "finished"
