"""Sensitivity to the placement and to the examples (Fig. 2)."""

from collections.abc import Iterator, Sequence

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import NDArray

from dllm_fast.analysis.comparison import describe, provenance, task_name
from dllm_fast.analysis.figures import style
from dllm_fast.analysis.sensitivity import sensitivities
from dllm_fast.evaluation.store import Run


def violins(runs: Sequence[Run]) -> Iterator[style.Chart]:
    for found in sensitivities(runs):
        title = f"Sensitivity, r = {found.ratio_text}"
        figure = style.canvas(title, describe(found.runs[0]), width=8)
        by_set, by_position = figure.subplots(1, 2, sharey=True)
        _violins(by_set, 100 * found.accuracy, first=1)
        by_set.set(xlabel="Example set")
        by_set.set_title(f"Spread over placements: {100 * found.position:.2f} points")
        _violins(by_position, 100 * found.accuracy.T, first=0)
        by_position.set(xlabel=style.PLACEMENT)
        by_position.set_title(f"Spread over example sets: {100 * found.example:.2f} points")
        style.percent_axis(by_set)
        caption = (
            "A dot is one example set at one placement. Spreads are means of population standard "
            f"deviations (Eq. 2 and 3). {provenance(found.runs)}"
        )
        yield style.Chart(f"sensitivity {task_name(found.runs[0])}", title, caption, figure)


def _violins(axes: Axes, rows: NDArray[np.float64], first: int) -> None:
    for place, values in enumerate(rows, first):
        if np.ptp(values):  # equal values have no density to draw
            axes.violinplot(values, [place], widths=0.8, showextrema=False)
        offsets = np.linspace(-0.1, 0.1, len(values))
        axes.plot(place + offsets, values, "o", color="black", markersize=3)
    for body in axes.collections:
        body.set(facecolor="#56B4E9", edgecolor="#0072B2", alpha=0.6)
    axes.xaxis.set_major_locator(style.whole_numbers())
