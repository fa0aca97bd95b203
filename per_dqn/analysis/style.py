"""The look that all figures and pages share."""

import base64
import contextlib
import io
import warnings
from collections.abc import Iterator
from typing import Any

import jinja2
import matplotlib
import matplotlib.figure
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, MaxNLocator

_STYLE: Any = {
    "text.parse_math": False,  # Labels are the user's text, dollar signs included.
    "text.usetex": False,
    "font.size": 9,
    "figure.titlesize": "medium",
    "figure.constrained_layout.wspace": 0.05,
    "axes.titlesize": "medium",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.alpha": 0.25,
    "legend.frameon": False,
    "savefig.dpi": 200,
    "pdf.fonttype": 42,  # Many publishers refuse the default, Type 3.
}
# Okabe and Ito's colours, which colour-blind readers can tell apart. Grey is for a baseline.
COLORS = "#555555", "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000"


@contextlib.contextmanager
def styled() -> Iterator[None]:
    """Draw within this. It also serves as a decorator."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The tables have the full text.
        yield


class Figure(matplotlib.figure.Figure):
    """Keeps its style whenever it is saved, and shows in a notebook without pyplot."""

    @styled()
    def savefig(self, *arguments: Any, **options: Any) -> None:
        super().savefig(*arguments, **options)

    def as_bytes(self, kind: str, **options: Any) -> bytes:
        file = io.BytesIO()
        self.savefig(file, format=kind, **options)
        return file.getvalue()

    def _repr_png_(self) -> bytes:
        return self.as_bytes("png", dpi=110)


def new_figure(width: float, height: float) -> Figure:
    """In inches."""
    return Figure(figsize=(width, height), layout="constrained")


def color(number: int) -> str:
    return COLORS[number % len(COLORS)]


def label_steps(axes: Axes) -> None:
    axes.set_xlabel("Environment steps")
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))


def png_uri(image: Figure | bytes) -> str:
    png = image if isinstance(image, bytes) else image.as_bytes("png")
    return f"data:image/png;base64,{base64.b64encode(png).decode()}"


def render(template: str, **values: Any) -> str:
    """A template of this package, filled in. In a page, every value is escaped."""
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, ""),
        autoescape=jinja2.select_autoescape(),
        undefined=jinja2.StrictUndefined,
    )
    return templates.get_template(template).render(**values)
