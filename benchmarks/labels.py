"""The ways of `weigh=`, on labels that are renamed to differ in length. The query stands last.

Each draw has one example of each class, and as many queries of each. No text is used twice, and
the examples are short ones.
"""

import argparse
import random
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean, stdev
from typing import NamedTuple

from scipy.stats import t as student

import dllm_fast
from dllm_fast import Model, Sampler
from dllm_fast.formats.records import read_pairs
from dllm_fast.formats.tables import Table, show
from dllm_fast.models.tokens import encode

WAYS = ("contrast", "chain")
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


def picks(model: Model, path: Path, draws: int, queries: int, shared: bool) -> Iterator[Pick]:
    rng, texts = random.Random(0), defaultdict(list)
    for text, label in dict.fromkeys(read_pairs(path)):
        texts[label].append(text)
    pools = {}  # of examples and of queries, for each class
    for label, own in sorted(texts.items()):
        own, cut = sorted(own, key=len), round(_SHORTEST * len(own))
        pools[label] = [rng.sample(part, len(part)) for part in (own[:cut], own[cut:])]
        shown, left = (len(part) // len(RENAMINGS[path.stem]) for part in pools[label])
        if draws > min(shown, left // (queries // len(texts))):
            raise ValueError(f"{path} has too few texts of {label} for {draws} draws of {queries}")
    for draw in range(draws):
        for renaming in RENAMINGS[path.stem]:
            named = {renaming.get(label, label): pool for label, pool in pools.items()}
            long = {label: len(encode(model.tokenizer, f" {label}")) > 1 for label in named}
            examples = rng.sample([(x[0].pop(), y) for y, x in named.items()], len(named))
            asked = {x[1].pop(): y for y, x in named.items() for _ in range(queries // len(named))}
            title = ", ".join(renaming.values())
            options = dict(choices=[*named], positions=[-1], sampler=Sampler(share_examples=shared))
            for way in WAYS:
                results = dllm_fast.route_many(model, [*asked], examples, weigh=way, **options)
                for gold, result in zip(asked.values(), results, strict=True):
                    yield Pick(title, draw, way, result.text == gold, long[result.text], long[gold])


def _share(found: list[Pick], field: str) -> str:
    return f"{fmean(getattr(pick, field) for pick in found):.0%}"


def _gain(found: list[Pick]) -> str:
    """The second way's. A draw's queries share their examples, so the interval is over draws."""
    gains, sizes = defaultdict[object, int](int), defaultdict[object, float](float)
    for pick in found:
        gains[pick.renaming, pick.draw] += pick.right * (-1 if pick.way == WAYS[0] else 1)
        sizes[pick.renaming, pick.draw] += 1 / len(WAYS)
    mean, draws = sum(gains.values()) / sum(sizes.values()), len(gains)
    spread = stdev(gains[draw] - mean * sizes[draw] for draw in gains) / fmean(sizes.values())
    return f"{100 * mean:+.1f} ± {100 * student.ppf(0.975, draws - 1) * spread / draws**0.5:.1f}"


def table(found: list[Pick]) -> Table:
    groups = {
        name: [p for p in found if p.renaming == name]
        for name in dict.fromkeys(p.renaming for p in found)
    }
    rows = []
    for name, some in {**groups, "All": found}.items():
        ways = [[pick for pick in some if pick.way == way] for way in WAYS]
        cells = (f"{_share(own, 'right')}, {_share(own, 'long')}" for own in ways)
        rows.append((name, str(len(ways[0])), _share(ways[0], "due"), *cells, _gain(some)))
    title = "Accuracy, and the share of picks that go to the long labels"
    notes = ["The last column is in points, with a 95% interval over the draws."]
    return Table(title, ("Renamed to", "Queries", "Due", *WAYS, "Difference"), rows, notes)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("data", type=Path, nargs="+", help="ag_news.jsonl, sentiment.jsonl or both")
    add("--model", default="answerdotai/ModernBERT-base")
    add("--dtype")
    add("--exact", action="store_true", help="whole rows, in place of shared examples")
    add("--draws", type=int, nargs="+", required=True, help="for each file: how many a renaming")
    add("--queries", type=int, nargs="+", required=True, help="for each file: how many a draw")
    options = parser.parse_args(arguments)
    model = dllm_fast.load(options.model, dtype=options.dtype)
    files = zip(options.data, options.draws, options.queries, strict=True)
    show(table([pick for file in files for pick in picks(model, *file, not options.exact)]))


if __name__ == "__main__":
    main()
