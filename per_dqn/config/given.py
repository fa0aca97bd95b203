"""What a program hands to `train` that no config can hold: callables and callbacks."""

import functools
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Given:
    """Each takes the place of what the settings name. Callbacks come on top of theirs."""

    env: Callable[..., Any] | None = None
    wrappers: Sequence[Any] | None = None  # A mapping among them is left to the settings.
    callbacks: Sequence[Any] = ()
    eval_env: Callable[..., Any] | None = None


NOTHING = Given()


def name_of(function: Callable[..., Any]) -> str:
    """`module.name` if another process can import the callable by that, and else `<name>`."""
    bare = function.func if isinstance(function, functools.partial) else function
    name, module = getattr(bare, "__name__", type(bare).__name__), getattr(bare, "__module__", "")
    if module != "__main__" and getattr(sys.modules.get(module), name, None) is function:
        return f"{module}.{name}"
    return f"<{name.strip('<>')}>"


def is_importable(name: str) -> bool:
    return not name.startswith("<")
