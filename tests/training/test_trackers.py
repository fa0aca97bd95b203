"""Against the real libraries, with nothing leaving the machine."""

import itertools
import json
import shutil
import sys
from pathlib import Path
from unittest import mock

import pytest
from helpers import events, train

import per_dqn

pytestmark = pytest.mark.extras


@pytest.fixture
def mlflow(monkeypatch, tmp_path_factory):
    """A client of the default store. Making a database takes seconds, so the tests copy one."""
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    from mlflow import MlflowClient

    empty = tmp_path_factory.getbasetemp() / "mlflow.db"
    MlflowClient(f"sqlite:///{empty}").search_experiments()
    Path("runs").mkdir()
    return MlflowClient(f"sqlite:///{Path(shutil.copy(empty, 'runs')).absolute()}")


def only_run(client, experiment):
    [stored] = client.search_runs([client.get_experiment_by_name(experiment).experiment_id])
    return stored


def test_mlflow_gets_one_whole_run_across_a_resume_and_a_failed_write(mlflow, monkeypatch, capsys):
    log_batch, calls = type(mlflow).log_batch, itertools.count()

    def failing_once(*arguments, **options):
        if next(calls) == 2:
            raise ConnectionError("the server is restarting")
        log_batch(*arguments, **options)

    monkeypatch.setattr(type(mlflow), "log_batch", failing_once)
    run = per_dqn.train(resume=train("tracker=mlflow alpha=0.3"), steps=400)
    assert capsys.readouterr().err.count("tracker=mlflow failed (the server is restarting)") == 1
    stored = only_run(mlflow, "per-dqn")
    assert (stored.info.status, stored.info.run_name) == ("FINISHED", run.run_dir.name)
    assert (stored.data.params["alpha"], stored.data.tags["steps"]) == ("0.3", "400")
    for tag in "replay/beta", "eval/return", "train/episode_return":
        history = {m.step: m.value for m in mlflow.get_metric_history(stored.info.run_id, tag)}
        assert history == pytest.approx(dict(events(run.run_dir)[tag]))


def test_mlflows_experiment_may_be_deleted_raced_for_or_named_by_id(mlflow, monkeypatch):
    mlflow.delete_experiment(mlflow.create_experiment("per-dqn"))
    create = type(mlflow).create_experiment
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", mine := mlflow.create_experiment("mine"))
    train("tracker=mlflow steps=10")
    assert only_run(mlflow, "mine").info.experiment_id == mine
    monkeypatch.delenv("MLFLOW_EXPERIMENT_ID")
    monkeypatch.setattr(type(mlflow), "create_experiment", lambda *a: create(*a) and create(*a))
    train("tracker=mlflow steps=10")
    assert only_run(mlflow, "per-dqn+").info.status == "FINISHED"


@pytest.mark.parametrize("broken", ["init", "log", "finish"])
def test_a_run_finishes_whatever_becomes_of_wandb(broken, monkeypatch, capsys):
    wandb = mock.MagicMock()
    getattr(wandb if broken == "init" else wandb.init(), broken).side_effect = BrokenPipeError
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    assert train("tracker=wandb").summary["steps"] == 300
    assert capsys.readouterr().err.count("training goes on") == 1


@pytest.mark.processes
def test_wandb_offline_gets_the_settings_and_the_curves(monkeypatch, tmp_path, request):
    for name in "CACHE_DIR", "CONFIG_DIR", "DATA_DIR":
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_RUN_ID", "chosen")
    monkeypatch.setenv("WANDB_DIR", str(tmp_path))
    monkeypatch.setattr(sys, "argv", ["train.py", "+env_kwargs.api_key=hunter2-hunter2"])
    import wandb
    from wandb.proto.wandb_internal_pb2 import Record

    request.addfinalizer(wandb.teardown)
    run = train(f"tracker=wandb alpha=0.3 env=tasks:Recording-v0 {sys.argv[1]}")
    wandb.teardown()
    [path] = tmp_path.glob("wandb/offline-*/run-chosen.wandb")
    assert not [f for f in tmp_path.rglob("*") if f.is_file() and b"hunter2" in f.read_bytes()]
    records = [Record.FromString(data) for data in leveldb_records(path.read_bytes())]

    def values(items):
        return {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}

    assert values(item for each in records for item in each.config.update)["alpha"] == 0.3
    rows = [values(each.history.item) for each in records]
    for tag in "replay/beta", "eval/return", "train/episode_return":
        history = {row["step"]: row[tag] for row in rows if tag in row}
        assert history == pytest.approx(dict(events(run.run_dir)[tag]))


def leveldb_records(data):
    """Blocks of 32 KiB hold fragments, each behind a checksum, a length and a type."""
    at, record = 7, b""
    while at + 7 <= len(data):
        if (left := -at % 32768) < 7:
            at += left
        length, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        record += data[at + 7 : at + 7 + length]
        at += 7 + length
        if kind in (1, 4):  # A whole record, or a record's last fragment.
            yield record
            record = b""


@pytest.mark.parametrize("name", ["wandb", "mlflow"])
def test_a_missing_tracker_gives_the_install_command(cli, monkeypatch, name):
    monkeypatch.setitem(sys.modules, name, None)
    code, _, err = cli(f"tracker={name}")
    assert (code, f"pip install 'per-dqn[{name}]'" in err) == (2, True)
    assert not list(Path().iterdir())
