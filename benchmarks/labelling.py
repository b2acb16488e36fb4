"""Times ways of labelling a file of texts by `choices`, for the benchmarks that compare them."""

import random
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

from benchmarks.measure import Stopwatch, finished
from dllm_fast import Model, route_many
from dllm_fast.formats.records import read_pairs

_TURNS = 8  # in which each way gets through its texts, so that drift favours none


class Way(NamedTuple):
    model: Model
    texts: Sequence[str]
    options: Mapping[str, Any]  # of `route_many`


class LabelledTexts(NamedTuple):
    """A file's rows, shuffled. Examples come from their start, and the texts from their end."""

    pairs: list[tuple[str, str]]
    labels: list[str]
    texts: list[str]

    @classmethod
    def read(cls, file: Path, queries: int) -> Self:
        rows = list(read_pairs(file))
        pairs = random.Random(0).sample(rows, len(rows))
        return cls(pairs, sorted({y for _, y in pairs}), [x for x, _ in pairs[::-1][:queries]])

    def seconds_a_text(self, shots: int, ways: Mapping[str, Way]) -> dict[str, float]:
        """Return each way's mean time for one of its texts, with any prefill counted."""
        examples = self.pairs[:shots]
        watches = {name: Stopwatch(way.model.device) for name, way in ways.items()}
        for turn in range(_TURNS):
            for name, (model, texts, options) in ways.items():
                if some := texts[turn::_TURNS]:
                    with watches[name]:
                        finished(route_many(model, some, examples, choices=self.labels, **options))
        return {name: sum(watches[name].spans) / len(way.texts) for name, way in ways.items()}
