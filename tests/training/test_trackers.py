"""Against the real libraries, with nothing leaving the machine."""

import json
import sys
from pathlib import Path

import pytest
from helpers import events, train

import per_dqn


def test_mlflow_on_sqlite_gets_one_run_across_a_resume(monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    import mlflow

    run = per_dqn.train(resume=train("tracker=mlflow alpha=0.3"), steps=400)
    client = mlflow.MlflowClient(f"sqlite:///{Path('runs/mlflow.db').absolute()}")
    [stored] = client.search_runs([client.get_experiment_by_name("per-dqn").experiment_id])
    assert (stored.info.status, stored.info.run_name) == ("FINISHED", run.run_dir.name)
    assert stored.data.params["alpha"] == "0.3"
    for tag in "replay/beta", "eval/return", "train/episode_return":
        history = {m.step: m.value for m in client.get_metric_history(stored.info.run_id, tag)}
        assert history == pytest.approx(dict(events(run.run_dir)[tag]))


def test_wandb_offline_gets_the_settings_and_the_curves(monkeypatch, tmp_path, request):
    for name in "CACHE_DIR", "CONFIG_DIR", "DATA_DIR":
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    import wandb
    from wandb.proto.wandb_internal_pb2 import Record

    request.addfinalizer(wandb.teardown)
    run = train("tracker=wandb alpha=0.3")
    wandb.teardown()
    [path] = run.run_dir.glob("wandb/offline-*/*.wandb")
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
