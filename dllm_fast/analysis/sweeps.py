"""The sweeps over shots (Table 3) and over the answer's length (Table 4)."""

import json
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from statistics import fmean

from dllm_fast.analysis.comparison import LENGTH, SHOTS, families, provenance, series, subject
from dllm_fast.evaluation.metrics import outcomes
from dllm_fast.evaluation.store import Run
from dllm_fast.formats.tables import Table

_HEADINGS = {"shots": "Shots", "gen_length": "Generation length"}


@dataclass(frozen=True)
class Sweep:
    setting: str
    runs: Sequence[Run]  # by rising `setting`, all with the same queries

    @property
    def heading(self) -> str:
        return _HEADINGS[self.setting]

    @property
    def values(self) -> list[int]:
        return [run.settings[self.setting] for run in self.runs]

    @cached_property
    def accuracy(self) -> dict[str, list[float]]:
        """Of each method that every run knows, for each of `values`."""
        found = [outcomes(run) for run in self.runs]
        known = [name for name in found[0] if all(name in other for other in found)]
        methods = [name for name in known if not name.startswith("Position")]
        return {method: [fmean(one[method]) for one in found] for method in methods}


def _sweeps(setting: str, groups: list[list[Run]]) -> list[Sweep]:
    def value(run: Run) -> int:
        return run.settings[setting]

    return [Sweep(setting, sorted(runs, key=value)) for runs in series(groups, value)]


def shots_sweeps(runs: Sequence[Run]) -> list[Sweep]:
    """More shots only add examples to one draw, so the first example tells pools apart."""
    usable = (run for run in runs if run.exhaustive and run.settings["shots"])
    groups = families(usable, SHOTS, lambda run: json.dumps(run.manifest["examples"][0]))
    return _sweeps("shots", groups)


def length_sweeps(runs: Sequence[Run]) -> list[Sweep]:
    """The steps either grow with the length or stay fixed; no sweep mixes the two."""
    rules: list[Callable[[Run], Hashable]] = [
        lambda run: Fraction(run.settings["steps"], run.settings["gen_length"]),
        lambda run: run.settings["steps"],
    ]
    return [s for rule in rules for s in _sweeps("gen_length", families(runs, LENGTH, rule))]


def sweep_tables(runs: Sequence[Run]) -> list[Table]:
    return [_table(sweep) for sweep in (*shots_sweeps(runs), *length_sweeps(runs))]


def _table(sweep: Sweep) -> Table:
    return Table(
        f"Accuracy by {sweep.heading.lower()}: {subject(sweep.runs[0])}",
        ("Method", *map(str, sweep.values)),
        [(name, *(f"{value:.1%}" for value in row)) for name, row in sweep.accuracy.items()],
        [provenance(sweep.runs)],
    )
