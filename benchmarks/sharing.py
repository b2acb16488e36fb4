"""Shared examples against exact passes, over a file of queries and with the prefill counted."""

import argparse
import copy
import dataclasses
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

import dllm_fast
from benchmarks.caches import EIGHTH, Case, prompt_of
from benchmarks.measure import Stopwatch, peak_bytes
from benchmarks.shapes import TASKS, TOY, random_model
from dllm_fast import Model, Sampler, environment
from dllm_fast.engine.budget import Budget
from dllm_fast.engine.core import stream
from dllm_fast.formats.records import read_pairs
from dllm_fast.formats.tables import Table, show
from dllm_fast.routing.estimators import Candidate, Estimator, likelihoods
from dllm_fast.routing.options import Options

SHARED = Sampler(share_examples=True)
_TURNS = 8  # in which each work gets through its queries, so that drift favours none
Answering = Callable[[Model, Sequence[Any]], object]
Row = tuple[str, str, str]


def seconds_a_query(
    model: Model, works: Mapping[str, tuple[Answering, Sequence[Any]]]
) -> list[float]:
    """Each work has the model's weights, and prefills for itself."""
    models = {n: dataclasses.replace(model, forward=copy.copy(model.forward)) for n in works}
    watches = {name: Stopwatch(model.device) for name in works}
    for turn in range(_TURNS):
        for name, (answer, queries) in works.items():
            with watches[name]:
                answer(models[name], queries[turn::_TURNS])
    return [sum(watches[name].spans) / len(queries) for name, (_, queries) in works.items()]


def labelling(
    model: Model, data: Path, shots: Sequence[int], queries: int, many: Sequence[int]
) -> Iterator[Row]:
    """An exact query takes the same time however many follow it, so those are fewer."""
    pairs = random.Random(0).sample(rows := list(read_pairs(data)), len(rows))
    labels, texts = sorted({y for _, y in pairs}), [x for x, _ in pairs[::-1][:queries]]

    def answer(shots: int, model: Model, texts: Sequence[str], **options: Any) -> None:
        for result in dllm_fast.route_many(model, texts, pairs[:shots], choices=labels, **options):
            if isinstance(result, Exception):
                raise result

    answer(1, model, texts[:1])
    for count in shots:
        exact, every, one = seconds_a_query(
            model,
            {
                "exact": (
                    partial(answer, count, positions=[-1]),
                    texts[: max(1, queries * 4 // max(count, 4))],
                ),
                "every": (partial(answer, count, sampler=SHARED), texts),
                "one": (partial(answer, count, sampler=SHARED, positions=[-1]), texts),
            },
        )
        against = f"one exact placement, {exact:.3g} s"
        yield f"{count} shots, all placements", against, f"{every / exact:.2f}x the time"
        yield f"{count} shots, one placement", against, f"{exact / one:.1f}x as fast"
    if many:
        some = texts[: max(1, queries // 8)]
        works = {str(count): (partial(answer, count, sampler=SHARED), some) for count in many}
        few, most = seconds_a_query(model, works)
        peak = peak_bytes(partial(answer, many[1], model, some[:1], sampler=SHARED), model.device)
        budget = Budget.of(model, None).tokens * model.forward.bytes_per_token
        work = f"{many[1]} shots, all placements, {len(some)} queries"
        yield work, f"{many[0]} shots", f"{most / few:.1f}x the time"
        yield work, "the default budget's memory", f"{peak / budget:.2f}x at the peak"


def multiple_choice(toy: bool, questions: int) -> Iterator[Row]:
    """Four candidates of 1, 2, 2 and 3 tokens, by the exact bound, at all six placements."""
    model, tokens = (
        random_model(TOY if toy else EIGHTH, "cpu", torch.float32),
        TASKS["toy" if toy else "gsm8k"][0],
    )
    answers = [tuple(range(100 * i, 100 * i + n)) for i, n in enumerate((1, 2, 2, 3))]

    def answer(sampler: Sampler, model: Model, prompts: Sequence[Any]) -> None:
        estimator = Estimator.of(Options(sampler=sampler), "bound", greedy=True)
        asked = ([Candidate(x, p, ids) for p in range(6) for ids in answers] for x in prompts)
        programs = (likelihoods(own, estimator, model) for own in asked)
        for job in stream(model, programs, Budget.of(model, None)):
            job.result()

    for length in (min(Case._field_defaults["query"], tokens // 8), tokens // 6):
        prompt = prompt_of(Case(tokens, 3, 1, 1, "examples", length), shots=5)
        prompts = [
            dataclasses.replace(prompt, query=[i, *prompt.query[1:]]) for i in range(questions)
        ]
        works = {
            "exact": (partial(answer, Sampler()), prompts[:1]),
            "shared": (partial(answer, SHARED), prompts),
        }
        exact, shared = seconds_a_query(model, works)
        work = f"Five-shot multiple choice, a query of {length} tokens in {tokens}"
        yield work, "whole rows", f"{exact / shared:.1f}x as fast"


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("data", type=Path, help="labelled texts, such as ag_news.jsonl")
    add("--model", default="answerdotai/ModernBERT-base")
    add("--queries", type=int, default=64)
    add("--shots", type=int, nargs="*", default=[4, 16])
    add(
        "--many",
        type=int,
        nargs="*",
        default=[8, 64],
        help="two numbers of shots to compare, or none",
    )
    add("--questions", type=int, default=4, help="of multiple choice, on random weights")
    add("--toy", action="store_true", help="multiple choice on a tiny model")
    options = parser.parse_args(arguments)
    model = dllm_fast.load(options.model)
    rows = [*labelling(model, options.data, options.shots, options.queries, options.many)]
    rows += multiple_choice(options.toy, options.questions) if options.questions else []
    show(Table(environment.device_name(model.device), ("Work", "Against", "Result"), rows))


if __name__ == "__main__":
    main()
