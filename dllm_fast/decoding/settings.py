"""The settings that shape a query's traces, and so bind a calibration."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from dllm_fast.declare import setting
from dllm_fast.decoding.sampler import Sampler
from dllm_fast.decoding.scores import SCORES


@dataclass(frozen=True, kw_only=True)
class Decoding:
    gen_length: int = setting(256, "Answer positions, at most 4,096.")
    steps: int | None = setting(None, "By default the length. It has no effect under a threshold.")
    sampler: Sampler = setting(Sampler(), "How tokens and positions are picked.")
    score: str | Callable[[Any], float] | None = setting(
        "average",
        f"The confidence that picks the winner: {', '.join(SCORES)}. In Python, also a function of "
        "a finished placement; the highest wins.",
    )
    positions: Sequence[int] | None = setting(
        None, "Consider only these placements; -1 is the last."
    )
