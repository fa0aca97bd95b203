"""Tells whether the Python that the kernels stand in for is still what they were written against.

`digests.json` lists those functions, by class or module. After an edit or a patch to one of them,
it runs as it is written. Once the kernels have followed the edit, run `scripts/renew_digests.py`.
"""

import contextlib
import hashlib
import inspect
import json
import linecache
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

FILE = Path(__file__).with_name("digests.json")
KNOWN: dict[str, dict[str, str]] = json.loads(FILE.read_text(encoding="utf-8"))


def first_edit(parts: Iterable[Any]) -> str | None:
    """Says which function of these objects and modules differs, if one does."""
    for part in parts:
        for name, known in KNOWN.get(key(part), {}).items():
            if digest(getattr(part, name, None)) != known:
                return f"{re.split('[.:]', key(part))[-1]}.{name} has been edited"
    return None


def key(part: Any) -> str:
    kind = type(part)
    return part.__name__ if inspect.ismodule(part) else f"{kind.__module__}:{kind.__qualname__}"


def digest(function: Any) -> str | None:
    """Of its source, apart from comments and blank lines. None if it is no plain function."""
    with contextlib.suppress(AttributeError):
        if getattr(function, "__globals__", {}).get("__package__") == "torch.utils":  # `no_grad()`
            function = function.__wrapped__
        code = function.__code__
        last = max(end or 0 for _, end, _, _ in code.co_positions())
        lines = linecache.getlines(code.co_filename, getattr(function, "__globals__", None))
        source = re.sub(r"\s*#.*", "", "".join(lines[code.co_firstlineno - 1 : last]))
        return hashlib.sha256(re.sub(r"\n+", "\n", source).encode()).hexdigest()[:8]
    return None
