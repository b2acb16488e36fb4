"""The ways of `weigh=`, on labels that are renamed to differ in length. The query stands last.

Each draw has one example of each class, and as many queries of each. No text is used twice, and
the examples are short ones.
"""

import random
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from statistics import fmean, stdev
from typing import NamedTuple

from scipy.stats import t as student

import dllm_fast
from benchmarks.figures import Figure
from benchmarks.measure import finished
from benchmarks.shapes import MODERNBERT
from dllm_fast import Model, Sampler
from dllm_fast.formats.records import read_pairs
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
DRAWS = {"ag_news": (5, 12), "sentiment": (14, 20)}  # for each renaming, and the queries of each
_SHORTEST = 0.15  # of a class's texts are kept for examples, which every row repeats


class Pick(NamedTuple):
    renaming: str
    draw: int
    way: str
    right: bool
    long: bool  # it picked a label of several tokens
    due: bool  # the right label is one


def picks(model: Model, path: Path, draws: int, queries: int) -> Iterator[Pick]:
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
            options = dict(choices=[*named], positions=[-1], sampler=Sampler(share_examples=True))
            for way in WAYS:
                results = dllm_fast.route_many(model, [*asked], examples, weigh=way, **options)
                for gold, result in zip(asked.values(), finished(results), strict=True):
                    yield Pick(title, draw, way, result.text == gold, long[result.text], long[gold])


def _percent(found: list[Pick], way: str, field: str) -> float:
    return 100 * fmean(getattr(pick, field) for pick in found if pick.way == way)


def _margin(found: list[Pick]) -> float:
    """Return half of the 95% interval of the two ways' difference in accuracy, in points.

    A draw's queries share their examples, so the interval is over the draws.
    """
    gains, sizes = defaultdict[object, int](int), defaultdict[object, float](float)
    for pick in found:
        gains[pick.renaming, pick.draw] += pick.right * (1 if pick.way == WAYS[0] else -1)
        sizes[pick.renaming, pick.draw] += 1 / len(WAYS)
    mean, draws = sum(gains.values()) / sum(sizes.values()), len(gains)
    spread = stdev(gains[draw] - mean * sizes[draw] for draw in gains) / fmean(sizes.values())
    return float(100 * student.ppf(0.975, draws - 1) * spread / draws**0.5)


def measure(
    device: str, data: Path, model: str = MODERNBERT, draws: Mapping[str, tuple[int, int]] = DRAWS
) -> Iterator[Figure]:
    loaded, (ours, other) = dllm_fast.load(model, device), WAYS
    found = [
        pick
        for stem, sizes in draws.items()
        for pick in picks(loaded, data / "labels" / f"{stem}.jsonl", *sizes)
    ]
    baseline = (
        f"{other}, {_percent(found, other, 'right'):.1f}%; ± {_margin(found):.1f} between them"
    )
    name = f"{ours}, right of {len(found) // len(WAYS):,}"
    yield Figure(name, _percent(found, ours, "right"), "%", baseline)
    due = f"the share that is due, {_percent(found, ours, 'due'):.1f}%"
    for way in WAYS:
        yield Figure(f"{way}, picks of longer labels", _percent(found, way, "long"), "%", due)
