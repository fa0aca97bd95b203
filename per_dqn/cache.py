"""Where compiled code is kept between runs: Numba's kernels, and the compiler's programs.

An entry is named by all that it depends on, so none is ever stale, and any may be deleted.
"""

import contextlib
import functools
import hashlib
import os
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path

import platformdirs

MOST_BYTES = 100_000_000
_DIGEST_BYTES = 32


@functools.cache
def folder() -> Path | None:
    """In the user's cache folder, or else a private one among the temporary files."""
    for path in _candidates():
        with contextlib.suppress(OSError):
            path.mkdir(0o700, parents=True, exist_ok=True)
            status = path.lstat()
            # Its entries are run as code, so nobody else may be able to put one there.
            others_write = status.st_mode & 0o22
            if not hasattr(os, "getuid") or (status.st_uid == os.getuid() and not others_write):
                tempfile.TemporaryFile(dir=path).close()
                return path
    return None


def read(name: str) -> bytes | None:
    """None if it is absent or damaged."""
    if not (place := folder()):
        return None
    try:
        stored = (place / name).read_bytes()
        os.utime(place / name)  # What is in use is the last to go.
    except OSError:
        return None
    digest, content = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
    return content if digest == hashlib.sha256(content).digest() else None


def write(name: str, content: bytes) -> None:
    """A full disk costs only the next run's time."""
    if not (place := folder()):
        return
    scratch = place / uuid.uuid4().hex
    with contextlib.suppress(OSError):
        try:
            scratch.write_bytes(hashlib.sha256(content).digest() + content)
            scratch.replace(place / name)
        finally:
            scratch.unlink(missing_ok=True)
        # Listing the folder is slow, so a process does it at first, and then now and again.
        _written[place] = _written.get(place, MOST_BYTES) + len(content)
        if _written[place] > MOST_BYTES // 20:
            _written[place] = 0
            _prune(place)


_written: dict[Path, int] = {}


def _prune(place: Path) -> None:
    """Delete what was used the longest ago."""
    entries = []
    for entry in os.scandir(place):
        with contextlib.suppress(OSError):  # Another process may be doing the same.
            entries.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
    kept = 0
    for _, size, path in sorted(entries, reverse=True):
        if (kept := kept + size) > MOST_BYTES * 0.9:
            Path(path).unlink(missing_ok=True)


def _candidates() -> Iterator[Path]:
    # For a user without a home, platformdirs raises, or in older versions gives "~".
    with contextlib.suppress(RuntimeError):
        if (own := platformdirs.user_cache_path("per-dqn") / "compiled").is_absolute():
            yield own
    with contextlib.suppress(OSError):
        yield Path(tempfile.gettempdir(), f"per-dqn-{os.getuid() if hasattr(os, 'getuid') else 0}")
