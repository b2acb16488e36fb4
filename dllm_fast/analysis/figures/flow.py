"""Attention flow from the query to each example (Eq. 5, Fig. 4)."""

from collections.abc import Iterator

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import NDArray

from dllm_fast.analysis.comparison import describe
from dllm_fast.analysis.figures import style
from dllm_fast.analysis.subsets import landmarks
from dllm_fast.evaluation.methods import known_positions
from dllm_fast.evaluation.store import Json, Run

_EXAMPLE = "Example k"
_WEIGHT = "Weight per token pair (thousandths)"
_MOST_NUMBERED = 8  # columns; with more, the numbers would not fit in the cells


def attention(run: Run) -> Iterator[style.Chart]:
    watched = [record["attention"] for record in run.scored if "attention" in record]
    positions = known_positions(run)
    if not (watched and positions and run.settings["shots"]):
        return
    over = f"Means over steps and {len(watched):,} queries."
    by_layer = _mean(watched, "by_layer", positions)  # [placements, layers, examples]
    rollout = _mean(watched, "rollout", positions)

    title = "Attention flow from the query to each example"
    figure = style.canvas(title, describe(run), width=8, height=4.5)
    panels = {"Mean over layers (Eq. 5)": by_layer.mean(axis=1), "Attention rollout": rollout}
    for axes, (name, flow) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        _heatmap(axes, flow, positions)
        axes.set_title(name)
    caption = f"The bar in each row marks where the query stands. {over}"
    yield style.Chart("attention", title, caption, figure)

    if names := landmarks(run):
        title = "Attention flow by layer"
        figure = style.canvas(title, describe(run), width=8, height=4.5)
        shown = by_layer[[positions.index(p) for p in names]]
        row = figure.subplots(1, len(names), sharey=True, squeeze=False)[0]
        extent = (0.5, shown.shape[2] + 0.5, 0.5, shown.shape[1] + 0.5)
        for axes, name, flow in zip(row, names.values(), shown, strict=True):
            scale = dict(cmap=style.HEAT, vmin=0, vmax=shown.max())
            image = axes.imshow(flow, origin="lower", aspect="auto", extent=extent, **scale)
            axes.set(title=name, xlabel=_EXAMPLE)
            axes.xaxis.set_major_locator(style.whole_numbers())
        row[0].set(ylabel="Layer")
        row[0].yaxis.set_major_locator(style.whole_numbers())
        figure.colorbar(image, ax=row, label=_WEIGHT)
        yield style.Chart("attention-layers", title, over, figure)


def _mean(watched: list[Json], key: str, positions: list[int]) -> NDArray[np.float64]:
    return 1000 * np.mean([[flows[key][p] for p in positions] for flows in watched], axis=0)


def _heatmap(axes: Axes, flow: NDArray[np.float64], positions: list[int]) -> None:
    rows, shots = flow.shape
    extent = (0.5, shots + 0.5, rows - 0.5, -0.5)
    image = axes.imshow(flow, cmap=style.HEAT, aspect="auto", extent=extent)
    axes.figure.colorbar(image, ax=axes, location="bottom", label=_WEIGHT)
    if shots <= _MOST_NUMBERED:
        for (row, k), value in np.ndenumerate(flow):
            ink = "black" if value > (flow.min() + flow.max()) / 2 else "white"
            axes.text(k + 1, row, f"{value:#.3g}", color=ink, ha="center", va="center", size=8)
    middles, places = np.arange(rows), np.array(positions) + 0.5
    for colour, width in (("black", 6), ("white", 3)):
        axes.vlines(places, middles - 0.4, middles + 0.4, colour, lw=width, clip_on=False, zorder=3)
    axes.set(xlabel=_EXAMPLE, ylabel="Placement p")
    axes.xaxis.set_major_locator(style.whole_numbers())
    every = 1 + rows // 12
    axes.set_yticks(middles[::every], [str(p) for p in positions[::every]])
