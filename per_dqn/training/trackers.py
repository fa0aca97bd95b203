"""Weights & Biases and MLflow. Each keeps its run's id in the folder, for resuming."""

import os
import re
import time
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from per_dqn.errors import import_extra
from per_dqn.training.callbacks import Callback

_PROJECT = "per-dqn"


class WandB(Callback):
    def __init__(self) -> None:
        self._wandb = import_extra("wandb", "wandb", "tracker=wandb")

    def on_start(self, run_dir: Path, settings: Mapping[str, Any]) -> None:
        id_file = run_dir / "wandb-id.txt"
        if not id_file.is_file():
            id_file.write_text(uuid.uuid4().hex, encoding="utf-8")
        self._run = self._wandb.init(
            project=os.environ.get("WANDB_PROJECT", _PROJECT),
            name=os.environ.get("WANDB_NAME", run_dir.absolute().name),
            dir=run_dir,
            id=id_file.read_text(encoding="utf-8"),
            resume="allow",
            reinit="create_new",  # The caller may have a run of their own.
        )
        self._run.config.update(dict(settings), allow_val_change=True)
        # Its own step may never fall, and ours does when a run goes back to a checkpoint.
        self._run.define_metric("*", step_metric="step")

    def on_scalars(self, step: int, scalars: dict[str, float]) -> None:
        self._run.log({**scalars, "step": step})

    def on_end(self, summary: Mapping[str, Any] | None) -> None:
        self._run.summary.update(_numbers(summary))
        self._run.finish(exit_code=0 if summary else 1)


class MLflow(Callback):
    def __init__(self) -> None:
        self._mlflow = import_extra("mlflow", "mlflow", "tracker=mlflow")
        self._points: list[Any] = []

    def on_start(self, run_dir: Path, settings: Mapping[str, Any]) -> None:
        id_file = run_dir / "mlflow-id.txt"
        self._client = client = self._mlflow.MlflowClient(self._store())
        try:
            self._id = client.get_run(id_file.read_text(encoding="utf-8")).info.run_id
            client.update_run(self._id, "RUNNING")
        except (FileNotFoundError, self._mlflow.MlflowException):  # New, or new to this store.
            name = os.environ.get("MLFLOW_EXPERIMENT_NAME", _PROJECT)
            known = client.get_experiment_by_name(name)
            experiment = known.experiment_id if known else client.create_experiment(name)
            self._id = client.create_run(experiment, run_name=run_dir.absolute().name).info.run_id
            id_file.write_text(self._id, encoding="utf-8")
            entity = self._mlflow.entities.Param
            params = [entity(_as_key(key), str(value)) for key, value in settings.items()]
            client.log_batch(self._id, params=params)

    def on_scalars(self, step: int, scalars: dict[str, float]) -> None:
        now, entity = int(time.time() * 1000), self._mlflow.entities.Metric
        self._points += [entity(_as_key(tag), value, now, step) for tag, value in scalars.items()]

    def on_log(self, step: int, scalars: dict[str, float]) -> None:
        self._send()

    def on_end(self, summary: Mapping[str, Any] | None) -> None:
        self.on_scalars(summary["steps"] if summary else 0, _numbers(summary))
        self._send()
        self._client.set_terminated(self._id, "FINISHED" if summary else "KILLED")

    def _send(self) -> None:
        points, self._points = self._points, []
        self._client.log_batch(self._id, metrics=points)

    def _store(self) -> str | None:
        """The user's own, or else a database beside the runs."""
        if self._mlflow.is_tracking_uri_set():
            return None
        Path("runs").mkdir(exist_ok=True)
        return f"sqlite:///{Path('runs/mlflow.db').absolute().as_posix()}"


TRACKERS: dict[str, type[Callback]] = {"wandb": WandB, "mlflow": MLflow}


def _numbers(summary: Mapping[str, Any] | None) -> dict[str, float]:
    return {key: value for key, value in (summary or {}).items() if isinstance(value, int | float)}


def _as_key(text: str) -> str:
    return re.sub(r"[^\w./ -]", "_", text)
