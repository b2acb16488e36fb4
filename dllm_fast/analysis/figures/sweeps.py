"""The sweeps over shots (Fig. 8, Table 3) and over the answer's length (Table 4)."""

from collections.abc import Iterator, Sequence

import numpy as np
from matplotlib.axes import Axes

from dllm_fast.analysis.comparison import provenance, subject, task_name
from dllm_fast.analysis.figures import style
from dllm_fast.analysis.sensitivity import right_by_position
from dllm_fast.analysis.sweeps import Sweep, length_sweeps, shots_sweeps
from dllm_fast.evaluation.store import Run


def over_shots(runs: Sequence[Run]) -> Iterator[style.Chart]:
    for sweep in shots_sweeps(runs):
        title, first = "Accuracy by number of shots", sweep.runs[0]
        figure = style.canvas(title, f"{subject(first)}, length {first.settings['gen_length']}", 8)
        static, routed = figure.subplots(1, 2, sharey=True)
        for index, (shots, run) in enumerate(zip(sweep.values, sweep.runs, strict=True)):
            accuracy = 100 * right_by_position(run) / len(run.scored)
            places = np.linspace(0, 1, shots + 1)
            static.plot(places, accuracy, label=f"N = {shots}", **style.look(index))
        static.set(xlabel="Relative placement p/N")
        _methods(routed, sweep, ("Auto-ICL", "Best static", "Vanilla"))
        style.percent_axis(static)
        for axes in (static, routed):
            axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2)
        caption = f"Best static looks at the labels; Auto-ICL does not. {provenance(sweep.runs)}"
        yield style.Chart(f"shots {task_name(first)}", title, caption, figure)


def over_length(runs: Sequence[Run]) -> Iterator[style.Chart]:
    for sweep in length_sweeps(runs):
        title, first = "Accuracy by generation length", sweep.runs[0]
        figure = style.canvas(title, f"{subject(first)}, {first.settings['shots']} shots")
        axes = figure.subplots()
        axes.set_xscale("log")
        axes.minorticks_off()
        _methods(axes, sweep, style.main_methods(list(sweep.accuracy)))
        style.percent_axis(axes)
        style.legend(figure, axes)
        steps = ", ".join(str(run.settings["steps"]) for run in sweep.runs)
        caption = f"Decoded in {steps} steps. {provenance(sweep.runs)}"
        yield style.Chart(f"length {task_name(first)}", title, caption, figure)


def _methods(axes: Axes, sweep: Sweep, methods: Sequence[str]) -> None:
    for method in methods:
        accuracy = 100 * np.array(sweep.accuracy[method])
        axes.plot(sweep.values, accuracy, **style.method_look(method))
    axes.set_xticks(sweep.values, [str(value) for value in sweep.values])
    axes.set(xlabel=sweep.heading)
