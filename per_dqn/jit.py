"""How the project's Numba kernels are compiled and cached.

A kernel may use code and constants from its own folder and from this file, and from nowhere else.
"""

import contextlib
import ctypes
import functools
import hashlib
import pickle
import sys
import tempfile
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from filelock import FileLock, Timeout
from llvmlite import ir
from numba.core import caching, cgutils, event, serialize
from numba.extending import intrinsic

Function = TypeVar("Function", bound=Callable[..., Any])

# Kernels never allocate, so they can do without reference counts on array views.
_OPTIONS = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}


def kernel(function: Function) -> Function:
    """Compile a function that Python calls, and keep the machine code on disk."""
    compiled = numba.njit(**_OPTIONS)(function)
    with contextlib.suppress(RuntimeError):  # No cache folder is writable.
        compiled._cache = _Cache(function)
    return cast(Function, compiled)


class _Cache(caching.FunctionCache):
    """Keeps each compiled version in one file, named by all that its machine code depends on.

    Numba's own cache has an index of numbered files, which a failed write or a second kind of CPU
    can leave pointing at the wrong code, and it misses edits to what a kernel calls.
    """

    def __init__(self, function: Any) -> None:
        super().__init__(function)
        self._kernel = f"{function.__module__}.{function.__name__}"
        self._sources = _digest_of_sources(Path(function.__code__.co_filename).parent)

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            stored = self._path(signature, context.codegen()).read_bytes()
        except OSError:
            return None
        checksum, code = stored[:32], stored[32:]
        whole = checksum == hashlib.sha256(code).digest()
        return self._impl.rebuild(context, pickle.loads(code)) if whole else None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        path, code = self._path(signature, compiled.codegen), serialize.dumps(compiled._reduce())
        scratch = path.with_suffix(f".{uuid.uuid4().hex}")
        with contextlib.suppress(OSError):  # A full disk costs only the next run's time.
            try:
                scratch.write_bytes(hashlib.sha256(code).digest() + code)
                scratch.replace(path)
            finally:
                scratch.unlink(missing_ok=True)
            for other in path.parent.glob(f"{self._kernel}-*.kernel"):
                if self._sources not in other.name:
                    other.unlink()

    def _path(self, signature: Any, codegen: Any) -> Path:
        target = signature, codegen.magic_tuple(), numba.__version__, sys.version
        version = hashlib.sha256(repr(target).encode()).hexdigest()[:16]
        return Path(self.cache_path, f"{self._kernel}-{self._sources}-{version}.kernel")


@functools.cache
def _digest_of_sources(folder: Path) -> str:
    paths = Path(__file__), *sorted(folder.glob("[!.]*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, paths))).hexdigest()[:16]


def subroutine(function: Function) -> Function:
    """Compile a function that only kernels call."""
    return cast(Function, numba.njit(no_cpython_wrapper=True, **_OPTIONS)(function))


@intrinsic
def prefetch(_typing: Any, array: Any, offset: Any) -> Any:
    """Start loading the cache line `offset` bytes into `array`. Harmless at any offset."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        data = context.make_array(signature.args[0])(context, builder, args[0]).data
        address = builder.gep(builder.bitcast(data, cgutils.voidptr_t), [args[1]])
        flag = ir.IntType(32)
        prototype = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, flag, flag, flag])
        hint = cgutils.get_or_insert_function(builder.module, prototype, "llvm.prefetch.p0")
        builder.call(hint, [address, flag(0), flag(3), flag(1)])

    return numba.void(array, numba.int64), generate


@intrinsic
def copy_bytes(_typing: Any, target: Any, source: Any, count: Any) -> Any:
    """Copy between two addresses. Nothing checks them."""

    def generate(_context: Any, builder: Any, _signature: Any, args: Any) -> None:
        pointers = [builder.inttoptr(address, cgutils.voidptr_t) for address in args[:2]]
        cgutils.raw_memcpy(builder, *pointers, args[2], 1)

    return numba.void(numba.int64, numba.int64, numba.int64), generate


@intrinsic
def call_for_float(_typing: Any, function: Any, pointer: Any) -> Any:
    """Call the C function `double f(void *)` at an address."""

    def generate(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        prototype = ir.FunctionType(ir.DoubleType(), [cgutils.voidptr_t])
        argument = builder.inttoptr(args[1], cgutils.voidptr_t)
        return builder.call(builder.inttoptr(args[0], prototype.as_pointer()), [argument])

    return numba.float64(numba.int64, numba.int64), generate


if numba.config.DISABLE_JIT:  # Kernels then run as plain Python, which can't call intrinsics.

    def prefetch(array: Any, offset: Any) -> None:
        pass

    def copy_bytes(target: Any, source: Any, count: Any) -> None:
        ctypes.memmove(int(target), int(source), int(count))

    def call_for_float(function: Any, pointer: Any) -> float:
        return ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_void_p)(function)(pointer)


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
