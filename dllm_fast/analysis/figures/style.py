"""The style of all figures. Series differ in marker and dash as well as in colour, for print."""

import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from dllm_fast.formats.tables import printable

PLACEMENT = "Placement p (examples before the query)"
HEAT = "cividis"  # lightness rises with the value, with any colour vision and in grey
# Matches a PNG or a PDF whose metadata say that `Chart.render` made it.
SIGNATURE = rb"\x89PNG.*?Software\x00dllm-fast|%PDF.*?/Creator \(dllm-fast\)"

# Okabe and Ito's colours. The three lengths are coprime, so 105 series in a row all differ.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#000000", "#CC79A7", "#E69F00", "#56B4E9")
_MARKERS = ("o", "s", "^", "D", "v")
_DASHES = ("-", "--", ":")
_METHODS = ("Auto-ICL", "Vanilla", "Prefix", "Oracle", "Best static", "Random")
_SETTINGS = {
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.formatter.useoffset": False,
    "axes.titlesize": "medium",
    "figure.titlesize": 11,  # not bold: a second font is slow to embed in a PDF
    "legend.fontsize": "small",
    "legend.frameon": False,
    "legend.handlelength": 3,
    "lines.markersize": 5,
    "pdf.fonttype": 42,  # journals refuse Type 3
    "savefig.dpi": 150,
    "text.parse_math": False,  # a "$" in a file's or a model's name is text
}


@dataclass(frozen=True)
class Chart:
    name: str  # any text; the file's name is made from it
    caption: str
    figure: Figure  # from `canvas`, which keeps the title as the figure's label

    def render(self, fmt: str) -> bytes:
        out = io.BytesIO()
        field = "Creator" if fmt == "pdf" else "Software"
        self.figure.savefig(out, format=fmt, metadata={field: "dllm-fast"})
        self.figure.set_layout_engine("none")  # laid out once, for every format
        return out.getvalue()


@contextmanager
def house_style() -> Iterator[None]:
    """Apply our matplotlib style while charts are built and rendered, then restore the user's."""
    with matplotlib.style.context(["default", _SETTINGS]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the caption has the same text
        yield


def canvas(title: str, subject: str, width: float = 7, height: float = 4) -> Figure:
    """Return an empty figure with a title and subject, since it may be saved with no caption."""
    figure = Figure(figsize=(width, height), layout="constrained", label=title)
    figure.suptitle(f"{title}\n{shorten(subject, int(11 * width))}")
    return figure


def shorten(text: str, most: int) -> str:
    text = printable(text)
    return text if len(text) <= most else text[: most - 1] + "…"


def look(index: int) -> dict[str, Any]:
    """Return the colour, marker and dash of the `index`-th line."""
    options = {"color": _COLOURS, "marker": _MARKERS, "linestyle": _DASHES}
    return {name: values[index % len(values)] for name, values in options.items()}


def hollow_look(index: int) -> dict[str, Any]:
    """Return a look with hollow markers of unequal sizes, so that equal points all stay visible."""
    return look(index) | {"fillstyle": "none", "markersize": 10 - index}


def method_look(method: str) -> dict[str, Any]:
    """Return a method's look and label, which are the same in every figure."""
    index = _METHODS.index(method) if method in _METHODS else len(_METHODS)
    return hollow_look(index) | {"label": method}


def main_methods(methods: Sequence[str]) -> list[str]:
    """Return the methods to plot: the paper's, and the result of a cheaper search if any."""
    return [m for m in _METHODS if m in methods] + [m for m in methods if m.startswith("Routed")]


def legend(figure: Figure, axes: Axes, columns: int = 3) -> None:
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=columns)


def percent_axis(axes: Axes, label: str = "Accuracy (%)") -> None:
    """Label the y axis and give it room around the plotted percentages. Call this after plotting.

    Equal values would otherwise get a scale of hundredths, or a scale that goes below zero.
    """
    low, high = axes.get_ylim()
    low, high = max(0, low - 2), min(100, high + 2)
    room = (high - low) / 25  # for a marker at either end, and too little for another tick
    axes.set(ylabel=label, ylim=(low - room, high + room))


def whole_numbers() -> MaxNLocator:
    return MaxNLocator("auto", integer=True, min_n_ticks=1)
