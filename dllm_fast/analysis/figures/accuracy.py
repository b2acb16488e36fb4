"""Accuracy by placement (Fig. 3)."""

from collections.abc import Iterator
from statistics import fmean

import numpy as np

from dllm_fast.analysis.comparison import describe
from dllm_fast.analysis.figures import style
from dllm_fast.analysis.subsets import grades_vary
from dllm_fast.evaluation.methods import known_positions
from dllm_fast.evaluation.metrics import outcomes
from dllm_fast.evaluation.statistics import wilson
from dllm_fast.evaluation.store import Run


def by_position(run: Run) -> Iterator[style.Chart]:
    positions, found, queries = known_positions(run), outcomes(run), len(run.scored)
    if len(positions) < 2 or not grades_vary(run, positions):
        return
    accuracy = np.array([fmean(found[f"Position {p}"]) for p in positions])
    bounds = np.array([wilson(value, queries) for value in accuracy]).T

    title = "Accuracy by placement"
    figure = style.canvas(title, describe(run))
    axes = figure.subplots()
    errors = 100 * abs(bounds - accuracy)
    axes.errorbar(positions, 100 * accuracy, errors, fmt="o", capsize=4, label="Static placement")
    routed = [m for m in found if m in ("Auto-ICL", "Oracle") or m.startswith("Routed")]
    for method, dash, colour in zip(routed, ("--", ":"), ("#D55E00", "black"), strict=False):
        axes.axhline(100 * fmean(found[method]), linestyle=dash, color=colour, label=method)
    axes.set(xlabel=style.PLACEMENT, xlim=(-0.5, run.settings["shots"] + 0.5))
    style.percent_axis(axes)
    axes.xaxis.set_major_locator(style.whole_numbers())
    style.legend(figure, axes)
    caption = f"Bars are Wilson's 95% intervals over {queries:,} queries."
    yield style.Chart("accuracy", title, caption, figure)
