"""What routing costs, exactly and with `fast`, against one static decode."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks.figures import Figure, speedup, time_ratio
from benchmarks.measure import Stopwatch, peak_bytes
from benchmarks.plain import plain_decode, plain_route
from benchmarks.routing.workload import Workload, on_random_weights, on_real_weights
from dllm_fast import Beam, Sampler, route
from dllm_fast.decoding.schedule import commit_counts

OFFICIAL = "one static decode by the official sampler"
PRINTED = "Auto-ICL as the paper prints it"
STATIC, EXACT = "one exact static decode", "exact routing"
FAST_STATIC, FAST = "one static decode with fast", "routing with fast, examples already prefilled"
BEAM, BEST_FIRST = "exact passes, Beam(keep=1, after=1/16)", "exact routing by best_first"

Method = Callable[[int, int], object]  # answers the query of that index, in that many steps


def methods(work: Workload) -> dict[str, Method]:
    """Return the ways to answer. The exact ones all decode one block, by confidence."""
    model, length, forward = work.model, work.gen_length, work.plain_forward()

    def plain(routed: bool, query: int, steps: int) -> object:
        prompt, counts = work.prompts[query], commit_counts(model.family, length, steps, None)
        rows = [prompt.row(p, length, model.mask_id) for p in range(len(prompt.examples) + 1)]
        if routed:
            return plain_route(forward, rows, counts, model.device)
        return plain_decode(forward, rows[-1], counts, model.device)

    def ours(query: int, steps: int, **settings: Any) -> str | None:
        if steps < length:  # `steps` would replace the threshold of `fast`
            settings["steps"] = steps
        return route(model, **work.queries[query], gen_length=length, **settings).text

    exact = partial(ours, sampler=Sampler(block_length=None))
    static = dict(positions=[-1], score=None)
    found = {
        OFFICIAL: partial(plain, False),
        PRINTED: partial(plain, True),
        STATIC: partial(exact, **static),
        EXACT: exact,
        BEAM: partial(exact, search=Beam(keep=1, after=1 / 16)),
        FAST_STATIC: partial(ours, fast=True, **static),
        FAST: partial(ours, fast=True),
    }
    return found | ({BEST_FIRST: partial(exact, search="best_first")} if work.trained else {})


def figures(work: Workload) -> Iterator[Figure]:
    device, chosen = work.model.device, methods(work)
    brief = min(2, work.gen_length)  # steps, which rehearse every shape of an exact decode
    peaks = {name: peak_bytes(partial(run, 0, brief), device) for name, run in chosen.items()}
    for name in (FAST_STATIC, FAST):  # their windows have other shapes under a threshold
        chosen[name](0, work.gen_length)
    watches = {name: Stopwatch(device) for name in chosen}
    answers = defaultdict(list)
    for query in range(len(work.queries)):  # the methods take turns, so that drift favours none
        for name, run in chosen.items():
            with watches[name]:
                answers[name].append(run(query, work.gen_length))
    seconds = {name: fmean(watch.spans) for name, watch in watches.items()}

    yield time_ratio(seconds, STATIC, OFFICIAL)
    yield speedup(seconds, EXACT, PRINTED)
    for name in (EXACT, BEST_FIRST, BEAM, FAST):
        if name in seconds:
            yield time_ratio(seconds, name, STATIC)
    yield time_ratio(seconds, FAST, FAST_STATIC)
    for name in (BEAM, FAST) if work.trained else ():
        same = fmean(a == b for a, b in zip(answers[name], answers[EXACT], strict=True))
        yield Figure(
            f"{name}, equal answers", 100 * same, "%", f"{EXACT}, {len(work.queries)} queries"
        )
    baseline = f"{OFFICIAL}, {peaks[OFFICIAL] / 2**20:,.1f} MiB"
    yield Figure(f"{EXACT}, peak memory", peaks[EXACT] / peaks[OFFICIAL], "x", baseline)


def measure(
    device: str,
    model: str | None = None,
    shape: str | None = None,
    task: str = "sudoku",
    task_file: Path | None = None,
    gen_length: int | None = None,
    queries: int = 20,
) -> Iterator[Figure]:
    """Time `model`, or else random weights of `shape`, or else the pocket model."""
    if shape and not model:
        if task_file:
            raise ValueError("random weights read no --task-file; give --model too")
        work = on_random_weights(shape, task, device, queries, gen_length)
    else:
        work = on_real_weights(model or "pocket", task, task_file, device, queries, gen_length)
    name = model or (f"random weights of {shape}" if shape else "pocket")
    tokens = work.prompts[0].length + work.gen_length
    yield Figure(f"{name} on {task}, 4 shots, {work.gen_length} masks", tokens, " tokens a row")
    yield from figures(work)
