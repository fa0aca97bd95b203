"""Runs as each format stores them. `expected.json` holds what its own code made of them."""

import json
import shutil

import numpy as np
import pytest
from helpers import ROOT, events

import per_dqn
from per_dqn.run.archive import read_archive

FIXTURES = ROOT / "tests/fixtures"
STORED = sorted(path.parent for path in FIXTURES.glob("*/*/config.yaml"))


@pytest.mark.filterwarnings("ignore:this policy was trained with action_mask")
@pytest.mark.parametrize("source", STORED, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_a_stored_run_loads_evaluates_and_goes_on_as_it_would_have(source, cli):
    shutil.copytree(source, "run")
    expected = json.loads((source.parent / "expected.json").read_text())[source.name]
    policy = per_dqn.load_policy("run", "last")
    actions = [policy.act(obs) for obs in expected["obs"]]
    np.testing.assert_allclose(actions, expected["actions"], atol=1e-4)
    assert cli("run", "--episodes=1", command="evaluate")[0] == 0
    before = events("run")["train/loss"]
    summary = per_dqn.train(resume="run", steps=400).summary
    assert (summary["steps"], summary["updates"]) == (400, 175)
    assert summary["backend"] == json.loads((source / "summary.json").read_text())["backend"]
    assert events("run")["train/loss"][:-1] == before
    with read_archive(per_dqn.train(resume="run").run_dir / "policies/last.npz") as stored:
        norms = {name: np.linalg.norm(weights) for name, weights in stored["weights"].items()}
    # Other processors round differently.
    assert norms == pytest.approx(expected["norms_at_400"], rel=2e-3, abs=1e-4)
