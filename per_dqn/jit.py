"""How the project's Numba kernels are compiled and cached."""

import contextlib
import functools
import hashlib
import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from filelock import FileLock, Timeout
from llvmlite import ir
from numba.core import cgutils, event
from numba.extending import intrinsic

Function = TypeVar("Function", bound=Callable[..., Any])

# Kernels never allocate, so they can do without reference counts on array views.
_OPTIONS = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
# Sums may be reordered into vector lanes. The flags that assume finite values stay off.
_REORDER = {"reassoc", "contract", "nsz"}
_IMPORT = re.compile(r"^(?:from|import) (per_dqn[\w.]*)(?: import (\([^)]*|.*))?", re.MULTILINE)


def kernel(function: Function) -> Function:
    """Compile a function that Python calls, and keep the machine code on disk."""
    return _cached(function)


def unlocked(function: Function) -> Function:
    """The same, and other threads may run meanwhile."""
    return _cached(function, nogil=True)


def recorded(function: Function) -> Function:
    """The same for a function that only a fused `Program` calls."""
    return _cached(function, no_cpython_wrapper=True)


def _cached(function: Function, **options: bool) -> Function:
    compiled = numba.njit(**_OPTIONS, **options)(function)
    with contextlib.suppress(RuntimeError):  # No cache folder is writable.
        compiled.enable_caching()
        # Numba stamps its cache with the kernel's own file, and so misses edits to what it calls.
        compiled._cache._cache_file._source_stamp = _sources_digest(function.__code__.co_filename)
        # Before each load Numba would import its whole compiler, which takes most of a second.
        compiled._cache.load_overload = compiled._cache._load_overload
    return cast(Function, compiled)


@functools.cache
def _sources_digest(filename: str) -> str:
    """Of this file, and of every module of the package that it imports, however indirectly."""
    sources, waiting = {}, [Path(filename)]
    while waiting:
        if (path := waiting.pop()) not in sources:
            sources[path], imported = _read(path)
            waiting += imported
    return hashlib.sha256("".join(sources.values()).encode()).hexdigest()


@functools.cache
def _read(path: Path) -> tuple[str, list[Path]]:
    """A module's text, and the package's files that it imports."""
    text, imported = path.read_text(encoding="utf-8") if path.is_file() else "", []
    for module, names in _IMPORT.findall(text):
        base = Path(__file__).parents[1].joinpath(*module.split("."))
        inner = [base / f"{name}.py" for name in re.findall(r"\w+", names)] if base.is_dir() else []
        imported += [base.with_suffix(".py"), *inner]
        if not any(map(Path.is_file, inner)):
            imported.append(base / "__init__.py")
    return text, imported


def subroutine(function: Function) -> Function:
    """Compile a function that only kernels call."""
    return cast(Function, numba.njit(no_cpython_wrapper=True, **_OPTIONS)(function))


def vectorized(function: Function) -> Function:
    """A subroutine whose floating-point sums may run in any order."""
    compile_ = numba.njit(no_cpython_wrapper=True, fastmath=_REORDER, **_OPTIONS)
    return cast(Function, compile_(function))


@intrinsic
def prefetch(_typing: Any, array: Any, offset: Any) -> Any:
    """Start loading the cache line `offset` bytes into `array`. Harmless at any offset."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        data = context.make_array(signature.args[0])(context, builder, args[0]).data
        emit_prefetch(builder, builder.gep(builder.bitcast(data, cgutils.voidptr_t), [args[1]]))

    return numba.void(array, numba.int64), generate


@intrinsic
def copy_bytes(_typing: Any, target: Any, source: Any, count: Any) -> Any:
    """Copy between two addresses. Nothing checks them."""

    def generate(_context: Any, builder: Any, _signature: Any, args: Any) -> None:
        pointers = [builder.inttoptr(address, cgutils.voidptr_t) for address in args[:2]]
        cgutils.raw_memcpy(builder, *pointers, args[2], 1)

    return numba.void(numba.int64, numba.int64, numba.int64), generate


def emit_prefetch(builder: Any, address: Any) -> None:
    flag = ir.IntType(32)
    prototype = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, flag, flag, flag])
    hint = cgutils.get_or_insert_function(builder.module, prototype, "llvm.prefetch.p0")
    builder.call(hint, [builder.bitcast(address, cgutils.voidptr_t), flag(0), flag(3), flag(1)])


class _Announcer(event.Listener):
    def __init__(self, announce: Callable[[str], None]) -> None:
        self._announce = announce
        self._said = False

    def on_start(self, _event: event.Event) -> None:
        if not self._said:
            self._said = True
            self._announce("Compiling kernels. This happens once; they are cached for later runs.")

    def on_end(self, _event: event.Event) -> None:
        pass


class _TakeTurns(event.Listener):
    """Lets one process compile while its siblings wait, and then find the result in the cache."""

    def __init__(self) -> None:
        path = Path(tempfile.gettempdir()) / f"per-dqn-compile-{Path.home().name}.lock"
        self._lock = FileLock(path, timeout=60)

    def on_start(self, _event: event.Event) -> None:
        try:
            self._lock.acquire(poll_interval=0.02)
        except (Timeout, OSError):  # The lock only saves work, so go on without it.
            self._lock.timeout = 0

    def on_end(self, _event: event.Event) -> None:
        self._lock.release()


@contextlib.contextmanager
def shared_compilation(announce: Callable[[str], None]) -> Iterator[None]:
    """Within the block, say when kernels compile, and compile each in one process only."""
    with (
        event.install_listener("numba:compile", _Announcer(announce)),
        event.install_listener("numba:compiler_lock", _TakeTurns()),
    ):
        yield
