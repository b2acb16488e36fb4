"""The figures that set runs side by side."""

from collections.abc import Iterator, Sequence
from statistics import fmean

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import NDArray

from dllm_fast.analysis.figures import style
from dllm_fast.analysis.grouping import (
    TASK,
    describe,
    distinct,
    families,
    provenance,
    subject,
    task_name,
)
from dllm_fast.analysis.sweeps import (
    Sweep,
    length_sweeps,
    right_by_position,
    sensitivities,
    shots_sweeps,
)
from dllm_fast.evaluation.metrics import outcomes
from dllm_fast.evaluation.runs import Run

_METHODS = ("Auto-ICL", "Vanilla", "Prefix", "Random", "Oracle")


def radar(runs: Sequence[Run]) -> Iterator[style.Chart]:
    """Chart each method's accuracy over three or more tasks (the paper's Fig. 7)."""
    for family in families((run for run in runs if run.exhaustive and run.settings["shots"]), TASK):
        tasks = distinct(family, lambda run: (run.settings["task"], run.manifest["data"]["digest"]))
        if len(tasks) >= 3:
            yield _radar(tasks)


def _radar(tasks: list[Run]) -> style.Chart:
    title = "Accuracy (%) of each method over the tasks"
    figure = style.canvas(title, "{model}, {shots} shots".format(**tasks[0].settings), height=5.5)
    axes = figure.add_subplot(projection="polar", theta_offset=np.pi / 2, theta_direction=-1)
    angles = np.linspace(0, 2 * np.pi, len(tasks) + 1)
    found = [outcomes(run) for run in tasks]
    for method in _METHODS:
        accuracy = [100 * fmean(one[method]) for one in found]
        axes.plot(angles, [*accuracy, accuracy[0]], **style.method_look(method))

    axes.set_xticks(angles[:-1], [style.shorten(task_name(run), 24) for run in tasks])
    for label, side in zip(axes.get_xticklabels(), np.sin(angles[:-1]).round(6), strict=True):
        label.set_horizontalalignment("left" if side > 0 else "right" if side < 0 else "center")
    highest = 100 * max(fmean(one["Oracle"]) for one in found)
    axes.set(ylim=(0, min(100, 10 + 10 * (highest // 10))), rlabel_position=180 / len(tasks))
    style.legend(figure, axes)
    name = "radar {shots}shot".format(**tasks[0].settings)
    folders = ", ".join(f"{run.folder} ({len(run.scored):,} queries)" for run in tasks)
    return style.Chart(name, f"Clockwise from the top: {folders}.", figure)


def violins(runs: Sequence[Run]) -> Iterator[style.Chart]:
    """Chart the spread of accuracy over placements and over example sets (the paper's Fig. 2)."""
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
        yield style.Chart(f"sensitivity {task_name(found.runs[0])}", caption, figure)


def _violins(axes: Axes, rows: NDArray[np.float64], first: int) -> None:
    for place, values in enumerate(rows, first):
        if np.ptp(values):  # equal values have no density to draw
            axes.violinplot(values, [place], widths=0.8, showextrema=False)
        offsets = np.linspace(-0.1, 0.1, len(values))
        axes.plot(place + offsets, values, "o", color="black", markersize=3)
    for body in axes.collections:
        body.set(facecolor="#56B4E9", edgecolor="#0072B2", alpha=0.6)
    axes.xaxis.set_major_locator(style.whole_numbers())


def over_shots(runs: Sequence[Run]) -> Iterator[style.Chart]:
    """Chart accuracy against the number of examples (the paper's Fig. 8 and Table 3)."""
    for sweep in shots_sweeps(runs):
        title = "Accuracy by number of shots"
        first = sweep.runs[0]
        figure = style.canvas(title, f"{subject(first)}, length {first.settings['gen_length']}", 8)
        static, routed = figure.subplots(1, 2, sharey=True)
        for index, (shots, run) in enumerate(zip(sweep.values, sweep.runs, strict=True)):
            accuracy = 100 * right_by_position(run) / len(run.scored)
            places = np.linspace(0, 1, max(2, shots + 1))  # with no examples, a level baseline
            static.plot(
                places, np.resize(accuracy, len(places)), label=f"N = {shots}", **style.look(index)
            )
        static.set(xlabel="Relative placement p/N")
        _methods(routed, sweep, ("Auto-ICL", "Best static", "Vanilla"))
        style.percent_axis(static)
        for axes in (static, routed):
            axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2)
        caption = f"Best static looks at the labels; Auto-ICL does not. {provenance(sweep.runs)}"
        yield style.Chart(f"shots {task_name(first)}", caption, figure)


def over_length(runs: Sequence[Run]) -> Iterator[style.Chart]:
    """Chart accuracy against the answer's length (the paper's Table 4)."""
    for sweep in length_sweeps(runs):
        title = "Accuracy by generation length"
        first = sweep.runs[0]
        figure = style.canvas(title, f"{subject(first)}, {first.settings['shots']} shots")
        axes = figure.subplots()
        axes.set_xscale("log")
        axes.minorticks_off()
        _methods(axes, sweep, style.main_methods(list(sweep.accuracy)))
        style.percent_axis(axes)
        style.legend(figure, axes)
        steps = ", ".join(str(run.settings["steps"]) for run in sweep.runs)
        caption = f"Decoded in {steps} steps. {provenance(sweep.runs)}"
        yield style.Chart(f"length {task_name(first)}", caption, figure)


def _methods(axes: Axes, sweep: Sweep, methods: Sequence[str]) -> None:
    for method in methods:
        accuracy = 100 * np.array(sweep.accuracy[method])
        axes.plot(sweep.values, accuracy, **style.method_look(method))
    axes.set_xticks(sweep.values, [str(value) for value in sweep.values])
    axes.set(xlabel=sweep.heading)


ALL = (radar, violins, over_shots, over_length)
