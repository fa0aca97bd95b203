"""From LLVM's text to machine code, through a cache that is named by that text and by the CPU."""

import contextlib
import functools
import hashlib
import os
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from per_dqn import cache

llvm.initialize_native_target()
llvm.initialize_native_asmprinter()

# Numba's variables restrict both compilers alike.
_CPU = os.environ.get("NUMBA_CPU_NAME") or llvm.get_host_cpu_name()
_FEATURES = os.environ.get("NUMBA_CPU_FEATURES", "")
if "NUMBA_CPU_NAME" not in os.environ and not _FEATURES:
    with contextlib.suppress(RuntimeError):  # LLVM can't ask every system; the name then decides.
        _FEATURES = llvm.get_host_cpu_features().flatten()
_TRIPLE = llvm.get_process_triple()

IS_X86 = _TRIPLE.startswith("x86_64")
LANES = 16 if "+avx512f" in _FEATURES else 8 if IS_X86 else 4  # Floats in a register.
ACCUMULATORS = 12 if LANES == 8 else 16  # Registers for sums. The operands need the others.
NAME = "@function"  # What each text calls the function that it defines.

_addresses: dict[str, int] = {}


def load(texts: Sequence[str]) -> list[int]:
    """The address of each text's function."""
    names = [_name(text) for text in texts]
    pairs = zip(names, texts, strict=True)
    missing = {name: text for name, text in pairs if name not in _addresses}
    for text in missing.values():
        code = cached(text, functools.partial(_compile, text))
        _engine().add_object_file(llvm.ObjectFileRef.from_data(code))
    _engine().finalize_object()
    _addresses.update({name: _engine().get_function_address(name) for name in missing})
    return [_addresses[name] for name in names]


def _machine() -> Any:
    return llvm.Target.from_triple(_TRIPLE).create_target_machine(
        cpu=_CPU, features=_FEATURES, opt=2, reloc="static" if IS_X86 else "default", jit=True
    )


_compiler = functools.cache(_machine)


@functools.cache
def _engine() -> Any:
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine())


def cached(description: str, make: Callable[[str], bytes]) -> bytes:
    """What `make` gives for the description's name on this CPU."""
    name = _name(description)
    if stored := cache.read(name):
        return zlib.decompress(stored)
    cache.write(name, zlib.compress(made := make(name), 1))
    return made


def _name(description: str) -> str:
    target = f"{llvmlite.__version__} {_TRIPLE} {_CPU} {_FEATURES}"
    return "f" + hashlib.sha256(f"{target} {description}".encode()).hexdigest()[:40]


def _compile(text: str, name: str) -> bytes:
    module = llvm.parse_assembly(text.replace(NAME, f"@{name}"))
    module.triple, module.data_layout = _TRIPLE, str(_compiler().target_data)
    return _compiler().emit_object(module)
