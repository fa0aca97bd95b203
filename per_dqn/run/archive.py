"""Nested state in one `.npz` file: atomic, checksummed, versioned, streamed and free of pickles.

`state.json` holds the structure, and refers to the arrays by name. The zip's comment, which is
the file's last 64 bytes, is the SHA-256 of everything before it.
"""

import contextlib
import hashlib
import json
import os
import time
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from per_dqn.errors import RunError

FORMAT = 2

_DIGEST_BYTES = 64
_BLOCK_BYTES = 1 << 24
_REFERENCE = "$stored"


class DamagedError(RunError):
    """A file's contents are not what was written."""


def check_format(found: Any, path: Path) -> None:
    if not isinstance(found, int) or found > FORMAT:
        raise RunError(
            f"{path} has format {found}, and this per-dqn reads up to format {FORMAT}; upgrade it"
        )


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Explain a full disk, or any other refusal to write."""
    try:
        yield
    except OSError as error:
        raise RunError(f"could not write {path}: {error.strerror or error}") from error


@contextlib.contextmanager
def atomic_file(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` only once it is whole and on disk."""
    partial = path.with_name(path.name + ".partial")
    with writing(path):
        try:
            with partial.open("w+b") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            _replace(partial, path)
        finally:
            partial.unlink(missing_ok=True)


def _replace(source: Path, path: Path) -> None:
    """Windows refuses while a reader or a virus scanner has the file open, so wait for them."""
    for pause in 0.01, 0.1, 0.5, 1, 2, 4:
        with contextlib.suppress(PermissionError):
            return os.replace(source, path)
        time.sleep(pause)
    os.replace(source, path)


def write_archive(path: Path, state: Mapping[str, Any]) -> None:
    """Store dicts, lists, JSON scalars, arrays, tensors, and lists of equally long `bytes`."""
    with atomic_file(path) as file:
        with zipfile.ZipFile(file, "w") as archive:
            structure = _pack(state, archive)
            archive.writestr("state.json", json.dumps({"format": FORMAT, "state": structure}))
            archive.comment = bytes(_DIGEST_BYTES)
        digest = _digest(file)
        file.seek(-_DIGEST_BYTES, os.SEEK_END)
        file.write(digest)


@contextlib.contextmanager
def read_archive(path: Path) -> Iterator[dict[str, Any]]:
    """The verified state. Tensors come back as arrays.

    A list of arrays comes back as an iterable that reads them one at a time, within the block.
    """
    with path.open("rb") as file:
        try:
            archive = zipfile.ZipFile(file)
            contents = json.loads(archive.read("state.json"))
            found_format = contents["format"]
        except Exception as error:  # Damage can surface as almost any kind of exception.
            raise DamagedError(f"{path} is damaged ({error})") from error
        check_format(found_format, path)
        if _digest(file) != file.read():
            raise DamagedError(f"{path} is damaged (its checksum does not match)")
        yield _unpack(contents["state"], archive)


def read_entry(path: Path, key: str) -> Any:
    """One small part of the state, without reading the rest. None if it can't be had."""
    try:
        with zipfile.ZipFile(path) as archive:
            return _unpack(json.loads(archive.read("state.json"))["state"][key], archive)
    except Exception:  # Whoever reads the whole file reports the damage.
        return None


def _digest(file: IO[bytes]) -> bytes:
    remaining = file.seek(0, os.SEEK_END) - _DIGEST_BYTES
    file.seek(0)
    digest = hashlib.sha256()
    while remaining > 0 and (chunk := file.read(min(remaining, 1 << 20))):
        digest.update(chunk)
        remaining -= len(chunk)
    return digest.hexdigest().encode()


def _pack(value: Any, archive: zipfile.ZipFile) -> Any:
    if isinstance(value, Mapping):
        if _REFERENCE in value or not all(isinstance(key, str) for key in value):
            return {_REFERENCE: "pairs", "pairs": _pack([list(p) for p in value.items()], archive)}
        return {key: _pack(item, archive) for key, item in value.items()}
    if _is_array(value):
        return {_REFERENCE: "array", "name": _write_array(value, archive)}
    if not isinstance(value, list | tuple):
        return value.item() if isinstance(value, np.generic) else value
    if value and all(map(_is_array, value)):
        return {_REFERENCE: "arrays", "names": [_write_array(item, archive) for item in value]}
    if value and isinstance(value[0], bytes):
        count = max(1, _BLOCK_BYTES // len(value[0]))
        blocks = (b"".join(value[start : start + count]) for start in range(0, len(value), count))
        rows = (np.frombuffer(block, np.uint8).reshape(-1, len(value[0])) for block in blocks)
        return {_REFERENCE: "bytes", "names": [_write_array(block, archive) for block in rows]}
    return [_pack(item, archive) for item in value]


def _unpack(value: Any, archive: zipfile.ZipFile) -> Any:
    if isinstance(value, list):
        return [_unpack(item, archive) for item in value]
    if not isinstance(value, dict):
        return value
    match value.get(_REFERENCE):
        case "array":
            return _read_array(value["name"], archive)
        case "arrays":
            return _StoredArrays(value["names"], archive)
        case "bytes":
            blocks = _StoredArrays(value["names"], archive)
            return [row.tobytes() for block in blocks for row in block]
        case "pairs":
            return dict(_unpack(value["pairs"], archive))
    return {key: _unpack(item, archive) for key, item in value.items()}


class _StoredArrays:
    def __init__(self, names: list[str], archive: zipfile.ZipFile) -> None:
        self._names, self._archive = names, archive

    def __len__(self) -> int:
        return len(self._names)

    def __getitem__(self, index: int) -> np.ndarray:
        return _read_array(self._names[index], self._archive)

    def __iter__(self) -> Iterator[np.ndarray]:
        return (self[index] for index in range(len(self)))


def _is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) or hasattr(value, "detach")


def _write_array(value: Any, archive: zipfile.ZipFile) -> str:
    array = value if isinstance(value, np.ndarray) else value.detach().cpu().numpy()
    name = f"{len(archive.filelist)}.npy"
    with archive.open(name, "w", force_zip64=True) as entry:
        np.lib.format.write_array(entry, array, allow_pickle=False)
    return name


def _read_array(name: str, archive: zipfile.ZipFile) -> np.ndarray:
    with archive.open(name) as entry:
        return np.lib.format.read_array(entry, allow_pickle=False)
