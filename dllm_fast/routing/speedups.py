"""Time some shortcuts on a user's own queries, and see how often they keep the exact answer."""

import dataclasses
import time
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from dllm_fast.models.forward.caching import CachingForward
from dllm_fast.routing.programs import Progress, decode_one
from dllm_fast.routing.request import Request
from dllm_fast.routing.results import choose
from dllm_fast.routing.settings import Settings

_EXACT: dict[str, Any] = dict(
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
]


class Speedup(NamedTuple):
    setting: str
    seconds: float  # a query
    to_static: float  # the time, over that of one exact static decode
    same_answer: float  # as the exact route's


def _settings(request: Request) -> Iterator[tuple[str, Settings]]:
    def changed(changes: dict[str, Any]) -> Settings:
        sampler = dataclasses.replace(request.settings.sampler, **_EXACT | changes)
        steps = request.settings.steps if sampler.threshold is None else None
        return dataclasses.replace(request.settings, sampler=sampler, steps=steps)

    yield "exact route", changed({})
    yield "exact static decode", changed({}).static()
    for changes in _SHORTCUTS:
        if "cache" not in changes or isinstance(request.model.forward, CachingForward):
            flags = (f"--{name.replace('_', '-')} {value}" for name, value in changes.items())
            yield " ".join(flags).replace(" True", ""), changed(changes)


def compare_speedups(requests: Sequence[Request], progress: Progress) -> list[Speedup]:
    """`requests` share their settings. The shortcuts take turns, so drift favours none."""
    settings = dict(_settings(requests[0]))
    for asked in settings.values():  # so that no time holds a compiler's
        decode_one(requests[0].under(asked))
    seconds = dict.fromkeys(settings, 0.0)
    texts: dict[str, list[str]] = {name: [] for name in settings}
    for done, request in enumerate(requests, 1):
        for name, asked in settings.items():
            start = time.perf_counter()
            texts[name].append(choose(decode_one(request.under(asked)), asked).text)
            seconds[name] += time.perf_counter() - start
        progress(done / len(requests))
    return [
        Speedup(
            name,
            seconds[name] / len(requests),
            seconds[name] / seconds["exact static decode"],
            fmean(a == b for a, b in zip(texts[name], texts["exact route"], strict=True)),
        )
        for name in settings
    ]
