"""A placement's `History` as a run stores it, and back again."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np

from dllm_fast.decoding.history import History
from dllm_fast.evaluation.record_files import Line
from dllm_fast.evaluation.shapes import Json

T = TypeVar("T")


def from_traces(record: Json, build: Callable[[Json, Json], T]) -> dict[int, T]:
    """`build` of each finished placement and its trace, which may still be on the disk."""

    def built(traces: list[Json]) -> dict[int, T]:
        pairs = zip(record["placements"], traces, strict=True)
        return {p["position"]: build(p, trace) for p, trace in pairs if p["finished"]}

    line = record["traces"]
    if not isinstance(line, Line):
        return built(line)
    try:
        return built(line.read()["traces"])
    except KeyError as error:
        raise line.damaged(f"a trace has no {error}") from None
    except (TypeError, ValueError) as error:
        raise line.damaged(f"{error!s:.100}") from None


def history(placement: Json, trace: Json, settings: Json) -> History:
    by_step = np.array(trace["step_confidence"], float)
    by_token = np.array(trace["token_confidence"], float)
    unmask_step = np.array(trace["unmask_step"], np.int64)
    stored_masked = trace.get("masked_confidence")
    masked = None if stored_masked is None else np.array(stored_masked, float)
    # How many tokens a choice has may depend on the query before it.
    length = by_token.size if settings.get("choices") else settings["gen_length"]
    if (
        not unmask_step.shape == by_token.shape == (length,)
        or by_step.ndim != 1
        or not 0 <= unmask_step.max() < len(by_step) - 1 <= settings["steps"]
        or (masked is not None and masked.shape != by_step.shape)
        or not np.isfinite(by_step.sum() + by_token.sum())
    ):
        raise ValueError(f"the trace of placement {placement['position']} doesn't fit the run")
    return History(
        by_step,
        unmask_step,
        by_token,
        total=settings["steps"] + 1,
        by_tokens=settings["sampler"]["threshold"] is not None,
        masked_confidence=masked,
        answer_confidence=placement.get("answer_confidence"),
        stopped=bool(unmask_step.min() < 0),
    )


def trace_record(history: History | None) -> Json:
    """An unfinished placement has no history, and keeps nothing."""
    if history is None:
        return {"unmask_step": []}
    masked = history.masked_confidence
    return {
        "masked_confidence": None if masked is None else masked.round(8).tolist(),
        "step_confidence": history.step_confidence.round(8).tolist(),
        "token_confidence": history.token_confidence.round(8).tolist(),
        "unmask_step": history.unmask_step.tolist(),
    }
