"""What routing gains, and what shared examples cost, on ModernBERT's real weights.

A word task keeps the rows whose answer is one token, and decodes it. A label task weighs its
labels. Both route by the confidence of that one pass, so here `fast` differs from the exact route
only in its shared examples. No query is asked twice. The same command resumes.
"""

import argparse
import json
import random
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import dllm_fast
from benchmarks.beds import less, percent
from dllm_fast import Beam, Model
from dllm_fast.formats.records import read_pairs
from dllm_fast.formats.tables import Table, markdown
from dllm_fast.models.tokens import decode, encode

SHOTS, SETS = 4, 10
QUERIES = {  # for each set of examples
    "words/country-capital.json": 2,
    "words/singular-plural.json": 7,
    "words/present-past.json": 17,
    "words/antonym.json": 41,
    "labels/sentiment.jsonl": 25,
    "labels/ag_news.jsonl": 8,
}
SETTINGS: dict[str, dict[str, Any]] = {
    "exact": {},
    "fast": {"fast": True},
}
Pairs = Sequence[tuple[str, str]]


class Trial(NamedTuple):
    examples: Pairs
    queries: Pairs
    options: dict[str, Any]


def trials(model: Model, path: Path, sets: int, each: int, settling: bool) -> Iterator[Trial]:
    """Examples come from the rows that aren't asked. `settling` asks from the list's other end."""
    rng, rows = random.Random(0), list(dict(read_pairs(path)).items())
    labels = sorted({y for _, y in rows}) if path.parent.name == "labels" else None
    if labels is None:
        rows = [(x, y) for x, y in rows if len(encode(model.tokenizer, f" {y}")) == 1]
    rng.shuffle(rows)
    rows = rows[::-1] if settling else rows
    asked, pool = rows[: sets * each], rows[sets * each :]
    for i in range(sets):
        examples = rng.sample(pool, SHOTS)
        while labels and len({y for _, y in examples}) < min(len(labels), SHOTS):
            examples = rng.sample(pool, SHOTS)
        options = {"choices": labels} if labels else {"gen_length": 1, "search": Beam(keep=1)}
        yield Trial(examples, asked[i::sets], options)


def graded(model: Model, trial: Trial, setting: Mapping[str, Any], kept: Path) -> list[list[bool]]:
    """For each query, whether each placement is right, and then whether routing is."""
    if not kept.exists():
        texts, found = [text for text, _ in trial.queries], []
        results = dllm_fast.route_many(model, texts, trial.examples, **trial.options, **setting)
        for (_, gold), result in zip(trial.queries, results, strict=True):
            if isinstance(result, Exception):
                raise result
            said = (decode(model.tokenizer, p.tokens) for p in (*result.placements, result.winner))
            found.append([text.strip() == gold for text in said])
        kept.write_text(json.dumps(found))
    return json.loads(kept.read_text())


def compare(
    sides: Mapping[str, tuple[Model, Mapping[str, Any]]],
    data: Path,
    out: Path,
    tasks: Sequence[str] = tuple(QUERIES),
    sets: int = SETS,
    settling: bool = False,
) -> Iterator[Table]:
    """Grade each named model and setting on the same queries, and compare it with the first."""
    out.mkdir(parents=True, exist_ok=True)
    found: dict[str, Any] = defaultdict(lambda: defaultdict(list))
    first, _ = next(iter(sides.values()))
    for task in tasks:
        path = data / task
        for i, trial in enumerate(trials(first, path, sets, QUERIES[task], settling)):
            for name, (model, setting) in sides.items():
                kept = out / f"{path.stem}, {name}, {i + 1} of {sets}.json"
                found[path.stem][name] += graded(model, trial, setting, kept)
    return tables(found)


def tables(found: Mapping[str, Mapping[str, list[list[bool]]]]) -> Iterator[Table]:
    """`found` is by task and then by setting. The first setting is the one to compare with."""
    names = list(next(iter(found.values())))
    pooled = {name: [*chain(*(own[name] for own in found.values()))] for name in names}
    rows = []
    for task, own in {**found, "All": pooled}.items():
        columns = [[*zip(*own[name], strict=True)] for name in names]
        cells = (", ".join(percent(own[i]) for i in (0, SHOTS, -1)) for own in columns)
        gain = less(columns[0][-1], columns[0][SHOTS])
        rows.append((task, str(len(own[names[0]])), gain, *cells))
    title = "Accuracy with the query first, last and routed"
    yield Table(title, ("Task", "Queries", f"Routed less last, {names[0]}", *names), rows)
    exact, *others = (
        [*zip(*([*right, any(right)] for right in pooled[name]), strict=True)] for name in names
    )
    places = [*(f"Position {p}" for p in range(SHOTS + 1)), "Routed", "Oracle"]
    rows = [
        (
            place,
            percent(exact[i]),
            *(f"{percent(own[i])} ({less(own[i], exact[i])})" for own in others),
        )
        for i, place in enumerate(places)
    ]
    yield Table(f"All tasks, against {names[0]}", ("Placement", *names), rows)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("data", type=Path, help="a folder with words/ and labels/")
    add("out", type=Path)
    add("--model", default="answerdotai/ModernBERT-base")
    add("--tasks", nargs="+", choices=QUERIES, default=list(QUERIES))
    add("--sets", type=int, default=SETS)
    add("--settling", action="store_true", help="other queries, for choosing a method")
    options = parser.parse_args(arguments)
    model, out = dllm_fast.load(options.model), options.out / ("settling" * options.settling)
    sides = {name: (model, setting) for name, setting in SETTINGS.items()}
    found = compare(sides, options.data, out, options.tasks, options.sets, options.settling)
    print(*map(markdown, found), sep="\n\n")


if __name__ == "__main__":
    main()
