"""What routing costs, against one static decode by the official sampler."""

import dataclasses
from collections.abc import Callable, Iterator
from functools import partial
from statistics import fmean
from typing import Any, NamedTuple

from benchmarks import passes, ranks, workload
from benchmarks.measure import Stopwatch, peak_bytes
from benchmarks.plain import plain_decode, plain_route
from benchmarks.workload import Workload
from dllm_fast import Beam, BestFirst, Prompt, Race, Sampler, decode, environment, route
from dllm_fast.formats.tables import Table, show


class Outcome(NamedTuple):
    position: int
    tokens: list[int]
    passes: int


Method = Callable[[Prompt, bool], Outcome]  # with True, a two-step rehearsal of the same shapes


def methods(work: Workload, threshold: float, margin: float) -> Iterator[tuple[str, Method]]:
    model, length, forward = work.model, work.gen_length, work.plain_forward()

    def plain_static(prompt: Prompt, brief: bool) -> Outcome:
        counts = work.counts(2 if brief else length)
        tokens, _ = plain_decode(forward, work.rows(prompt)[-1], counts, model.device)
        return Outcome(len(prompt.examples), tokens, len(counts))

    def plain_routed(prompt: Prompt, brief: bool) -> Outcome:
        counts = work.counts(2 if brief else length)
        winner, decodes = plain_route(forward, work.rows(prompt), counts, model.device)
        return Outcome(winner, decodes[winner].tokens, len(decodes) * (len(counts) + 1))

    def ours(search: Any, threshold: float | None, prompt: Prompt, brief: bool) -> Outcome:
        options: dict[str, Any] = (
            dict(steps=2) if brief else dict(sampler=Sampler(threshold=threshold))
        )
        if search is None:
            only = decode(model, prompt, gen_length=length, score=None, **options)
            return Outcome(only.position, only.tokens, only.forward_passes)
        result = route(model, prompt, gen_length=length, search=search, **options)
        winner = result.placements[result.position]
        return Outcome(result.position, winner.tokens, result.forward_passes)

    yield "plain static", plain_static
    yield "plain Auto-ICL", plain_routed
    searches = {"static": None, "exhaustive": "exhaustive", "beam 1 after 1/16": Beam(1, 1 / 16)}
    searches["beam 2 after 1/4"] = Beam(2, 1 / 4)
    if work.trained:
        searches |= {"best_first": BestFirst(), f"race {margin:g}": Race(margin)}
    for level in (None, threshold) if work.trained else (None,):
        for name, search in searches.items():
            yield name if level is None else f"{name}, threshold", partial(ours, search, level)


def measure(work: Workload, threshold: float = 0.9, margin: float = Race.margin) -> list[dict]:
    device, chosen = work.model.device, dict(methods(work, threshold, margin))
    memory = {
        n: peak_bytes(partial(run, work.prompts[0], True), device) for n, run in chosen.items()
    }
    watches = {name: Stopwatch(device) for name in chosen}
    outcomes: dict[str, list[Outcome]] = {name: [] for name in chosen}
    for prompt in work.prompts:  # the methods take turns, so that a drifting machine favours none
        for name, run in chosen.items():
            with watches[name]:
                outcomes[name].append(run(prompt, False))

    def agreement(name: str, field: str) -> float | None:
        pairs = zip(outcomes[name], outcomes["exhaustive"], strict=True)
        return (
            fmean(getattr(a, field) == getattr(b, field) for a, b in pairs)
            if work.trained
            else None
        )

    seconds = {name: fmean(watch.spans) for name, watch in watches.items()}
    return [
        {
            "method": name,
            "seconds": seconds[name],
            "to_plain_static": seconds[name] / seconds["plain static"],
            "to_our_static": seconds[name] / seconds["static"],
            "passes": fmean(outcome.passes for outcome in outcomes[name]),
            "peak_bytes": memory[name],
            "same_placement": agreement(name, "position"),
            "same_tokens": agreement(name, "tokens"),
        }
        for name in chosen
    ]


def table(work: Workload, rows: list[dict]) -> Table:
    cells = [
        (
            row["method"],
            f"{row['seconds']:.3g}",
            f"{row['to_plain_static']:.2f}",
            f"{row['to_our_static']:.2f}",
            f"{row['passes']:.1f}",
            f"{row['passes'] / (work.gen_length + 1):.2f}",
            f"{row['peak_bytes'] / 2**20:.0f}",
            *(
                f"{row[key]:.0%}" if work.trained else ""
                for key in ("same_placement", "same_tokens")
            ),
        )
        for row in rows
    ]
    columns = ("Method", "Seconds", "/ plain static", "/ our static", "Passes", "Decodes")
    title = (
        f"{work.name}{'' if work.trained else ' (random weights)'}, {len(work.prompts)} queries, "
        f"{work.prompts[0].length + work.gen_length} tokens, G = {work.gen_length}; "
        f"{environment.device_name(work.model.device)}"
    )
    return Table(title, (*columns, "Peak MiB", "Same placement", "Same tokens"), cells)


def main(arguments: list[str] | None = None) -> None:
    parser = workload.parser(__doc__)
    parser.add_argument("--threshold", type=float, default=0.9)
    parser.add_argument("--margin", type=float, default=Race.margin, help="of the race")
    parser.add_argument("--ranks", type=int, default=1, help="also route across this many")
    options = parser.parse_args(arguments)
    work = workload.load(options)
    results = table(work, measure(work, options.threshold, options.margin))
    notes = list(passes.describe(passes.measure(work)))
    if options.ranks > 1:
        notes.append(ranks.describe(ranks.measure(options)))
    show(dataclasses.replace(results, notes=notes))


if __name__ == "__main__":
    main()
