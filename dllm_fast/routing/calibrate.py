"""Calibrate the race on a user's own queries, with no labels."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from dllm_fast.models.model import Model
from dllm_fast.prompts.prompt import Example, Prompt, read_examples
from dllm_fast.routing.api import WORDING, as_prompt, run
from dllm_fast.routing.router import Router, request_of
from dllm_fast.search import Calibration, Race
from dllm_fast.search.conformal import check_placements, conformal_rank, fit
from dllm_fast.search.race import CHECKPOINTS
from dllm_fast.search.replay import Histories


def calibrate(
    model: Model,
    queries: Iterable[str | Prompt],
    examples: Iterable[Example] = (),
    *,
    coverage: float = 0.9,
    checkpoints: Sequence[float] = CHECKPOINTS,
    progress: Callable[[float], object] | None = None,
    **options: Any,
) -> Calibration:
    """Route `queries` exhaustively, then find the race margin that keeps their winners.

    Args:
        queries: Like those that you will route. Coverage c needs at least c / (1 - c) of them.
        coverage: How often the exhaustive winner should survive.
        checkpoints: As for `Race`.
        progress: Called after each pass with the share that is done.
        options: Those of `route`, less `search`, `vote` and `group`.

    >>> from dllm_fast import load
    >>> model, capitals = load("answerdotai/ModernBERT-base"), [("France", "Paris")]
    >>> calibrate(model, ["Italy", "Spain", "Peru"], capitals, gen_length=2, coverage=0.75).queries
    3
    """
    if isinstance(queries, str):
        raise ValueError("queries must be a list of queries, got one string")
    if refused := options.keys() & {"search", "vote", "group"}:
        raise ValueError(f"calibration routes exhaustively, in one process; drop {min(refused)}=")
    queries, examples = list(queries), read_examples(examples)
    conformal_rank(len(queries), coverage)
    Race(checkpoints=checkpoints)
    wording = {name: options.pop(name) for name in WORDING if name in options}
    prompts = [as_prompt(model, query, examples, **wording) for query in queries]
    # Building every router first refuses a bad query before any pass is spent.
    conditions, *others = {request_of(Router(model, p, **options)).conditions for p in prompts}
    if others:
        raise ValueError("every Prompt must have the same number of examples")
    check_placements(conditions)

    histories: list[Histories] = []

    def report(share: float) -> None:
        if progress is not None:
            progress((len(histories) + share) / len(prompts))

    for prompt in prompts:
        placements = run(model, Router(model, prompt, **options), report).placements
        histories.append({p.position: p._history for p in placements if p.finished})
    return fit(histories, conditions, coverage, checkpoints)
