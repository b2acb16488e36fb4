"""Time some shortcuts on a user's own queries, and see how often they keep the exact answer."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any, NamedTuple

from dllm_fast.decoding.sampler import Sampler
from dllm_fast.decoding.scores import SCORES
from dllm_fast.models.forward.caching import CachingForward
from dllm_fast.routing.programs import Progress, decode_one
from dllm_fast.routing.request import Request
from dllm_fast.routing.results import choose
from dllm_fast.routing.settings import Settings
from dllm_fast.search import Beam, BestFirst, Search

EXACT, STATIC = "exact route", "exact static decode"
_NONE: dict[str, Any] = dict(
    cache=None, share_examples=False, refresh_every=None, threshold=None, stop_early=False
)
_SHORTCUTS: list[dict[str, Any]] = [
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
    setting: str
    seconds: float  # a query
    to_static: float  # the time, over that of one exact static decode
    same_answer: float  # as the exact route's


def _settings(request: Request, searches: Mapping[str, Search]) -> Iterator[tuple[str, Settings]]:
    """Each by its flags, which take the place of any shortcuts among the user's."""
    asked = request.settings
    own = {name: getattr(asked.sampler, name) for name in asked.sampler._given - _NONE.keys()}
    steps = None if asked.steps == asked.gen_length else asked.steps

    def changed(**changes: Any) -> Settings:
        kept = None if "threshold" in changes else steps
        return replace(asked, sampler=Sampler(**own, **changes), steps=kept)

    yield EXACT, (exact := changed())
    yield STATIC, exact.static()
    for changes in _SHORTCUTS:
        if Sampler(**changes).cache is None or isinstance(request.model.forward, CachingForward):
            each = (f"--{name.replace('_', '-')} {value}" for name, value in changes.items())
            yield " ".join(each).replace(" True", ""), changed(**changes)
    for flags, search in {**_SEARCHES, **searches}.items():
        if search != BestFirst() or SCORES[str(asked.score)].only_grows:
            yield flags, replace(exact, search=search)
    yield "--fast --search exhaustive", replace(exact, fast=True, steps=steps)
    yield "--fast", replace(exact, fast=True, steps=steps, search=None)


def compare_speedups(
    requests: Sequence[Request], searches: Mapping[str, Search], progress: Progress
) -> list[Speedup]:
    """`requests` share their settings, and `searches` are more to try, by their flags.

    The settings take turns, so drift favours none.
    """

    def answer(request: Request, asked: Settings) -> str:
        request = request.under(asked)
        return choose(decode_one(request), request.settings).text

    settings = dict(_settings(requests[0], searches))
    for asked in settings.values():  # so that no time holds a compiler's, or the priming
        answer(requests[0], asked)
    seconds = dict.fromkeys(settings, 0.0)
    texts: dict[str, list[str]] = {name: [] for name in settings}
    for done, request in enumerate(requests, 1):
        for name, asked in settings.items():
            start = time.perf_counter()
            texts[name].append(answer(request, asked))
            seconds[name] += time.perf_counter() - start
        progress(done / len(requests))
    return [
        Speedup(
            name,
            seconds[name] / len(requests),
            seconds[name] / seconds[STATIC],
            fmean(a == b for a, b in zip(texts[name], texts[EXACT], strict=True)),
        )
        for name in settings
    ]


def advised(timed: Sequence[Speedup], share: float) -> Speedup | None:
    """The fastest that keeps the exact answer this often, unless that is the exact route itself."""
    best = min((s for s in timed if s.same_answer >= share), key=lambda s: s.seconds)
    if best.setting == STATIC:
        return best._replace(setting="--positions=-1")
    return None if best.setting == EXACT else best
