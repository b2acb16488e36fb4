"""What each search would have cost, and how often it would have found the exhaustive winner."""

from collections.abc import Iterator

from dllm_fast.analysis.comparison import describe
from dllm_fast.analysis.figures import style
from dllm_fast.analysis.subsets import spread
from dllm_fast.decoding.scores import SCORES
from dllm_fast.evaluation.store import Run
from dllm_fast.search import Beam, BestFirst, Race, Search
from dllm_fast.search.conformal import tradeoff
from dllm_fast.search.exhaustive import Exhaustive

_MOST_QUERIES, _LEAST_QUERIES = 200, 20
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
    settings = run.settings  # after a single step, a search has nothing left to save
    if not (run.exhaustive and settings["shots"] and settings["steps"] > 1):
        return
    if settings["score"] not in SCORES:  # a function of the user's has no running value
        return
    most = min(_MOST_QUERIES, max(_LEAST_QUERIES, _MOST_STEPS // run.settings["steps"]))
    sample = [run.histories(record) for record in spread(run.scored, most)]

    title = "Cost against agreement of the searches"
    figure = style.canvas(title, describe(run), height=4.4)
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
    yield style.Chart("searches", title, caption, figure)
