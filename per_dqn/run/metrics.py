"""The curves: TensorBoard events, and the same scalars in `metrics.csv`.

Both only ever grow, so a checkpoint records their lengths and a resumed run cuts them back to
those. That leaves one continuous curve for every reader, whatever it makes of purge markers.
"""

import contextlib
import csv
import io
import os
import time
import zlib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard import summary as summaries

from per_dqn.config import Settings
from per_dqn.run.archive import atomic_file, writing
from per_dqn.run.folder import RunFolder

_EVENTS = "events.out.tfevents"


class Metrics:
    """Points wait in memory until `flush`, which can be repeated after a full disk."""

    def __init__(
        self, folder: RunFolder, step: int, state: Mapping[str, Any], warn: Callable[[str], None]
    ) -> None:
        """Go on after `step`, from what `state_dict` gave then."""
        self._folder, lengths = folder, state.get("log_lengths", {})
        with writing(folder.path):
            for path in folder.path.glob(f"{_EVENTS}.*.per-dqn"):
                _cut(path, lengths.get(path.name, 0))
            length = self._sound_rows(state, warn)
            self._table = _Log(folder.metrics_file, length)
            # A new file, which sorts last: a running TensorBoard does not reread an old one.
            self._events = _Log(folder.path / f"{_EVENTS}.{time.time_ns()}.per-dqn", 0)
        self._records = RecordWriter(self._events)
        if not length:
            self._write_rows([("step", "seconds", "tag", "value")])
        self._write(file_version="brain.Event:2")
        self._write(step=step + 1 if step else 0, session_log=SessionLog(status=SessionLog.START))

    def scalars(self, step: int, seconds: float, values: Mapping[str, float]) -> None:
        points = [Summary.Value(tag=tag, simple_value=value) for tag, value in values.items()]
        self._write(step=step, summary=Summary(value=points))
        rows = [(step, f"{seconds:.3f}", tag, f"{value:.9g}") for tag, value in values.items()]
        self._write_rows(rows)

    def histogram(self, step: int, tag: str, values: np.ndarray) -> None:
        self._write(step=step, summary=summaries.histogram(tag, values, bins=30))

    def hparams(self, settings: Settings) -> None:
        """The values alone. TensorBoard would take one run's list of columns for all runs."""
        flat = settings.by_key()
        plain = {k: v if isinstance(v, int | float) else str(v) for k, v in flat.items()}
        self._write(summary=summaries.hparams(plain, {})[1])

    def flush(self) -> None:
        with writing(self._folder.path):
            self._table.flush()
            self._events.flush()

    def state_dict(self) -> dict[str, Any]:
        self.flush()
        files = [*self._folder.path.glob(f"{_EVENTS}.*.per-dqn"), self._folder.metrics_file]
        lengths = {path.name: path.stat().st_size for path in files if path.exists()}
        return {"log_lengths": lengths, "log_crc": self.crc}

    def close(self) -> None:
        for log in self._table, self._events:
            log.close()

    def _sound_rows(self, state: Mapping[str, Any], warn: Callable[[str], None]) -> int:
        """Cut the table back, and give its length.

        `crc` is that of all that was ever written, so a table that has lost rows never matches it.
        """
        path = self._folder.metrics_file
        length = state.get("log_lengths", {}).get(path.name, 0)
        rows = self._folder.read_metrics()[:length] if path.exists() else b""
        self.crc: int = state.get("log_crc", zlib.crc32(rows.ljust(length)))
        if self.crc != zlib.crc32(rows):
            warn(f"{path} is damaged; training goes on, but a comparison will leave this run out")
            rows = rows[: rows.rfind(b"\n") + 1]
        if rows and not path.read_bytes().startswith(rows):
            with atomic_file(path) as file:
                file.write(rows)
        return len(rows)

    def _write_rows(self, rows: Iterable[Iterable[Any]]) -> None:
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows(rows)
        self._table.write(data := text.getvalue().encode())
        self.crc = zlib.crc32(data, self.crc)

    def _write(self, **fields: Any) -> None:
        self._records.write(Event(wall_time=time.time(), **fields).SerializeToString())


class _Log:
    """A file that grows from `length` on. What the disk did not take stays waiting."""

    def __init__(self, path: Path, length: int) -> None:
        self._file = path.open("ab", buffering=0)
        self._file.truncate(length)
        self._waiting = bytearray()

    def write(self, data: bytes) -> None:
        self._waiting += data

    def flush(self) -> None:
        while self._waiting:
            del self._waiting[: self._file.write(self._waiting)]

    def close(self) -> None:
        with contextlib.suppress(OSError), self._file:  # A full disk was reported already.
            self.flush()


def _cut(path: Path, length: int) -> None:
    os.truncate(path, min(length, path.stat().st_size))
    if not length:
        with contextlib.suppress(PermissionError):  # On Windows, TensorBoard may hold it open.
            path.unlink()
