"""Which queries and placements an analysis looks at, where it can't show them all."""

from dllm_fast.evaluation.methods import known_positions
from dllm_fast.evaluation.store import Json, Run


def spread(records: list[Json], most: int) -> list[Json]:
    """At most `most`, evenly spaced: data sets are often sorted by subject."""
    count = min(most, len(records))
    return [records[i * len(records) // count] for i in range(count)]


def grades_vary(run: Run, positions: list[int]) -> bool:
    """Whether these placements gave both right and wrong answers."""
    return len({r["placements"][p]["correct"] for r in run.scored for p in positions}) > 1


def landmarks(run: Run) -> dict[int, str]:
    """The prefix, middle and trailing placements, as far as every query decoded them."""
    shots = run.settings["shots"]
    names = {shots // 2: "Middle"} | {0: "Prefix"} | {shots: "Trailing"}
    return {p: f"{names[p]} (p = {p})" for p in known_positions(run) if p in names}
