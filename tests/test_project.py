"""The wheel, the docs' examples and the paper's experiment."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, TINY, finish, start, train


def test_the_wheel_trains_in_an_empty_folder_with_nowhere_to_write_beside_it(tmp_path):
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
    code, output = finish(
        start(site / "bin/per-dqn", *job, PYTHONPATH=site, XDG_CACHE_HOME=tmp_path / "cache")
    )
    assert code == 0, output
    assert str(site) in output
    assert output.count("Compiling kernels") == 1
    assert len(list(Path("runs").glob("*/summary.json"))) == 1


def python_blocks(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def test_the_plain_pytorch_loop_in_the_docs_learns():
    names = {}
    exec(python_blocks("docs/replay.md")[0], names)
    assert np.mean(names["returns"][-10:]) > 2 * np.mean(names["returns"][:10])


def test_the_scheme_and_network_in_the_docs_plug_in(monkeypatch):
    blocks = python_blocks("docs/replay.md")[1], python_blocks("docs/configuration.md")[0]
    Path("mine.py").write_text("\n".join(blocks))
    monkeypatch.syspath_prepend(Path.cwd())
    run = train(
        "replay._target_=mine.Recent +replay.window=20 "
        "network._target_=mine.TanhNet +network.width=8"
    )
    assert run.summary["updates"] == 125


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


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *ROOT.glob("docs/*.md")], ids=lambda p: p.name
)
def test_links_in_the_docs_lead_somewhere(page):
    targets = re.findall(r"\]\(([^)#:]+)[)#]", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
