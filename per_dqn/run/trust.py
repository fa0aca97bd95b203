"""A run folder is data. Python files inside it are imported only when the user says so."""

import contextlib
import os
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

from per_dqn.errors import SettingsError

# A project's own folder may be the run's too, with its virtual environment inside.
_INSTALLED = [Path(sys.prefix).resolve(), Path(__file__).resolve().parents[1]]


@contextlib.contextmanager
def no_imports_from(run_dir: str | os.PathLike[str] | None, trust: bool) -> Iterator[None]:
    """Covers what the settings name, and what a library would import only if it were there."""
    if trust or run_dir is None:
        yield
        return
    finder = _Finder(Path(os.path.realpath(os.path.expanduser(run_dir))))
    sys.meta_path.insert(sys.meta_path.index(PathFinder), finder)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)


class _Finder:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._exempt = [path for path in _INSTALLED if not folder.is_relative_to(path)]

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target)
        if spec and spec.origin and self._holds(Path(spec.origin)):
            raise SettingsError(
                f"opening this run would import {spec.origin}, which lies inside its folder and "
                "can run any code; if you trust it, add --trust (from Python: trust=True)"
            )
        return None  # The next finder, which may be another run's, takes it from here.

    def _holds(self, file: Path) -> bool:
        places = file.resolve(), file.parent.resolve()  # The file itself may be a link.
        return any(
            place.is_relative_to(self._folder) and not any(map(place.is_relative_to, self._exempt))
            for place in places
        )
