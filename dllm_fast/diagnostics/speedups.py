"""Time some shortcuts on a user's own queries, and see how often they keep the exact answer."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any, NamedTuple

from dllm_fast.decoding.sampler import Sampler, given_values
from dllm_fast.decoding.scores import SCORES
from dllm_fast.formats.rows import Input
from dllm_fast.models.forward.caching import CachingForward
from dllm_fast.models.model import Model
from dllm_fast.prompts.prompt import Example
from dllm_fast.routing.options import Options
from dllm_fast.routing.programs import Progress, decode_one
from dllm_fast.routing.query import TokenizedQuery, tokenize, with_own
from dllm_fast.routing.resolve import resolve
from dllm_fast.routing.results import choose
from dllm_fast.search import Beam, BestFirst, Search

EXACT, STATIC = "exact route", "exact static decode"
_SWITCHED_OFF = ("cache", "share_examples", "refresh_every", "threshold", "stop_early")
_VARIANTS: list[dict[str, Any]] = [
    dict(stop_early=True),
    dict(threshold=0.9),
    dict(cache="examples"),
    dict(cache="examples", threshold=0.99),
    dict(cache="examples", threshold=0.9, stop_early=True),
    dict(cache="block", refresh_every=4),
    dict(cache="block", threshold=0.9, stop_early=True),
    dict(cache="nested"),
    dict(cache="nested", threshold=0.99),
    dict(share_examples=True),
    dict(share_examples=True, threshold=0.99),
]
_SEARCHES: dict[str, Search] = {
    "--search best_first": BestFirst(),
    "--search beam --keep 1 --after 1/16": Beam(1, 1 / 16),
    "--search beam --keep 2 --after 1/4": Beam(2, 1 / 4),
}


class Speedup(NamedTuple):
    """How one setting did on the user's queries."""

    setting: str
    seconds: float  # for one query
    to_static: float  # the time, over that of one exact static decode
    same_answer: float  # the share of answers that equal the exact route's


def _variants(
    model: Model, asked: Options, searches: Mapping[str, Search]
) -> Iterator[tuple[str, Options]]:
    """Yield each variant's flags and options. Its shortcuts replace any of the user's."""
    own = {name: x for name, x in given_values(asked.sampler).items() if name not in _SWITCHED_OFF}

    def changed(**changes: Any) -> Options:
        steps = (
            None if "threshold" in changes or asked.sampler.threshold is not None else asked.steps
        )
        return replace(asked, fast=False, sampler=Sampler(**own, **changes), steps=steps)

    exact = changed()
    yield EXACT, exact
    yield STATIC, exact.static()
    for changes in _VARIANTS:
        needs_cache = changes.keys() & {"cache", "share_examples"}
        if not needs_cache or isinstance(model.forward, CachingForward):
            each = (f"--{name.replace('_', '-')} {value}" for name, value in changes.items())
            yield " ".join(each).replace(" True", ""), changed(**changes)
    for flags, search in {**_SEARCHES, **searches}.items():
        if search != BestFirst() or SCORES[str(asked.score)].only_grows:
            yield flags, replace(exact, search=search)
    yield "--fast --search exhaustive", replace(exact, fast=True, search="exhaustive")
    yield "--fast", replace(exact, fast=True)


def compare_speedups(
    model: Model,
    queries: Sequence[Input],
    examples: Sequence[Example],
    options: Options,
    searches: Mapping[str, Search],
    progress: Progress,
) -> list[Speedup]:
    """Time each shortcut, and each of `searches`, which are named by their flags.

    The variants take turns on each query, so that a drifting machine favours none of them.
    """

    def answer(query: TokenizedQuery, variant: Options) -> str:
        plan = resolve(model, query, (), variant)
        return choose(decode_one(plan), plan).text

    tokenized = [tokenize(model, query, *with_own(query, examples, options)) for query in queries]
    variants = dict(_variants(model, options, searches))
    for variant in variants.values():  # so that no timing includes a compiler or a prefill
        answer(tokenized[0], variant)
    seconds = dict.fromkeys(variants, 0.0)
    texts: dict[str, list[str]] = {name: [] for name in variants}
    for done, query in enumerate(tokenized, 1):
        for name, variant in variants.items():
            start = time.perf_counter()
            texts[name].append(answer(query, variant))
            seconds[name] += time.perf_counter() - start
        progress(done / len(queries))
    return [
        Speedup(
            name,
            seconds[name] / len(queries),
            seconds[name] / seconds[STATIC],
            fmean(a == b for a, b in zip(texts[name], texts[EXACT], strict=True)),
        )
        for name in variants
    ]


def advised(timed: Sequence[Speedup], share: float) -> Speedup | None:
    """Return the fastest setting that keeps this `share` of answers, or None if that is exact."""
    best = min((s for s in timed if s.same_answer >= share), key=lambda s: s.seconds)
    if best.setting == STATIC:
        return best._replace(setting="--positions=-1")
    return None if best.setting == EXACT else best
