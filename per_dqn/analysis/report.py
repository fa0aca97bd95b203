"""A comparison as text, as a page and as a table of runs."""

import base64
import csv
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
import matplotlib

from per_dqn.analysis.comparison import HEADER, Comparison
from per_dqn.analysis.figures import STYLE, figures
from per_dqn.analysis.runs import Run
from per_dqn.run.folder import safe_name

METHOD = (
    "Figures are interquartile means over seeds, with 95% bootstrap intervals. The verdict rests "
    "on the area under the curve, which is the mean evaluation return over training. The "
    "difference is the mean over seeds of the arm's area less the baseline's, with a 95% t "
    "interval, widened for the number of arms; a verdict needs it to leave out 0. Inconclusive "
    "does not mean equal."
)
_COLUMNS = (
    *("env", "arm", "seed", "status", "final_return", "best_return", "area_under_curve"),
    *("steps_to_threshold", "stayed_solved", "steps", "seconds", "failure", "run_dir"),
)


def as_text(comparisons: Sequence[Comparison]) -> str:
    lines = []
    for comparison in comparisons:
        table = [HEADER, *comparison.rows]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines += ["", comparison.env]
        lines += ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
        lines += comparison.notes
    return "\n".join([*lines, "", METHOD])


def write(comparisons: Sequence[Comparison], output: Path, unreadable: Mapping[Path, str]) -> None:
    output.mkdir(parents=True, exist_ok=True)
    _write_csv(comparisons, output / "results.csv", unreadable)
    sections = []
    for number, comparison in enumerate(comparisons):
        prefix = f"{number}-{safe_name(comparison.env)}-" if len(comparisons) > 1 else ""
        images = []
        with matplotlib.rc_context(STYLE), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")  # The table has the full label.
            for name, caption, figure in figures(comparison):
                path = output / f"{prefix}{name}.png"
                figure.savefig(path)
                images.append((caption, base64.b64encode(path.read_bytes()).decode()))
        sections.append((comparison, images))
    templates = jinja2.Environment(loader=jinja2.PackageLoader(__package__, ""), autoescape=True)
    page = templates.get_template("report.html").render(
        sections=sections, header=HEADER, method=METHOD
    )
    (output / "report.html").write_text(page, encoding="utf-8")


def _write_csv(
    comparisons: Sequence[Comparison], path: Path, unreadable: Mapping[Path, str]
) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, _COLUMNS, extrasaction="ignore")
        writer.writeheader()
        for comparison in comparisons:
            for arm in comparison.arms:
                for run in arm.runs:
                    row = {
                        "env": comparison.env,
                        "arm": arm.label,
                        **_row(run, comparison.threshold),
                    }
                    writer.writerow({key: _inert(value) for key, value in row.items()})
        for folder, cause in unreadable.items():
            row = {"status": "failed", "failure": cause, "run_dir": str(folder)}
            writer.writerow({key: _inert(value) for key, value in row.items()})


def _row(run: Run, threshold: float | None) -> dict[str, Any]:
    row = {"seed": run.settings.seed, "run_dir": str(run.path)}
    if run.failure:
        return row | {"status": "failed", "failure": run.failure}
    row = run.summary | row | {"status": "finished", "area_under_curve": run.area}
    if threshold is not None:
        row["steps_to_threshold"] = run.steps_to(threshold)
        row["stayed_solved"] = run.stayed_solved(threshold)
    return row


def _inert(value: Any) -> Any:
    """A spreadsheet would run text such as `+env_kwargs.g=1` as a formula."""
    risky = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if risky else value
