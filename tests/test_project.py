"""The wheel and the paper's experiment."""

import os
import shutil
import subprocess
import sys
import tomllib
import venv
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, TINY, finish, posix_only, start

NOBODY = """
import os
import pwd

pwd.getpwuid = lambda number: {}[number]
for name in "HOME", "USER", "LOGNAME", "XDG_CACHE_HOME", "XDG_DATA_HOME":
    os.environ.pop(name, None)
"""


@pytest.mark.processes
@posix_only
def test_the_wheel_trains_for_a_user_with_no_home_and_nowhere_to_write_beside_it(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for name in "per_dqn", "configs":
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in "pyproject.toml", "README.md":
        shutil.copy(ROOT / name, source)
    install = (
        "-m pip install --quiet --no-deps --no-index --no-build-isolation --no-compile --target"
    )
    subprocess.run([sys.executable, *install.split(), site, source], check=True)
    assert (site / "per_dqn/analysis/report.html").is_file()
    for init in site.rglob("__init__.py"):
        (init.parent / "__pycache__").touch()  # Unlike a permission, this stops root as well.
    Path("toy.py").write_text(
        "import gymnasium, per_dqn\n"
        "print(per_dqn.__file__)\n"
        "gymnasium.register('Mine-v0', gymnasium.spec('CartPole-v1').entry_point)\n"
    )
    job = f"{TINY} env=toy:Mine-v0 backend=torch".split()
    (site / "sitecustomize.py").write_text(NOBODY)
    (temporary := tmp_path / "temporary").mkdir()
    for compiles in True, False:
        process = start(site / "bin/per-dqn", *job, PYTHONPATH=site, TMPDIR=temporary)
        code, output = finish(process)
        assert code == 0, output
        assert str(site) in output
        assert output.count(f"Compiling kernels. Later runs find them in {temporary}") == compiles
    assert len(list(Path("runs").glob("*/summary.json"))) == 2
    assert not Path("~").exists()


@pytest.mark.processes
def test_a_torch_that_is_there_stays_and_otherwise_the_tested_one_comes(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    import make

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert "torch>=2.11" in project["dependencies"]
    commands = []
    monkeypatch.setattr(make, "call", lambda *command: commands.append(command[-1]))
    venv.create(tmp_path / "venv", symlinks=os.name == "posix")
    make.set_up(tmp_path / "venv", "")
    next(tmp_path.glob("venv/**/site-packages")).joinpath("torch.py").touch()
    make.set_up(tmp_path / "venv", "dev")
    assert commands == ["torch==2.13.0", ".", ".[dev]"]


def test_blind_cliffwalk(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    import blind_cliffwalk as walk

    rows = walk.transitions(3)
    assert (len(rows), rows[:, 2].sum()) == (2**4 - 2, 1)
    np.testing.assert_allclose(walk.true_values(3), [[4 / 9, 0], [0, 2 / 3], [1, 0]])
    medians = {
        scheme: np.median([walk.updates_needed("tabular", scheme, 9, seed) for seed in range(3)])
        for scheme in walk.SCHEMES
    }
    assert medians["uniform"] > 3 * max(medians["proportional"], medians["rank"])
