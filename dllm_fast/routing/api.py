"""Auto-ICL: decode the query at every placement, and keep the most confident answer."""

from collections.abc import Iterable
from typing import Any

from dllm_fast.models.model import Model
from dllm_fast.prompts.prompt import Example, Prompt
from dllm_fast.routing.distributed import run_across
from dllm_fast.routing.request import Request
from dllm_fast.routing.results import Placement, RouteResult, choose
from dllm_fast.routing.run import Progress, run
from dllm_fast.routing.settings import Settings, takes_settings

_OF_A_SEARCH = ("search", "positions", "vote")


@takes_settings()
def route(
    model: Model,
    query: str | Prompt,
    examples: Iterable[Example] = (),
    gen_length: int = 256,
    steps: int | None = None,
    *,
    group: Any = None,
    progress: Progress | None = None,
    **settings: Any,
) -> RouteResult:
    """Answer `query` from the placement among `examples` where the model is most confident.

    Args:
        model: From `load`, `adapt` or `Model`.
        query: Text, or a whole `Prompt` of token ids, which takes no examples and no wording.
        examples: (input, output) pairs, or mappings with those keys.
        group: A `torch.distributed` process group whose ranks all make this call. They share the
            placements, and each returns the whole result.
        progress: Called after each pass with the share that is done.

    >>> from dllm_fast import load
    >>> model = load("answerdotai/ModernBERT-base")
    >>> capitals = [("France", "Paris"), ("Japan", "Tokyo")]
    >>> route(model, "Italy", capitals, gen_length=1).text
    'Rome'
    """

    def ask() -> Request:
        asked = Settings(gen_length=gen_length, steps=steps, **settings)
        return Request.of(model, query, examples, asked)

    if group is not None:  # a rank with a bad request must fail the others too
        return run_across(group, ask, progress)
    request = ask()  # the N+1 placements (Eq. 1)
    decodes = run(request, progress)  # each one's answer and trace
    return choose(decodes, request.settings)  # the most confident (Eq. 6 and 7)


@takes_settings(but=_OF_A_SEARCH)
def decode(
    model: Model,
    query: str | Prompt,
    examples: Iterable[Example] = (),
    position: int = -1,
    gen_length: int = 256,
    steps: int | None = None,
    **settings: Any,
) -> Placement:
    """Decode one static placement: the query after the first `position` examples, or last at -1.

    The arguments are those of `route`. `score=None` saves the final pass, which only scores.

    >>> from dllm_fast import load
    >>> model = load("answerdotai/ModernBERT-base")
    >>> capitals = [("France", "Paris"), ("Japan", "Tokyo")]
    >>> decode(model, "Italy", capitals, position=1, gen_length=1).text
    'Rome'
    """
    if refused := settings.keys() & _OF_A_SEARCH:
        raise TypeError(f"decode() has one placement, so it takes no {min(refused)}; use route()")
    asked = Settings(gen_length=gen_length, steps=steps, positions=[position], **settings)
    request = Request.of(model, query, examples, asked)
    return run(request).placements[request.positions[0]]
