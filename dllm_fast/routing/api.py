"""Auto-ICL: decode the query at every placement, and keep the most confident answer."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from dllm_fast.decoding.sampler import Sampler
from dllm_fast.models.model import Model
from dllm_fast.prompts.prompt import SEPARATOR, TEMPLATE, Example, Prompt
from dllm_fast.routing.distributed import route_across
from dllm_fast.routing.results import Extract, Placement, RouteResult
from dllm_fast.routing.router import Router
from dllm_fast.search import SearchLike

WORDING = dict(template=TEMPLATE, separator=SEPARATOR, instruction="", stop=None, chat=False)


def route(
    model: Model,
    query: str | Prompt,
    examples: Iterable[Example] = (),
    gen_length: int = 256,
    steps: int | None = None,
    *,
    template: str = TEMPLATE,
    separator: str = SEPARATOR,
    instruction: str = "",
    stop: str | Sequence[str] | None = None,
    chat: bool = False,
    sampler: Sampler = Sampler(),
    search: SearchLike = "exhaustive",
    score: str = "average",
    positions: Sequence[int] | None = None,
    vote: Extract | None = None,
    max_rows: int | None = None,
    backend: str | None = None,
    group: Any = None,
    progress: Callable[[float], object] | None = None,
) -> RouteResult:
    """Answer `query` from the placement among `examples` where the model is most confident.

    Args:
        model: From `load`, `adapt` or `Model`.
        query: Text, or a whole `Prompt` of token ids, which replaces the next six arguments.
        examples: (input, output) pairs, or mappings with those keys.
        template: One example. Only {input} and {output} are fields.
        separator: Follows the instruction, each example and the answer.
        instruction: Stays first at every placement.
        stop: Strings that end the answer. By default the template's text after {output}, or else
            the separator and the template's opening.
        chat: Use the tokenizer's chat template in place of `template` and `separator`.
        gen_length: Answer positions, at most 4,096.
        steps: By default `gen_length`. It has no effect under a threshold.
        sampler: How tokens and positions are picked.
        search: "exhaustive", "best_first", "beam", "race", their settings, or a calibration.
        score: "average" (Eq. 6) or "decoded" (Eq. 8).
        positions: Consider only these placements; -1 is the last.
        vote: A function from an answer's text to its final answer, or None for no answer. The
            final answer with the most confidence summed over its placements then wins.
        max_rows: At most this many rows in one pass, to bound memory.
        backend: As for `ops.confidence`.
        group: A `torch.distributed` process group whose ranks all make this call. They share the
            placements, and each returns the whole result.
        progress: Called after each pass with the share that is done.

    >>> from dllm_fast import load
    >>> model = load("answerdotai/ModernBERT-base")
    >>> capitals = [("France", "Paris"), ("Japan", "Tokyo")]
    >>> route(model, "Italy", capitals, gen_length=1).text
    'Rome'
    """
    options: dict[str, Any] = dict(sampler=sampler, search=search, score=score, backend=backend)
    options |= dict(positions=positions, vote=vote, max_rows=max_rows)
    wording = dict(template=template, separator=separator, instruction=instruction, stop=stop)
    prompt = functools.cache(lambda: as_prompt(model, query, examples, chat=chat, **wording))

    def start(**changes: Any) -> Router:
        return Router(model, prompt(), gen_length, steps, **options | changes)

    if group is None:
        return run(model, start(), progress)
    return route_across(group, start, lambda router: run(model, router, progress), vote)


def decode(
    model: Model,
    query: str | Prompt,
    examples: Iterable[Example] = (),
    position: int = -1,
    gen_length: int = 256,
    steps: int | None = None,
    *,
    template: str = TEMPLATE,
    separator: str = SEPARATOR,
    instruction: str = "",
    stop: str | Sequence[str] | None = None,
    chat: bool = False,
    sampler: Sampler = Sampler(),
    score: str | None = "average",
    backend: str | None = None,
) -> Placement:
    """Decode one static placement: the query after the first `position` examples, or last at -1.

    The arguments are those of `route`. `score=None` saves the final pass, which only scores.

    >>> from dllm_fast import load
    >>> model = load("answerdotai/ModernBERT-base")
    >>> capitals = [("France", "Paris"), ("Japan", "Tokyo")]
    >>> decode(model, "Italy", capitals, position=1, gen_length=1).text
    'Rome'
    """
    wording = dict(template=template, separator=separator, instruction=instruction, stop=stop)
    prompt = as_prompt(model, query, examples, chat=chat, **wording)
    options: dict[str, Any] = dict(sampler=sampler, score=score, backend=backend)
    result = run(model, Router(model, prompt, gen_length, steps, positions=[position], **options))
    return result.placements[result.position]


@torch.no_grad()
def run(
    model: Model, router: Router, progress: Callable[[float], object] | None = None
) -> RouteResult:
    if model.forward is None:
        raise ValueError("this model has no forward; give it one, or drive a Router yourself")
    while not router.done:
        router.advance(model.forward(router.input_ids, router.answer_positions))
        if progress is not None:
            progress(router.progress)
    return router.result()


def as_prompt(
    model: Model, query: str | Prompt, examples: Iterable[Example], **wording: Any
) -> Prompt:
    if not isinstance(query, Prompt):
        return Prompt.from_text(model, query, examples, **wording)
    if list(examples) or any(WORDING[name] != value for name, value in wording.items()):
        raise ValueError(f"a Prompt is complete, so it takes no examples, {', '.join(WORDING)}")
    return query
