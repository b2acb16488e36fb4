"""Accuracy over runs that vary one thing: the examples, their number, or the answer's length.

These are the paper's sensitivities (Eq. 2-4) and its Tables 3 and 4.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from dllm_fast.analysis.grouping import (
    EXAMPLES,
    LENGTH,
    SHOTS,
    describe,
    families,
    provenance,
    series,
    subject,
)
from dllm_fast.evaluation.metrics import outcomes
from dllm_fast.evaluation.runs import Run
from dllm_fast.formats.tables import Table


@dataclass(frozen=True, eq=False)
class Sensitivity:
    """How much accuracy depends on the query's placement, and how much on the choice of examples.

    Standard deviations are the population's: they divide by the count, not by one less.
    """

    runs: Sequence[Run]  # one for each example set, all with the same queries
    # Right answers, [example sets, placements]. As integers, equal values have a deviation of 0.
    right: NDArray[np.int64]

    @property
    def queries(self) -> int:
        return len(self.runs[0].scored)

    @property
    def accuracy(self) -> NDArray[np.float64]:
        return self.right / self.queries

    @property
    def position(self) -> float:
        """The deviation of accuracy over placements, averaged over example sets (Eq. 2)."""
        return float(self.right.std(axis=1).mean()) / self.queries

    @property
    def example(self) -> float:
        """The deviation of accuracy over example sets, averaged over placements (Eq. 3)."""
        return float(self.right.std(axis=0).mean()) / self.queries

    @property
    def ratio(self) -> float | None:
        """`example` over `position` (Eq. 4), or None if the placement never changes accuracy."""
        return self.example / self.position if self.position else None

    @property
    def ratio_text(self) -> str:
        return "undefined" if self.ratio is None else f"{self.ratio:.3f}"


def right_by_position(run: Run) -> NDArray[np.int64]:
    """Return how many queries each placement of an exhaustive run got right."""
    return np.sum(
        [[bool(p["correct"]) for p in record["placements"]] for record in run.scored], axis=0
    )


def sensitivities(runs: Sequence[Run]) -> list[Sensitivity]:
    """Return a sensitivity for each group of exhaustive runs that differ only in examples."""
    groups = families((run for run in runs if run.exhaustive and run.settings["shots"]), EXAMPLES)
    return [
        Sensitivity(sets, np.array([right_by_position(run) for run in sets]))
        for sets in series(
            groups, lambda run: json.dumps([run.manifest["examples"], run.settings["own_examples"]])
        )
    ]


def sensitivity_tables(runs: Sequence[Run]) -> list[Table]:
    return [_sensitivity_table(found) for found in sensitivities(runs)]


def _sensitivity_table(found: Sensitivity) -> Table:
    rows = [
        ("Position sensitivity (Eq. 2)", f"{100 * found.position:.2f} points"),
        ("Example sensitivity (Eq. 3)", f"{100 * found.example:.2f} points"),
        ("r = example / position (Eq. 4)", found.ratio_text),
    ]
    notes = [
        "Population standard deviations of accuracy, over {} example sets and {} placements. "
        "Below r = 1, the placement matters more than the examples.".format(*found.right.shape),
        provenance(found.runs),
    ]
    return Table(f"Sensitivity: {describe(found.runs[0])}", ("Measure", "Value"), rows, notes)


@dataclass(frozen=True)
class Sweep:
    """Runs on the same queries that differ in one setting: the shots or the answer's length."""

    setting: str
    runs: Sequence[Run]  # by rising `setting`, all with the same queries

    @property
    def heading(self) -> str:
        return "Shots" if self.setting == "shots" else "Generation length"

    @property
    def values(self) -> list[int]:
        return [run.settings[self.setting] for run in self.runs]

    @cached_property
    def accuracy(self) -> dict[str, list[float]]:
        """The accuracy at each of `values`, for each method that all of the runs can report."""
        found = [outcomes(run) for run in self.runs]
        known = [name for name in found[0] if all(name in other for other in found)]
        methods = [name for name in known if not name.startswith("Position")]
        return {method: [fmean(one[method]) for one in found] for method in methods}


def _sweeps(setting: str, groups: list[list[Run]]) -> list[Sweep]:
    def value(run: Run) -> int:
        return run.settings[setting]

    return [Sweep(setting, sorted(runs, key=value)) for runs in series(groups, value)]


def shots_sweeps(runs: Sequence[Run]) -> list[Sweep]:
    """Return the sweeps over the number of examples, one for each random draw of examples.

    More shots only add examples to the same draw, so the first example tells draws apart. A run
    with no examples starts every draw that has several numbers of shots. If no draw has several,
    that run starts them all.
    """
    groups = []
    for family in families((run for run in runs if run.exhaustive), SHOTS):
        draws = defaultdict(list)
        for run in family:
            if run.settings["shots"]:
                draw = [run.settings[name] for name in ("example_seed", "own_examples")]
                draws[json.dumps([*draw, run.manifest["examples"][:1]])].append(run)
        baselines = [run for run in family if not run.settings["shots"]]
        swept = [d for d in draws.values() if len({run.settings["shots"] for run in d}) > 1]
        groups += [baselines + draw for draw in swept or draws.values()]
    return _sweeps("shots", groups)


def length_sweeps(runs: Sequence[Run]) -> list[Sweep]:
    """Return the sweeps over the answer's length.

    Within a sweep, the steps either grow in proportion to the length or stay fixed.
    """
    rules: list[Callable[[Run], Hashable]] = [
        lambda run: Fraction(run.settings["steps"], run.settings["gen_length"]),
        lambda run: run.settings["steps"],
    ]
    fixed = [run for run in runs if run.settings["gen_length"] != "auto"]
    return [s for rule in rules for s in _sweeps("gen_length", families(fixed, LENGTH, rule))]


def sweep_tables(runs: Sequence[Run]) -> list[Table]:
    return [
        Table(
            f"Accuracy by {sweep.heading.lower()}: {subject(sweep.runs[0])}",
            ("Method", *map(str, sweep.values)),
            [(name, *(f"{value:.1%}" for value in row)) for name, row in sweep.accuracy.items()],
            [provenance(sweep.runs)],
        )
        for sweep in (*shots_sweeps(runs), *length_sweeps(runs))
    ]
