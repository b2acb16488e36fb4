"""Auto-ICL: decode the query at every placement, and keep the most confident answer."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, cast

from dllm_fast.models.model import Model, check_model
from dllm_fast.prompts.prompt import Example, Prompt, read_examples
from dllm_fast.routing.distributed import run_across
from dllm_fast.routing.many import Job, run_many
from dllm_fast.routing.request import Request
from dllm_fast.routing.results import Decodes, Placement, RouteResult, choose
from dllm_fast.routing.run import OnPass, Progress, check_forward, run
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
    on_pass: OnPass | None = None,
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
        on_pass: Called after each pass with the leading position and its text so far, in which a
            shaded cell stands for each mask. It makes each pass wait for the device. Choices have
            no partial text, so they make no call.

    >>> from dllm_fast import load
    >>> model, examples = load("pocket"), [("DECADEBF", "EBADEBFC"), ("FACEBEAD", "CDABFBDE")]
    >>> cipher = dict(instruction="Replace each letter as the examples do.", chat=True)
    >>> route(model, "BADCAFED", examples, gen_length=12, **cipher).text
    'FDEADCBE'
    """

    def ask() -> Request:
        asked = Settings(gen_length=gen_length, steps=steps, **settings)
        return Request.of(model, query, examples, asked)

    if group is not None:  # a rank with a bad request must fail the others too
        return run_across(group, ask, lambda share: run(share, progress, on_pass))
    request = ask()  # the N+1 placements (Eq. 1)
    decodes = run(request, progress, on_pass)  # each one's answer and trace
    return choose(decodes, request.settings)  # the most confident (Eq. 6 and 7)


@takes_settings(but=_OF_A_SEARCH)
def decode(
    model: Model,
    query: str | Prompt,
    examples: Iterable[Example] = (),
    position: int = -1,
    gen_length: int = 256,
    steps: int | None = None,
    *,
    on_pass: OnPass | None = None,
    **settings: Any,
) -> Placement:
    """Decode one static placement: the query after the first `position` examples, or last at -1.

    The arguments are those of `route`. `score=None` saves the final pass, which only scores.

    >>> from dllm_fast import load
    >>> model, examples = load("pocket"), [("DECADEBF", "EBADEBFC"), ("FACEBEAD", "CDABFBDE")]
    >>> cipher = dict(instruction="Replace each letter as the examples do.", chat=True)
    >>> decode(model, "BADCAFED", examples, position=1, gen_length=12, **cipher).text
    'FDEADCBE'
    """
    if refused := settings.keys() & _OF_A_SEARCH:
        raise TypeError(f"decode() has one placement, so it takes no {min(refused)}; use route()")
    asked = Settings(gen_length=gen_length, steps=steps, positions=[position], **settings)
    request = Request.of(model, query, examples, asked)
    return run(request, on_pass=on_pass).placements[request.positions[0]]


@takes_settings()
def route_many(
    model: Model,
    queries: Iterable[str | Prompt | Mapping[str, Any]],
    examples: Iterable[Example] = (),
    gen_length: int = 256,
    steps: int | None = None,
    *,
    token_budget: int | None = None,
    **settings: Any,
) -> Iterator[RouteResult | Exception]:
    """Route each query as `route` would, several to a pass, and yield the results in order.

    A query that can't be routed yields its exception, and the others go on. At most 256 queries
    are held at once, so `queries` may be endless.

    Args:
        queries: Each is text, a `Prompt`, or a mapping with an "input" and, if it has its own,
            "examples".
        examples: For the queries that bring none.
        token_budget: Queries share a pass while all their rows hold at most this many tokens: by
            default 1,024 on a CPU and 16,384 on a GPU. A longer query runs alone. A pass that runs
            out of memory is halved.

    >>> from dllm_fast import load
    >>> model, examples = load("pocket"), [("DECADEBF", "EBADEBFC"), ("FACEBEAD", "CDABFBDE")]
    >>> cipher = dict(instruction="Replace each letter as the examples do.", chat=True)
    >>> results = route_many(model, ["BADCAFED", "BEEFDEAD"], examples, gen_length=12, **cipher)
    >>> [result.text for result in results]
    ['FDEADCBE', 'FBBCEBDE']
    """
    if isinstance(queries, str | Mapping) or not isinstance(queries, Iterable):
        raise ValueError(f"queries must be a list of queries, got {type(queries).__name__}")
    asked = Settings(gen_length=gen_length, steps=steps, **settings)
    shared = read_examples(examples, asked.template)
    check_model(model)
    check_forward(model, asked)

    def ask(query: Any) -> Request | Exception:
        try:
            if not isinstance(query, Mapping):
                return Request.of(model, query, shared, asked)
            if "input" not in query:
                raise ValueError(f"a query that is a mapping needs an 'input', got {query!r:.80}")
            own = query.get("examples")
            return Request.of(model, query["input"], shared if own is None else own, asked)
        except ValueError as error:
            return error

    def result(job: Job) -> RouteResult | Exception:
        if not isinstance(job.outcome, Decodes):
            return cast(Exception, job.outcome)
        try:
            return choose(job.outcome, asked)
        except Exception as error:  # of the user's own score or vote
            return error

    return map(result, run_many(model, map(ask, queries), token_budget))
