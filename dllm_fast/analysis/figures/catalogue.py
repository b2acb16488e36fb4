"""Every figure that a set of runs allows."""

from collections.abc import Iterator, Sequence

from dllm_fast.analysis.comparison import EXAMPLES, LENGTH, SHOTS, families
from dllm_fast.analysis.figures import (
    accuracy,
    confidence,
    flow,
    order,
    radar,
    searches,
    sweeps,
    violins,
)
from dllm_fast.analysis.figures.style import Chart
from dllm_fast.evaluation.store import Run

_ACROSS_RUNS = (radar.radar, violins.violins, sweeps.over_shots, sweeps.over_length)
_OF_ONE_RUN = (
    accuracy.by_position,
    confidence.against_accuracy,
    flow.attention,
    order.decoding_order,
    searches.cost_against_agreement,
    confidence.over_steps,
)


def charts(runs: Sequence[Run]) -> Iterator[tuple[Run | None, Chart]]:
    """Each chart with its run, or with None if it compares runs. Use it inside `house_style`.

    Among the runs of one sweep, a one-run chart is drawn for the first that allows it.
    """
    for compare in _ACROSS_RUNS:
        yield from ((None, chart) for chart in compare(runs))
    for family in families(runs, (*EXAMPLES, *SHOTS, *LENGTH)):
        for draw in _OF_ONE_RUN:
            for run in family:
                if drawn := [(run, chart) for chart in draw(run)]:
                    yield from drawn
                    break
