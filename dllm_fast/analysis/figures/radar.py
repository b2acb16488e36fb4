"""The methods over the tasks (Fig. 7)."""

from collections.abc import Iterator, Sequence
from statistics import fmean

import numpy as np

from dllm_fast.analysis.comparison import TASK, distinct, families, task_name
from dllm_fast.analysis.figures import style
from dllm_fast.evaluation.metrics import outcomes
from dllm_fast.evaluation.store import Run

_METHODS = ("Auto-ICL", "Vanilla", "Prefix", "Random", "Oracle")


def radar(runs: Sequence[Run]) -> Iterator[style.Chart]:
    for family in families((run for run in runs if run.exhaustive), TASK):
        tasks = distinct(family, lambda run: (run.settings["task"], run.manifest["data"]["digest"]))
        if len(tasks) >= 3:
            yield _chart(tasks)


def _chart(tasks: list[Run]) -> style.Chart:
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
    return style.Chart(name, title, f"Clockwise from the top: {folders}.", figure)
