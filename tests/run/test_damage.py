"""What is damaged, inconsistent or someone else's is named, and never used silently."""

import csv
import shutil
import sys
from pathlib import Path

import pytest
from helpers import ROOT, TINY, edit_config, train
from tensorboard.backend.event_processing import data_provider, plugin_event_multiplexer
from tensorboard.context import RequestContext
from tensorboard.plugins.base_plugin import TBContext
from tensorboard.plugins.hparams.backend_context import Context

import per_dqn
from per_dqn.analysis.runs import Run, find_arms
from per_dqn.errors import SettingsError
from per_dqn.run.archive import read_entry
from per_dqn.run.folder import RunFolder

FORMAT_1 = ROOT / "tests/fixtures/format-1/dqn"
MINE = """
import pathlib, toys
pathlib.Path("imported").touch()
class Net(toys.PlainStack): pass
"""


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    return train("eval.every=100 backend=torch", run_dir=tmp_path_factory.mktemp("run")).run_dir


@pytest.fixture(params=["now", "format 1"])
def run(request, sound):
    return RunFolder(shutil.copytree(sound if request.param == "now" else FORMAT_1, "runs/a"))


def read(folder):
    return Run.read(folder, folder.read_settings())


def halve(path):
    lines = path.read_bytes().splitlines(keepends=True)
    path.write_bytes(b"".join(lines[: len(lines) // 2]))


@pytest.mark.parametrize("command", ["train", "evaluate"])
def test_an_edited_config_is_refused_by_key(run, command, cli):
    edit_config(run.path, agent=run.read_settings().as_dict()["agent"] | {"gamma": 0.5})
    arguments = [f"resume={run.path}", "steps=400"] if command == "train" else [run.path]
    code, _, err = cli(*arguments, command=command)
    assert code == 2
    assert "agent.gamma=0.5" in err


def test_a_table_that_lost_its_second_half_is_damaged(run):
    assert read(run).failure is None
    halve(run.metrics_file)
    assert "metrics.csv is missing or damaged" in read(run).failure


def test_and_stays_so_when_the_run_goes_on(run, cli):
    halve(run.metrics_file)
    code, _, err = cli(f"resume={run.path}", "steps=310")
    assert code == 0
    assert "metrics.csv is damaged" in err
    assert "damaged" in read(run).failure


def test_so_is_one_with_a_changed_number(sound):
    folder = RunFolder(shutil.copytree(sound, "run"))
    folder.metrics_file.write_bytes(folder.read_metrics().replace(b"return,", b"return,1", 1))
    assert "damaged" in read(folder).failure


def test_other_line_ends_are_no_damage(run, cli):
    area = read(run).area
    run.metrics_file.write_bytes(b"\xef\xbb\xbf" + run.read_metrics().replace(b"\n", b"\r\n"))
    assert read(run).area == area
    assert cli(f"resume={run.path}", "steps=310")[::2] == (0, "")
    assert read(run).failure is None


def test_broken_runs_are_listed_with_their_causes_and_the_rest_compared(sound, cli):
    causes = {
        "config.yaml": ("", "config.yaml is empty"),
        "failure.txt": ("", "failure.txt is empty"),
        "summary.json": ("[]", "summary.json is damaged"),
        "metrics.csv": ("", "metrics.csv is missing or damaged"),
        "config.yaml ": ("a: [", "not valid YAML"),
    }
    for seed, (name, (text, _)) in enumerate(causes.items(), 1):
        folder = train("eval.every=100 backend=torch", seed=seed, run_dir=f"runs/{seed}").run_dir
        (folder / name.strip()).write_text(text)
    Path("runs/2/summary.json").unlink()
    Path(shutil.copytree(sound, "runs/0"), "wandb").mkdir()
    Path("runs/0/wandb/config.yaml").write_text("another: tool")
    code, out, _ = cli("runs", "--output=out", command="compare")
    assert code == 1
    with open("out/results.csv", encoding="utf-8") as file:
        rows = {Path(row["run_dir"]).name: row for row in csv.DictReader(file)}
    assert rows.pop("0")["status"] == "finished"
    assert len(rows) == len(causes)
    for seed, (_, cause) in enumerate(causes.values(), 1):
        assert cause in rows[str(seed)]["failure"]
        assert cause in out


def test_a_sweep_goes_on_past_a_run_with_an_empty_config(cli):
    Path("sweep/000-seed=0").mkdir(parents=True)
    Path("sweep/000-seed=0/config.yaml").touch()
    code, out, err = cli("-m", *TINY.split(), "seed=0,1", "run_dir=sweep")
    assert code == 1
    assert "config.yaml is empty" in err
    assert "001-seed=1: final return" in out


def test_scores_under_other_evaluation_settings_are_not_compared(run, cli):
    before = run.read_summary()
    assert before["best_return"] > 3
    code, _, err = cli(f"resume={run.path}", "steps=310", "eval.max_steps=3")
    assert code == 0
    assert "eval.max_steps has changed" in err
    assert (run.read_summary()["best_return"], run.read_summary()["best_step"]) == (3, 310)
    assert read_entry(run.policy_file("best-before-310"), "step") == before["best_step"]
    assert "another eval.max_steps" in find_arms([run.path])[0][0].runs[0].failure


@pytest.fixture
def theirs(monkeypatch):
    """A run that holds its own code, with this process inside it."""
    Path("mine.py").write_text(MINE)
    with monkeypatch.context() as patch:
        patch.syspath_prepend(Path.cwd())
        train("network._target_=mine.Net backend=torch steps=10", run_dir="theirs")
        del sys.modules["mine"]
        per_dqn.load_policy("theirs")  # Code beside the folder needs no trust.
    del sys.modules["mine"]
    shutil.move("mine.py", "theirs")
    monkeypatch.chdir("theirs")
    monkeypatch.syspath_prepend(Path.cwd())
    yield
    sys.modules.pop("mine", None)


@pytest.mark.parametrize(
    ("command", "arguments"),
    [("train", "resume=. steps=20"), ("evaluate", ". --episodes=1"), ("export", ".")],
)
def test_a_command_imports_from_inside_a_run_only_on_trust(theirs, command, arguments, cli):
    code, _, err = cli(*arguments.split(), command=command)
    assert (code, Path("imported").exists()) == (2, False)
    assert "--trust" in err
    if command != "export":  # Which takes seconds.
        assert cli(*arguments.split(), "--trust", command=command)[0] == 0
        assert Path("imported").exists()


@pytest.mark.parametrize("function", ["load_policy", "train"])
def test_and_so_does_python(theirs, function):
    arguments = ["."] if function == "load_policy" else ["resume=../theirs", "steps=20"]
    with pytest.raises(SettingsError, match="trust=True"):
        getattr(per_dqn, function)(*arguments)
    assert not Path("imported").exists()
    getattr(per_dqn, function)(*arguments, trust=True)
    assert Path("imported").exists()


def test_tensorboard_has_a_column_for_every_agents_settings():
    train("steps=10 backend=torch", run_dir="runs/dqn")
    train("steps=10 backend=torch env=Pendulum-v1", run_dir="runs/sac")
    runs = plugin_event_multiplexer.EventMultiplexer().AddRunsFromDirectory("runs")
    runs.Reload()
    provider = data_provider.MultiplexerDataProvider(runs, "runs")
    tab, request = Context(TBContext(data_provider=provider)), RequestContext()
    stored, listed = (
        tab.hparams_metadata(request, ""),
        tab.hparams_from_data_provider(request, "", 0),
    )
    table = tab.experiment_from_metadata(request, "", True, stored, listed)
    assert {"agent.double", "agent.temperature"} <= {each.name for each in table.hparam_infos}
    assert "eval/return" in {each.name.tag for each in table.metric_infos}
