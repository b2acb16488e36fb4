"""Auto-ICL: decode the query at every placement, and keep the most confident answer.

A placement is the prompt with the query after the first p of its N examples. The method is from
"Where to Place the Query?" (arXiv 2606.19349), which comments call the paper.
`dllm_fast/engine/__init__.py` follows a query from here to the kernel.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, cast

from dllm_fast.checks import SettingError
from dllm_fast.decoding.sampler import Length, Sampler
from dllm_fast.decoding.shapes import SchemaLike
from dllm_fast.engine.budget import Budget
from dllm_fast.engine.core import complete, stream
from dllm_fast.engine.jobs import Program
from dllm_fast.models.model import Model
from dllm_fast.prompts.prompt import Example, Prompt, read_examples, read_input
from dllm_fast.prompts.wording import SEPARATOR, TEMPLATE, is_empty
from dllm_fast.routing.arguments import Scoring, settings_among, takes_settings
from dllm_fast.routing.choices import Priors
from dllm_fast.routing.distributed import route_across
from dllm_fast.routing.options import Options
from dllm_fast.routing.plan import Plan
from dllm_fast.routing.programs import OnPass, Progress, decode_one, routing, watching
from dllm_fast.routing.query import given_prompt
from dllm_fast.routing.resolve import check_forward, resolve
from dllm_fast.routing.results import Placement, RouteResult
from dllm_fast.routing.settings import Extract
from dllm_fast.search import SearchLike


@takes_settings
def route(
    model: Model,
    query: str | Prompt | Mapping[str, Any],
    examples: Iterable[Example] = (),
    gen_length: Length = 256,
    steps: int | None = None,
    *,
    fast: bool = False,
    template: str = TEMPLATE,
    blanks: Mapping[str, int] | None = None,
    separator: str = SEPARATOR,
    instruction: str = "",
    stop: str | Sequence[str] | None = None,
    chat: bool | None = None,
    sampler: Sampler = Sampler(),
    score: Scoring = "average",
    positions: Sequence[int] | None = None,
    search: SearchLike | None = None,
    vote: str | Extract | None = None,
    choices: Sequence[str] | None = None,
    weigh: str | None = None,
    schema: SchemaLike | None = None,
    regex: str | None = None,
    max_rows: int | None = None,
    backend: str | None = None,
    group: Any = None,
    progress: Progress | None = None,
    on_pass: OnPass | None = None,
) -> RouteResult:
    """Answer `query` from the placement among `examples` where the model is most confident.

    Args:
        model: From `load`, `adapt` or `Model`.
        query: Text, or a whole `Prompt` of token ids, which takes no examples and no wording. A
            mapping has the text as "input", and a key for each other column that the template
            names. Its "examples", "choices" or other settings replace the ones given here.
        examples: (input, output) pairs, or mappings with those keys and the template's other
            columns. With `blanks`, mappings with an "input" and a key for each blank.
        group: A `torch.distributed` process group whose ranks all make this call. They share the
            placements, and each returns the whole result.
        progress: Called after each pass with the share that is done.
        on_pass: Called after each pass with the leading position and its text so far, in which a
            shaded cell stands for each mask. It makes each pass wait for the device. Choices have
            no partial text, so they make no call.

    >>> from dllm_fast import load
    >>> model, examples = load("pocket"), [("DECADEBF", "EBADEBFC"), ("FACEBEAD", "CDABFBDE")]
    >>> cipher = dict(instruction="Replace each letter as the examples do.")
    >>> route(model, "BADCAFED", examples, gen_length=12, **cipher).text
    'FDEADCBE'
    """
    settings, watch = settings_among(locals()), watching(progress, on_pass)

    def make_plan() -> Plan:
        return resolve(model, query, examples, Options.read(**settings), in_full=group is not None)

    if group is None:
        return complete(model, routing(make_plan()), watch)
    if gen_length == "auto":
        raise SettingError(
            "gen_length",
            'the ranks of a group compare answers only at the end, so gen_length="auto" '
            "can't apply; give a number",
        )
    return route_across(group, make_plan, watch)


@takes_settings
def decode(
    model: Model,
    query: str | Prompt | Mapping[str, Any],
    examples: Iterable[Example] = (),
    position: int = -1,
    gen_length: Length = 256,
    steps: int | None = None,
    *,
    fast: bool = False,
    template: str = TEMPLATE,
    blanks: Mapping[str, int] | None = None,
    separator: str = SEPARATOR,
    instruction: str = "",
    stop: str | Sequence[str] | None = None,
    chat: bool | None = None,
    sampler: Sampler = Sampler(),
    score: Scoring = "average",
    choices: Sequence[str] | None = None,
    weigh: str | None = None,
    schema: SchemaLike | None = None,
    regex: str | None = None,
    max_rows: int | None = None,
    backend: str | None = None,
    on_pass: OnPass | None = None,
) -> Placement:
    """Decode one static placement: the query after the first `position` examples, or last at -1.

    The arguments are those of `route`. `score=None` saves the final pass, which only scores.

    >>> from dllm_fast import load
    >>> model, examples = load("pocket"), [("DECADEBF", "EBADEBFC"), ("FACEBEAD", "CDABFBDE")]
    >>> cipher = dict(instruction="Replace each letter as the examples do.")
    >>> decode(model, "BADCAFED", examples, position=1, gen_length=12, **cipher).text
    'FDEADCBE'
    """
    options = Options.read(**settings_among(locals()), positions=[position])
    plan = resolve(model, query, examples, options)
    return decode_one(plan, watching(None, on_pass)).placements[plan.positions[0]]


@takes_settings
def route_many(
    model: Model,
    queries: Iterable[str | Prompt | Mapping[str, Any]],
    examples: Iterable[Example] = (),
    gen_length: Length = 256,
    steps: int | None = None,
    *,
    fast: bool = False,
    template: str = TEMPLATE,
    blanks: Mapping[str, int] | None = None,
    separator: str = SEPARATOR,
    instruction: str = "",
    stop: str | Sequence[str] | None = None,
    chat: bool | None = None,
    sampler: Sampler = Sampler(),
    score: Scoring = "average",
    positions: Sequence[int] | None = None,
    search: SearchLike | None = None,
    vote: str | Extract | None = None,
    choices: Sequence[str] | None = None,
    weigh: str | None = None,
    schema: SchemaLike | None = None,
    regex: str | None = None,
    max_rows: int | None = None,
    backend: str | None = None,
    token_budget: int | None = None,
) -> Iterator[RouteResult | Exception]:
    """Route each query as `route` would, several to a pass, and yield the results in order.

    A query that can't be routed yields its exception, and the others go on. At most 256 queries
    are held at once, so `queries` may be endless.

    Args:
        queries: Each is text, a `Prompt`, or a mapping with an "input" and the template's other
            columns. A mapping may bring its own "examples", and settings such as "choices", which
            replace the ones given here. Those may also stand in a mapping under "settings". An
            empty query fails.
        examples: For the queries that bring none.
        token_budget: Queries share a pass while all their rows hold at most this many tokens. By
            default it follows the free memory. A longer query runs alone. After running out of
            memory the budget is halved for a while.

    >>> from dllm_fast import load
    >>> model, examples = load("pocket"), [("DECADEBF", "EBADEBFC"), ("FACEBEAD", "CDABFBDE")]
    >>> cipher = dict(instruction="Replace each letter as the examples do.")
    >>> results = route_many(model, ["BADCAFED", "BEEFDEAD"], examples, gen_length=12, **cipher)
    >>> [result.text for result in results]
    ['FDEADCBE', 'FBBCEBDE']
    """
    settings = settings_among(locals())
    if isinstance(queries, str | Mapping) or not isinstance(queries, Iterable):
        raise ValueError(f"queries must be a list of queries, got {type(queries).__name__}")
    options = Options.read(**settings)
    examples = list(examples) if isinstance(examples, Iterator) else examples
    read_examples(examples, options.template, options.blanks)  # a fault here is every query's
    examples = list(examples)
    check_forward(model, options.sampler)
    priors: Priors = {}

    def make_plan(query: Any) -> Plan:
        plan = resolve(model, query, examples, options)
        is_text = "{input}" in plan.template and given_prompt(query) is None
        if is_text and is_empty(read_input("query", query, plan.template, plan.blanks)):
            raise ValueError("the query is empty, so its answer would be a guess; fill or drop it")
        return plan

    def program(query: Any) -> Program[RouteResult]:  # so that a bad query fails only its own job
        return (yield from routing(make_plan(query), priors))

    jobs = stream(model, map(program, queries), Budget.of(model, token_budget))
    return (cast(RouteResult | Exception, job.outcome) for job in jobs)
