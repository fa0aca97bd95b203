"""A toy kernel, imported anew for each case as another run would."""

import errno
import importlib
import sys
from pathlib import Path

import pytest
from helpers import finish, start
from numba.core.codegen import JITCPUCodegen

from per_dqn import cache, jit

TOY = "from per_dqn.jit import kernel\nfrom toy_part import N\n@kernel\ndef f():\n    return N\n"


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Gives what the kernel returns when its constant is `value`, and whether it was cached."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    Path("cache").mkdir()
    monkeypatch.setattr(cache, "folder", lambda: tmp_path / "cache")
    Path("toy_kernel.py").write_text(TOY)

    def run(value):
        Path("toy_part.py").write_text(f"N = {value}")
        importlib.invalidate_caches()
        jit._digest_of_sources.cache_clear()
        kernel = importlib.import_module("toy_kernel").f
        result = kernel(), bool(kernel.stats.cache_hits)
        del sys.modules["toy_kernel"], sys.modules["toy_part"]
        return result

    return run


def files():
    return list(Path("cache").iterdir())


def test_an_edit_to_what_a_kernel_uses_recompiles_it(run):
    assert [run(1), run(1), run(2), run(2)] == [(1, False), (1, True), (2, False), (2, True)]


def test_a_full_disk_leaves_no_old_kernel_in_place_of_the_new(run, monkeypatch):
    def half_written(path, _content):
        path.touch()
        raise OSError(errno.ENOSPC, "No space left on device")

    run(1)
    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", half_written)
        assert run(2) == (2, False)
    assert len(files()) == 1
    assert run(2) == (2, False)


@pytest.mark.parametrize("damage", [lambda code: code[:-9], lambda code: code[:-9] + bytes(9)])
def test_a_damaged_file_is_replaced(run, damage):
    run(1)
    (path,) = files()
    path.write_bytes(damage(path.read_bytes()))
    assert [run(1), run(1)] == [(1, False), (1, True)]


def test_two_kinds_of_cpu_keep_their_own_code(run, monkeypatch):
    run(1)
    with monkeypatch.context() as patch:
        patch.setattr(JITCPUCodegen, "magic_tuple", lambda _: ("another", "cpu"))
        assert [run(1), run(1)] == [(1, False), (1, True)]
    assert run(1) == (1, True)


@pytest.mark.processes
def test_the_kernels_give_the_same_as_plain_python():
    code = """if True:
        import numpy as np
        from per_dqn.replay import *
        from per_dqn.replay.bit_storage import BitStorage
        for scheme in Proportional(), Rank(), ReaPER():
            buffer, batch = PrioritizedReplayBuffer(70, scheme, 0, storage=BitStorage()), None
            for i in range(90):
                obs = np.uint8(np.arange(9) == i % 9).reshape(1, 3, 3)
                buffer.add(obs, i, 0.0, obs, 1.0, episode=i // 9, episode_ends=i % 9 == 8)
                batch = buffer.sample(3, out=batch)
                buffer.update_priorities(batch.ids, np.sin(batch.action))
            print(batch.ids, batch.action, batch.obs.ravel(), batch.weights.round(3))
    """
    processes = [start("-c", code, NUMBA_DISABLE_JIT=off) for off in (0, 1)]
    compiled, plain = map(finish, processes)
    assert compiled == plain
    assert plain[0] == 0, plain[1]
