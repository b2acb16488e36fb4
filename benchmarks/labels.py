"""The ways of `weigh=`, on labels that are renamed to differ in length. The query stands last.

Each draw has one example of each class, and as many queries of each. No text is used twice, and
the examples are short ones. The even draws are for choosing a way, and the odd ones for reporting.
"""

import argparse
import dataclasses
import random
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean, stdev
from typing import NamedTuple

import torch
from scipy.stats import t as student
from torch import Tensor

import dllm_fast
from dllm_fast import Model
from dllm_fast.formats.records import read_pairs
from dllm_fast.formats.tables import Table, show
from dllm_fast.models.tokens import encode

WAYS = ("contrast", "bound", "chain", "confident")
RENAMINGS = {
    "ag_news": [
        {"Science": "sci/tech"},
        {"Business": "business and finance"},
        {"World": "world politics", "Sports": "sports news"},
    ],
    "sentiment": [
        {"positive": "very good", "negative": "bad"},
        {"positive": "great", "negative": "not good"},
        {"positive": "favourable", "negative": "unfavourable"},
    ],
}
_SHORTEST = 0.15  # of a class's texts are kept for examples, which every row repeats


class Pick(NamedTuple):
    renaming: str
    draw: int
    way: str
    right: bool
    long: bool  # it picked a label of several tokens
    due: bool  # the right label is one


def remembering(model: Model) -> Model:
    """The bound's rows are all that the other ways need, so each is computed once."""
    known: dict[tuple[tuple[int, ...], int], Tensor] = {}

    def forward(input_ids: Tensor, positions: Tensor) -> Tensor:
        rows = zip(input_ids.tolist(), positions.tolist(), strict=True)
        keys = [(tuple(row), place) for row, places in rows for place in places]
        if not all(key in known for key in keys):
            known.update(zip(keys, model.forward(input_ids, positions).flatten(0, 1), strict=True))
        return torch.stack([known[key] for key in keys]).unflatten(0, positions.shape)

    return dataclasses.replace(model, forward=forward)


def picks(model: Model, path: Path, draws: int, queries: int) -> Iterator[Pick]:
    rng, texts = random.Random(0), defaultdict(list)
    for text, label in dict.fromkeys(read_pairs(path)):
        texts[label].append(text)
    pools = {}  # of examples and of queries, for each class
    for label, own in sorted(texts.items()):
        own, cut = sorted(own, key=len), round(_SHORTEST * len(own))
        pools[label] = [rng.sample(part, len(part)) for part in (own[:cut], own[cut:])]
    for draw in range(draws):
        for renaming in RENAMINGS[path.stem]:
            named = {renaming.get(label, label): pool for label, pool in pools.items()}
            long = {label: len(encode(model.tokenizer, f" {label}")) > 1 for label in named}
            examples = rng.sample([(x[0].pop(), y) for y, x in named.items()], len(named))
            asked = {x[1].pop(): y for y, x in named.items() for _ in range(queries // len(named))}
            shared, title = remembering(model), ", ".join(renaming.values())
            for way in sorted(WAYS):  # the bound first
                results = dllm_fast.route_many(
                    shared, [*asked], examples, choices=[*named], weigh=way, positions=[-1]
                )
                for gold, result in zip(asked.values(), results, strict=True):
                    yield Pick(title, draw, way, result.text == gold, long[result.text], long[gold])


def _share(found: list[Pick], field: str) -> str:
    return f"{fmean(getattr(pick, field) for pick in found):.0%}"


def _gain(found: list[Pick], way: str) -> str:
    """Queries of one draw share their examples, so the interval is over draws."""
    gains = defaultdict(list)
    for pick in found:
        if pick.way in (way, WAYS[0]):
            gains[pick.renaming, pick.draw].append(2 * pick.right * (1 if pick.way == way else -1))
    each = [100 * fmean(own) for own in gains.values()]
    margin = student.ppf(0.975, len(each) - 1) * stdev(each) / len(each) ** 0.5
    return f"{fmean(each):+.1f} ± {margin:.1f}"


def tables(found: list[Pick]) -> Iterator[Table]:
    def by_way(some: list[Pick]) -> list[list[Pick]]:
        return [[pick for pick in some if pick.way == way] for way in WAYS]

    rows = []
    for half, name in enumerate(("Choosing", "Reporting")):
        some = [pick for pick in found if pick.draw % 2 == half]
        first, *others = by_way(some)
        cells = (f"{_share(own, 'right')} ({_gain(some, own[0].way)})" for own in others)
        rows.append((name, str(len(first)), _share(first, "right"), *cells))
    notes = ["In brackets, points gained on contrast, with a 95% interval over the draws."]
    yield Table("Accuracy", ("Half", "Queries", *WAYS), rows, notes)

    rows = []
    for renaming in dict.fromkeys(pick.renaming for pick in found):
        ways = by_way([pick for pick in found if pick.renaming == renaming])
        cells = (f"{_share(own, 'right')}, {_share(own, 'long')}" for own in ways)
        rows.append((renaming, str(len(ways[0])), _share(ways[0], "due"), *cells))
    title = "Both halves: accuracy, and the share of picks that go to the long labels"
    yield Table(title, ("Renamed to", "Queries", "Due", *WAYS), rows)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("data", type=Path, nargs="+", help="ag_news.jsonl, sentiment.jsonl or both")
    add("--model", default="answerdotai/ModernBERT-base")
    add("--dtype")
    add("--draws", type=int, nargs="+", required=True, help="for each file: how many a renaming")
    add("--queries", type=int, default=12, help="for each draw")
    options = parser.parse_args(arguments)
    model = dllm_fast.load(options.model, dtype=options.dtype)
    files = zip(options.data, options.draws, strict=True)
    each = (picks(model, path, draws, options.queries) for path, draws in files)
    for table in tables([pick for own in each for pick in own]):
        show(table)


if __name__ == "__main__":
    main()
