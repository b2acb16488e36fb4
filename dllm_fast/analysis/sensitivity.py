"""Eq. 2-4: does accuracy move more with the query's placement, or with the choice of examples?"""

import json
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from dllm_fast.analysis.comparison import EXAMPLES, describe, families, provenance, series
from dllm_fast.evaluation.store import Run
from dllm_fast.formats.tables import Table


@dataclass(frozen=True, eq=False)
class Sensitivity:
    """Standard deviations are the population's: they divide by the count, not by one less."""

    runs: Sequence[Run]  # one for each example set, all with the same queries
    right: NDArray[np.int64]  # [example sets, placements]. Counts, so that no spread is exactly 0.

    @property
    def queries(self) -> int:
        return len(self.runs[0].scored)

    @property
    def accuracy(self) -> NDArray[np.float64]:
        return self.right / self.queries

    @property
    def position(self) -> float:
        """Eq. 2."""
        return float(self.right.std(axis=1).mean()) / self.queries

    @property
    def example(self) -> float:
        """Eq. 3."""
        return float(self.right.std(axis=0).mean()) / self.queries

    @property
    def ratio(self) -> float | None:
        """Eq. 4; None if the placement never changes the accuracy."""
        return self.example / self.position if self.position else None

    @property
    def ratio_text(self) -> str:
        return "undefined" if self.ratio is None else f"{self.ratio:.3f}"


def right_by_position(run: Run) -> NDArray[np.int64]:
    """How many queries each placement of an exhaustive run got right."""
    return np.sum([[p["correct"] for p in record["placements"]] for record in run.scored], axis=0)


def sensitivities(runs: Sequence[Run]) -> list[Sensitivity]:
    """One for each group of exhaustive runs that differ only in their example set."""
    groups = families((run for run in runs if run.exhaustive and run.settings["shots"]), EXAMPLES)
    return [
        Sensitivity(sets, np.array([right_by_position(run) for run in sets]))
        for sets in series(groups, lambda run: json.dumps(run.manifest["examples"]))
    ]


def sensitivity_tables(runs: Sequence[Run]) -> list[Table]:
    return [_table(found) for found in sensitivities(runs)]


def _table(found: Sensitivity) -> Table:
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
