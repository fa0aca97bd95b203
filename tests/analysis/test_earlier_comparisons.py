"""A comparison that an earlier release ran, under the defaults of its day."""

import shutil
from pathlib import Path

from helpers import ROOT

from per_dqn.analysis import report


def test_its_command_is_refused_with_one_that_reports_on_it(cli, monkeypatch):
    monkeypatch.setattr(report, "FIGURES", [])
    shutil.copytree(ROOT / "tests/fixtures/format-2/rainbow", "out/runs/000/seed-0")
    Path("out/report.html").write_text("the earlier report")
    code, _, err = cli("agent=rainbow", "--seeds=1", "--output=out", "--force", command="compare")
    assert (code, "holds a run with" in err) == (2, True)
    code, out, _ = cli(*err.partition("give only: ")[2].split(), command="compare")
    assert (code, "Failed" in out) == (0, False)
    assert "<table" in Path("out/report.html").read_text("utf-8")
