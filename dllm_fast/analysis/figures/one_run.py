"""The figures of a single run."""

from collections.abc import Iterable, Iterator
from statistics import fmean
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import Normalize, PowerNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray
from scipy.stats import spearmanr

from dllm_fast.analysis.figures import style
from dllm_fast.analysis.grouping import describe, disagreements, grades_vary, landmarks, spread
from dllm_fast.decoding.scores import SCORES
from dllm_fast.evaluation.metrics import choices_summary, known_positions, outcomes
from dllm_fast.evaluation.runs import Run
from dllm_fast.evaluation.statistics import wilson
from dllm_fast.search import Beam, BestFirst, Race, Search
from dllm_fast.search.calibration import tradeoff
from dllm_fast.search.searches import Exhaustive


def by_position(run: Run) -> Iterator[style.Chart]:
    """Chart the accuracy of each placement (the paper's Fig. 3)."""
    positions = known_positions(run)
    found = outcomes(run)
    queries = len(run.scored)
    if len(positions) < 2 or not grades_vary(run, positions):
        return
    accuracy = np.array([fmean(found[f"Position {p}"]) for p in positions])
    bounds = np.array([wilson(value, queries) for value in accuracy]).T

    figure = style.canvas("Accuracy by placement", describe(run))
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
    yield style.Chart("accuracy", caption, figure)


Values = NDArray[np.float64]
_SCORES = {"average": "Average confidence (Eq. 6)", "decoded": "Decoded confidence (Eq. 8)"}
_BINS = 10


def against_accuracy(run: Run) -> Iterator[style.Chart]:
    """Chart each of the paper's two confidence scores against accuracy (its Fig. 9)."""
    positions = known_positions(run)
    if len(positions) < 2 or not grades_vary(run, positions):
        return

    def column(key: str) -> Values:
        """Return one field of every placement, [queries, placements]."""
        return np.array(
            [[r["placements"][p].get(key) for p in positions] for r in run.scored], float
        )

    figure = style.canvas("Confidence against accuracy", describe(run), width=8, height=6)
    grid = figure.subplots(2, 2, sharey="row")
    correct = 100 * column("correct")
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
    yield style.Chart("confidence", caption, figure)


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
    """Chart each placement's confidence at each step, for one query, preferably a disputed one."""
    if run.settings["steps"] == 1:  # only a first pass and the finished answer, so no trend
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
            label=f"p = {p}, {grade}, chosen" if chosen else f"p = {p}, {grade}",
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
    yield style.Chart("steps", caption, figure)


_EXAMPLE = "Example k"
_WEIGHT = "Weight per token pair (thousandths)"
_MOST_NUMBERED = 8  # columns; with more, the numbers would not fit in the cells


def attention(run: Run) -> Iterator[style.Chart]:
    """Chart the attention flow from the query to each example (the paper's Eq. 5 and Fig. 4)."""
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
    yield style.Chart("attention", caption, figure)

    if names := landmarks(run):
        figure = style.canvas("Attention flow by layer", describe(run), width=8, height=4.5)
        shown = by_layer[[positions.index(p) for p in names]]
        extent = (0.5, shown.shape[2] + 0.5, 0.5, shown.shape[1] + 0.5)
        images = dict(zip(names.values(), shown, strict=True))
        _panels(figure, images, extent, Normalize(0, shown.max()), (_EXAMPLE, "Layer", _WEIGHT))
        yield style.Chart("attention-layers", over, figure)


def _panels(
    figure: Figure, images: dict[str, Values], extent: Any, norm: Normalize, labels: Iterable[str]
) -> None:
    """Draw titled heatmaps side by side. `labels` are those of x, y and the shared colour bar."""
    xlabel, ylabel, bar_label = labels
    row = figure.subplots(1, len(images), sharey=True, squeeze=False)[0]
    for axes, (title, values) in zip(row, images.items(), strict=True):
        image = axes.imshow(values, style.HEAT, norm, origin="lower", aspect="auto", extent=extent)
        axes.set(title=title, xlabel=xlabel)
        axes.xaxis.set_major_locator(style.whole_numbers())
    row[0].set(ylabel=ylabel)
    row[0].yaxis.set_major_locator(style.whole_numbers())
    figure.colorbar(image, ax=row, label=bar_label)


def _mean(watched: list[Any], key: str, positions: list[int]) -> NDArray[np.float64]:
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


_MOST_ORDERS = 300
_MOST_CELLS = 32  # a side


def unmask_shares(unmask_step: NDArray[np.int64], steps: int) -> NDArray[np.float64]:
    """Return the share of queries that unmasked each position at each step.

    `unmask_step` is [queries, G]. The result is [steps, G], with a side binned if it is long. Every
    column sums to 1.
    """
    length = unmask_step.shape[1]
    counts = np.zeros((min(steps, _MOST_CELLS), min(length, _MOST_CELLS)))
    rows, columns = counts.shape
    np.add.at(counts, (unmask_step * rows // steps, np.arange(length) * columns // length), 1)
    return counts / counts.sum(axis=0)


def decoding_order(run: Run) -> Iterator[style.Chart]:
    """Chart the step at which each position of the answer was unmasked (the paper's Fig. 5)."""
    names = landmarks(run)
    length = run.settings["gen_length"]
    if not names or length in (1, "auto") or run.settings["steps"] == 1:
        return
    sample = [run.histories(record) for record in spread(run.scored, _MOST_ORDERS)]
    unmasked = {name: np.array([one[p].unmask_step for one in sample]) for p, name in names.items()}
    steps = 1 + int(np.max([*unmasked.values()]))  # a threshold needs fewer than the settings allow
    if steps == 1:
        return

    figure = style.canvas("Decoding order", describe(run), width=8, height=3.6)
    extent = (-0.5, length - 0.5, -0.5, steps - 0.5)
    norm = PowerNorm(0.5, 0, 100)  # a diffuse order would be invisible beside a strict one
    images = {name: 100 * unmask_shares(order, steps) for name, order in unmasked.items()}
    labels = "Position in the answer", "Step that unmasked it", "Share of queries (%)"
    _panels(figure, images, extent, norm, labels)
    caption = (
        "Each column sums to 100%. A rising diagonal is decoding from left to right. "
        f"From {len(sample):,} of the {len(run.scored):,} scored queries."
    )
    yield style.Chart("order", caption, figure)


_MOST_REPLAYS, _LEAST_REPLAYS = 200, 20
_MOST_STEPS = 15_000  # summed over the queries: a replay takes time by the step
_CURVES: dict[str, list[Search]] = {
    "Exhaustive": [Exhaustive()],
    "Best-first": [BestFirst()],
    **{
        f"Beam, keep {keep} after 1/16, 1/4, 1/2": [Beam(keep, 1 / part) for part in (16, 4, 2)]
        for keep in (1, 2)
    },
    "Race, margin 0.005, 0.02, 0.05": [Race(margin) for margin in (0.005, 0.02, 0.05)],
}


def cost_against_agreement(run: Run) -> Iterator[style.Chart]:
    """Chart each search's cost against how often it finds the exhaustive search's winner."""
    settings = run.settings
    # After a single step, a search has nothing left to save.
    if not (run.exhaustive and settings["shots"] and settings["steps"] != 1):
        return
    if settings["score"] not in SCORES:  # a function of the user's has no running value
        return
    most = min(_MOST_REPLAYS, max(_LEAST_REPLAYS, _MOST_STEPS // (settings["steps"] or 256)))
    sample = [run.histories(record) for record in spread(run.scored, most)]

    figure = style.canvas("Cost against agreement of the searches", describe(run), height=4.4)
    axes = figure.subplots()
    for index, (name, searches) in enumerate(_CURVES.items()):
        if searches == [BestFirst()] and not SCORES[run.settings["score"]].only_grows:
            continue
        points = [tradeoff(name, search, sample, run.settings["score"]) for search in searches]
        look = style.hollow_look(index)
        if len(points) == 1:
            look["linestyle"] = "none"
        cost, agreement = [p.decodes for p in points], [100 * p.agreement for p in points]
        axes.plot(cost, agreement, label=name, **look)
    axes.set(xlabel="Mean cost (decodes of T+1 passes)", xlim=(0, None))
    style.percent_axis(axes, "Finds the exhaustive winner (%)")
    axes.grid(alpha=0.3)
    style.legend(figure, axes, columns=2)
    caption = (
        f"Replayed on the traces of {len(sample):,} of the {len(run.scored):,} scored queries. "
        "A curve's settings are listed from left to right."
    )
    yield style.Chart("searches", caption, figure)


def share_answered(run: Run) -> Iterator[style.Chart]:
    """Chart accuracy against the share of queries answered, for a run with choices."""
    found = choices_summary(run)
    if found is None or len(found["answered"]) < 2:
        return
    points = found["answered"]
    figure = style.canvas("Accuracy when unsure queries are left out", describe(run))
    axes = figure.subplots()
    share, accuracy, bounds = (
        100 * np.array([point[key] for point in points])
        for key in ("share", "accuracy", "interval")
    )
    axes.fill_between(share, *bounds.T, alpha=0.15, linewidth=0)
    axes.plot(share, accuracy, **style.look(0))
    axes.set(xlabel="Share of the queries answered, surest first (%)", xlim=(0, 103))
    style.percent_axis(axes)
    axes.grid(alpha=0.3)
    caption = f"By {found['method']}. The band is Wilson's 95% interval at each point."
    yield style.Chart("answered", caption, figure)


ALL = (
    share_answered,
    by_position,
    against_accuracy,
    attention,
    decoding_order,
    cost_against_agreement,
    over_steps,
)
