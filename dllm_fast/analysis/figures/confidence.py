"""Both confidence scores against accuracy (Fig. 9), and one query's confidence over the steps."""

from collections.abc import Iterator

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray
from scipy.stats import spearmanr

from dllm_fast.analysis.comparison import describe
from dllm_fast.analysis.disagreements import disagreements
from dllm_fast.analysis.figures import style
from dllm_fast.analysis.subsets import grades_vary
from dllm_fast.evaluation.methods import known_positions
from dllm_fast.evaluation.store import Run

Values = NDArray[np.float64]
_SCORES = {"average": "Average confidence (Eq. 6)", "decoded": "Decoded confidence (Eq. 8)"}
_BINS = 10


def against_accuracy(run: Run) -> Iterator[style.Chart]:
    positions = known_positions(run)
    if len(positions) < 2 or not grades_vary(run, positions):
        return

    def column(key: str) -> Values:
        """[queries, placements]"""
        return np.array([[r["placements"][p][key] for p in positions] for r in run.scored], float)

    title = "Confidence against accuracy"
    figure = style.canvas(title, describe(run), width=8, height=6)
    grid, correct = figure.subplots(2, 2, sharey="row"), 100 * column("correct")
    for (score, name), (upper, lower) in zip(_SCORES.items(), grid.T, strict=True):
        confidence = column(f"{score}_confidence")
        _by_placement(upper, confidence.mean(axis=0), correct.mean(axis=0), positions)
        _by_decode(lower, confidence.ravel(), correct.ravel())
        for axes in (upper, lower):
            axes.set(xlabel=name)
            axes.xaxis.set_major_locator(MaxNLocator(4))
    for axes in grid[:, 0]:
        style.percent_axis(axes)
    caption = (
        f"Above, a point is a placement's mean over {len(correct):,} queries. Below, all "
        f"{correct.size:,} decodes are sorted by confidence into bins of equal size, and rho is "
        "over the single decodes. Rho is undefined where either quantity is constant."
    )
    yield style.Chart("confidence", title, caption, figure)


def _rho(confidence: Values, accuracy: Values) -> str:
    varied = np.ptp(confidence) and np.ptp(accuracy)
    value = f"= {spearmanr(confidence, accuracy).statistic:.2f}" if varied else "undefined"
    return f"Spearman's rho {value}"


def _by_placement(axes: Axes, confidence: Values, accuracy: Values, positions: list[int]) -> None:
    axes.plot(confidence, accuracy, "o")
    for p, x, y in zip(positions, confidence, accuracy, strict=True):
        axes.annotate(str(p), (x, y), (0, 5), textcoords="offset points", ha="center")
    axes.margins(0.15)
    axes.set_title(f"By placement: {_rho(confidence, accuracy)}")


def _by_decode(axes: Axes, confidence: Values, correct: Values) -> None:
    bins = np.array_split(np.argsort(confidence, kind="stable"), min(_BINS, len(confidence)))
    axes.plot([confidence[b].mean() for b in bins], [correct[b].mean() for b in bins], "s-")
    axes.set_title(f"By decode: {_rho(confidence, correct)}")


def over_steps(run: Run) -> Iterator[style.Chart]:
    if run.settings["steps"] == 1:  # a line would only join the guess to its own echo
        return
    record = (disagreements(run) or run.scored)[0]
    histories = run.histories(record)
    title = f"Confidence over the steps of query {record['id']}"
    figure = style.canvas(title, describe(run), height=4 + len(histories) / 15)
    axes = figure.subplots()
    for p, history in histories.items():
        grade = "right" if record["placements"][p]["correct"] else "wrong"
        chosen = p == record["position"]
        axes.plot(
            history.step_confidence,
            label=f"p = {p}, {grade}" + ", chosen" * chosen,
            linewidth=2.5 if chosen else 1.2,
            markevery=1 + len(history.step_confidence) // 20,
            **style.look(p),
        )
    axes.set(xlabel="Step (the last sees the finished answer)", ylabel="Mean confidence")
    axes.xaxis.set_major_locator(style.whole_numbers())
    style.legend(figure, axes)
    caption = (
        f"A line for each finished placement. The query: {style.shorten(record['input'], 200)}"
    )
    yield style.Chart("steps", title, caption, figure)
