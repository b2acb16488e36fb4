"""Two ways of `weigh=`, on choices of several tokens. The query stands last.

A draw of a label task has one short example of each class, and as many queries of each.
"""

import random
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import dllm_fast
from benchmarks.accuracy.grades import accuracy
from benchmarks.figures import Figure
from benchmarks.measure import finished
from benchmarks.shapes import MODERNBERT
from dllm_fast import Model, Sampler
from dllm_fast.formats.records import read_pairs

# Each renaming leaves some labels of one token beside longer ones.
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
# For each task, the number of draws, and the queries of each class in a draw.
DRAWS = {"ag_news": (5, 3), "sentiment": (14, 10), "banking77": (12, 3), "country-capital": (10, 4)}
_SHORTEST = 0.15  # of a class's texts are kept for examples, which every row repeats
Pairs = Sequence[tuple[str, str]]


class Trial(NamedTuple):
    examples: Pairs
    queries: Pairs
    choices: list[list[str]]  # of each query


def _by_class(rows: Pairs) -> dict[str, list[str]]:
    texts = defaultdict(list)
    for text, label in dict.fromkeys(rows):
        texts[label].append(text)
    return {label: sorted(own, key=len) for label, own in sorted(texts.items())}


def renamed(rows: Pairs, renamings: list[dict[str, str]], draws: int, each: int) -> Iterator[Trial]:
    """Yield `draws` trials for each renaming. No text is used twice."""
    rng, pools = random.Random(0), {}  # of examples and of queries, for each class
    for label, own in _by_class(rows).items():
        cut = round(_SHORTEST * len(own))
        pools[label] = [rng.sample(part, len(part)) for part in (own[:cut], own[cut:])]
    for renaming in renamings * draws:
        named = {renaming.get(label, label): pool for label, pool in pools.items()}
        examples = rng.sample([(x[0].pop(), y) for y, x in named.items()], len(named))
        queries = [(x[1].pop(), y) for y, x in named.items() for _ in range(each)]
        yield Trial(examples, queries, [[*named]] * len(queries))


def five_classes(rows: Pairs, draws: int, each: int) -> Iterator[Trial]:
    """Yield trials on five classes each, under their own names. No class is used twice."""
    rng, texts = random.Random(0), _by_class(rows)
    classes = rng.sample(list(texts), len(texts))
    for draw in range(draws):
        labels = classes[5 * draw : 5 * draw + 5]
        queries = [(text, y) for y in labels for text in rng.sample(texts[y][1:], each)]
        yield Trial([(texts[y][0], y) for y in labels], queries, [labels] * len(queries))


def four_answers(rows: Pairs, draws: int, each: int) -> Iterator[Trial]:
    """Yield trials of multiple choice, whose three examples show none of the right answers."""
    rng, answers, size = random.Random(0), sorted({y for _, y in rows}), 3 + 4 * each
    rows = rng.sample(rows, draws * size)
    for start in range(0, len(rows), size):
        examples, queries = rows[start : start + 3], rows[start + 3 : start + size]
        choices = [[y, *rng.sample([x for x in answers if x != y], 3)] for _, y in queries]
        yield Trial(examples, queries, [sorted(own) for own in choices])


def _trials(data: Path, task: str, draws: int, each: int) -> Iterator[Trial]:
    if task == "country-capital":
        return four_answers(read_pairs(data / f"words/{task}.json"), draws, each)
    rows = read_pairs(data / f"labels/{task}.jsonl")
    if task in RENAMINGS:
        return renamed(rows, RENAMINGS[task], draws, each)
    return five_classes(rows, draws, each)


def _grades(model: Model, trials: Iterable[Trial], weigh: str) -> list[bool]:
    options = dict(weigh=weigh, positions=[-1], sampler=Sampler(share_examples=True))
    right = []
    for examples, queries, choices in trials:
        asked = [dict(input=x, choices=own) for (x, _), own in zip(queries, choices, strict=True)]
        results = finished(dllm_fast.route_many(model, asked, examples, **options))
        right += [result.text == gold for result, (_, gold) in zip(results, queries, strict=True)]
    return right


def measure(
    device: str, data: Path, model: str = MODERNBERT, draws: Mapping[str, tuple[int, int]] = DRAWS
) -> Iterator[Figure]:
    loaded = dllm_fast.load(model, device)
    for task, sizes in draws.items():
        trials = list(_trials(data, task, *sizes))
        contrast, chain = (_grades(loaded, trials, weigh) for weigh in ("contrast", "chain"))
        yield accuracy(f"{task}, contrast", contrast, "chain", chain)
