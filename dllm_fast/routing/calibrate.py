"""Calibrate the race on a user's own queries, with no labels."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Unpack

from dllm_fast.checks import check_choice
from dllm_fast.decoding.scores import SCORES
from dllm_fast.models.model import Model
from dllm_fast.prompts.prompt import Example, Prompt, read_examples
from dllm_fast.routing.arguments import DecodingKeywords, takes_settings
from dllm_fast.routing.options import Options
from dllm_fast.routing.programs import decode_each
from dllm_fast.routing.resolve import resolve
from dllm_fast.routing.results import Decodes
from dllm_fast.search import Calibration, Race
from dllm_fast.search.calibration import check_conditions, conformal_rank, fit
from dllm_fast.search.replay import Histories
from dllm_fast.search.searches import CHECKPOINTS, Exhaustive


@takes_settings
def calibrate(
    model: Model,
    queries: Iterable[str | Prompt | Mapping[str, Any]],
    examples: Iterable[Example] = (),
    *,
    coverage: float = 0.9,
    checkpoints: Sequence[float] = CHECKPOINTS,
    progress: Callable[[float], object] | None = None,
    **options: Unpack[DecodingKeywords],
) -> Calibration:
    """Route `queries` exhaustively, then find the race margin that keeps their winners.

    Args:
        queries: Like those that you will route. Coverage c needs at least c / (1 - c) of them.
        coverage: How often the exhaustive winner should survive.
        checkpoints: As for `Race`.
        progress: Called after each query with the share that is done.
        options: Those of `route`, less `search`, `vote`, `choices` and `weigh`.

    >>> from dllm_fast import load
    >>> queries, examples = ["BADCAFED", "BEEFDEAD", "CAFEFADE"], [("DECADEBF", "EBADEBFC")]
    >>> calibrate(load("pocket"), queries, examples, gen_length=12, coverage=0.75).queries
    3
    """
    if isinstance(queries, str):
        raise ValueError("queries must be a list of queries, got one string")
    if refused := options.keys() & {"search", "vote", "choices", "weigh"}:
        raise ValueError(f"calibration decodes and scores every placement; drop {min(refused)}=")
    asked = Options.read(**options)
    check_choice("score", asked.score, SCORES)
    queries = list(queries)
    examples = read_examples(examples, asked.template, asked.blanks)
    conformal_rank(len(queries), coverage)  # this and the next line refuse bad arguments early
    Race(checkpoints=checkpoints)
    plans = [resolve(model, query, examples, asked, in_full=True) for query in queries]
    conditions, *others = {plan.conditions for plan in plans}
    if others:
        raise ValueError("every query must have the same number of examples, and the same settings")
    if any(plan.choices or plan.vote or plan.search != Exhaustive() for plan in plans):
        raise ValueError(
            "calibration decodes every placement; drop a query's own choices or search"
        )
    check_conditions(conditions)

    histories: list[Histories] = []
    for job in decode_each(model, plans):
        if not isinstance(job.outcome, Decodes):
            raise ValueError(f"query {len(histories)} failed: {job.outcome}")
        histories.append(job.outcome.histories)
        if progress is not None:
            progress(len(histories) / len(plans))
    return fit(histories, conditions, coverage, checkpoints)
