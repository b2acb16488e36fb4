"""Stored runs with chosen grades, made without a model."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dllm_fast.decoding.sampler import Sampler, stored_values
from dllm_fast.decoding.scores import best
from dllm_fast.evaluation import Run
from dllm_fast.evaluation.schema import FORMAT, VERSION, Json, parse_manifest


def grades(right: Sequence[int], queries: int) -> list[list[bool]]:
    """Placement p gets the first right[p] queries right."""
    return [[query < count for count in right] for query in range(queries)]


def make_run(
    correct: Sequence[Sequence[bool]],
    *,
    confidence: Sequence[Sequence[float]] | None = None,
    folder: str = "run",
    source: str = "words.json",
    digest: str = "d0",
    pool: str = "pool",
    failed: Collection[int] = (),
    unfinished: Collection[int] = (),
    **changes: Any,
) -> Run:
    """`correct` and `confidence` are [queries, placements]; `changes` go into the settings.

    A placement's confidence is the same at every step. The prefix decodes from right to left,
    and every other placement from left to right.
    """
    shots, length = len(correct[0]) - 1, changes.get("gen_length", 4)
    settings = {
        **dict(task="custom", model="toy", fingerprint="f0", dtype="float32", score="average"),
        **dict(shots=shots, gen_length=length, steps=length, positions=list(range(shots + 1))),
        **dict(template="{input}: {output}", separator="\n", instruction="", stop=None, chat=False),
        **dict(limit=None, seed=0, example_seed=0, attention=0, search={"name": "exhaustive"}),
        **changes,
        "sampler": stored_values(changes.get("sampler", Sampler())),
    }
    manifest = {
        **dict(format=FORMAT, version=VERSION, versions={}, hardware={}),
        "settings": settings,
        "queries": len(correct),
        "examples": [[f"{pool} {settings['example_seed']} {k}", "out"] for k in range(shots)],
        "data": {"source": source, "rows": len(correct), "digest": digest},
    }
    drawn = np.random.default_rng(0).uniform(0.6, 0.9, np.shape(correct)).tolist()
    records = [
        {"id": i, "input": f"query {i}", "gold": "yes"}
        | ({"error": "too long"} if i in failed else _decodes(right, sure, unfinished, settings))
        for i, (right, sure) in enumerate(zip(correct, confidence or drawn, strict=True))
    ]
    return Run(Path(folder), parse_manifest(manifest), records)


def _decodes(
    right: Sequence[bool], sure: Sequence[float], unfinished: Collection[int], settings: Json
) -> Json:
    length, steps = settings["gen_length"], settings["steps"]
    order = [i * steps // length for i in range(length)]
    placements, traces = [], []
    for p, (correct, value) in enumerate(zip(right, sure, strict=True)):
        text = "yes" if correct else "no"
        result = dict(answer=text, correct=correct, average_confidence=value)
        result["decoded_confidence"] = 1 - value
        placements.append(
            dict(position=p, finished=p not in unfinished, text=text, answer_length=1)
            | (dict.fromkeys(result) if p in unfinished else result)
        )
        traces.append(
            {
                "step_confidence": [value] * (steps + 1),
                "token_confidence": [1 - value] * length,
                "unmask_step": order if p else order[::-1],
            }
        )
    position = best({p: -value for p, value in enumerate(sure) if p not in unfinished})
    costs = dict(seconds=1.0, forward_passes=len(right) * (steps + 1))
    return dict(position=position, placements=placements, traces=traces, **costs)
