"""The curves: TensorBoard events, and the same scalars in `metrics.csv`.

Both only ever grow, so a checkpoint records their lengths and a resumed run cuts them back to
those. That leaves one continuous curve for every reader, whatever it makes of purge markers.
"""

import contextlib
import csv
import os
import time
from collections.abc import Mapping
from typing import Any

import numpy as np
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard import summary as summaries

from per_dqn.config import Settings
from per_dqn.run.archive import writing
from per_dqn.run.folder import RunFolder

_EVENTS = "events.out.tfevents"


class Metrics:
    def __init__(self, folder: RunFolder, step: int, lengths: Mapping[str, int]) -> None:
        """Go on after `step`, from files of these lengths."""
        self._path = folder.path
        with writing(self._path):
            for path in self._files():
                if path.name in lengths:
                    os.truncate(path, min(lengths[path.name], path.stat().st_size))
                else:
                    path.unlink()
            self._table = folder.metrics_file.open("a", encoding="utf-8", newline="")
            self._rows = csv.writer(self._table, lineterminator="\n")
            # A new file, which sorts last: a running TensorBoard does not reread an old one.
            self._events = (self._path / f"{_EVENTS}.{time.time_ns()}.per-dqn").open("wb")
            if not self._table.tell():
                self._rows.writerow(["step", "seconds", "tag", "value"])
        self._records = RecordWriter(self._events)
        self._write(file_version="brain.Event:2")
        self._write(step=step + 1 if step else 0, session_log=SessionLog(status=SessionLog.START))

    def scalars(self, step: int, seconds: float, values: Mapping[str, float]) -> None:
        points = [Summary.Value(tag=tag, simple_value=value) for tag, value in values.items()]
        self._write(step=step, summary=Summary(value=points))
        rows = [(step, f"{seconds:.3f}", tag, f"{value:.9g}") for tag, value in values.items()]
        with writing(self._path):
            self._rows.writerows(rows)

    def histogram(self, step: int, tag: str, values: np.ndarray) -> None:
        self._write(step=step, summary=summaries.histogram(tag, values, bins=30))

    def hparams(self, settings: Settings, metric_tags: list[str]) -> None:
        flat = settings.by_key()
        plain = {k: v if isinstance(v, int | float) else str(v) for k, v in flat.items()}
        for summary in summaries.hparams(plain, dict.fromkeys(metric_tags, 0.0))[:2]:
            self._write(summary=summary)

    def flush(self) -> None:
        with writing(self._path):
            self._table.flush()
            self._events.flush()

    def lengths(self) -> dict[str, int]:
        self.flush()
        return {path.name: path.stat().st_size for path in self._files()}

    def close(self) -> None:
        for file in self._table, self._events:
            with contextlib.suppress(OSError):  # A full disk was reported when it was flushed.
                file.close()

    def _files(self) -> list[Any]:
        return [*self._path.glob(f"{_EVENTS}.*.per-dqn"), *self._path.glob("metrics.csv")]

    def _write(self, **fields: Any) -> None:
        with writing(self._path):
            self._records.write(Event(wall_time=time.time(), **fields).SerializeToString())
