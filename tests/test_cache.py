import os
import shutil
import tempfile
from pathlib import Path

import pytest
from helpers import ROOT, finish, posix_only, start

from per_dqn import cache
from per_dqn.fused import machine


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setattr("platformdirs.user_cache_path", lambda name: tmp_path / "home")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(cache, "folder", cache.folder.__wrapped__)
    return tmp_path / "home"


def test_an_entry_is_named_by_content_and_cpu_and_its_damage_only_costs_time(monkeypatch):
    assert machine.cached("a", lambda name: b"first") == b"first"
    assert machine.cached("a", lambda name: b"second") == b"first"
    (entry,) = cache.folder().iterdir()
    entry.write_bytes(entry.read_bytes()[:-1])
    assert machine.cached("a", lambda name: b"again") == b"again"
    assert machine.cached("b", lambda name: b"other text") == b"other text"
    monkeypatch.setattr(machine, "_CPU", "another")
    assert machine.cached("a", lambda name: b"other CPU") == b"other CPU"


def test_it_stays_within_its_bound_and_keeps_what_is_in_use(monkeypatch):
    monkeypatch.setattr(cache, "MOST_BYTES", 20_000)
    cache.write("used", b"often")
    for number in range(200):
        cache.write(str(number), bytes(400))
        os.utime(cache.folder() / str(number), (number, number))
        assert cache.read("used") == b"often"
        assert sum(path.stat().st_size for path in cache.folder().iterdir()) <= 20_000
    assert (cache.read("0"), cache.read("199")) == (None, bytes(400))


@posix_only
def test_without_a_home_it_is_temporary_unless_others_could_write_there(home):
    home.touch()  # Unlike a permission, this stops root as well.
    cache.write("a", b"kept")
    place = cache.folder()
    assert (place.parent, cache.read("a")) == (home.parent, b"kept")
    place.chmod(0o777)
    assert (cache.folder(), cache.read("a")) == (None, None)
    assert machine.cached("a", lambda name: b"made anew") == b"made anew"


@pytest.mark.processes
@posix_only
def test_an_editors_lock_file_among_the_sources_is_ignored():
    shutil.copytree(ROOT / "per_dqn", "per_dqn")
    for folder in Path("per_dqn").glob("*/"):
        (folder / ".#operations.py").symlink_to("nobody@nowhere.123")
    draw = "b = r.PrioritizedReplayBuffer(1, r.Uniform()); b.add(0, 0, 0, 0, 0); b.sample(1)"
    code = f"import per_dqn.fused as f, per_dqn.replay as r; {draw}; print(f.__file__)"
    status, output = finish(start("-c", code, PYTHONPATH="."))
    assert (status, str(ROOT) in output) == (0, False), output
