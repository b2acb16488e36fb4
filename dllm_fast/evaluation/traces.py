"""Converts a placement and its history to the form in which a run stores them, and back."""

import base64
import dataclasses
import json
from collections.abc import Callable
from typing import TypeVar, cast

import msgspec
import numpy as np

from dllm_fast.decoding.history import History
from dllm_fast.decoding.sampler import steps_within
from dllm_fast.decoding.scores import SCORES
from dllm_fast.evaluation.schema import (
    Json,
    Location,
    ScoredRecord,
    StoredPlacement,
    Trace,
    confidence,
    flaw_of,
    is_constrained,
)
from dllm_fast.routing.results import Placement

T = TypeVar("T")

ONLY_WITH_TRACES = ("input_ids", "tokens", "forward_passes", "trace")
_COPIED = [
    f.name for f in dataclasses.fields(Placement) if f.name in StoredPlacement.__annotations__
]
_FLOAT32 = "<f4"


class _PlacementWithoutTrace(Placement):
    """A placement from a run made without `traces`. Reading what the run didn't keep raises."""

    def __repr__(self) -> str:
        shown = (f.name for f in dataclasses.fields(self) if f.repr and f.name in vars(self))
        return f"Placement({', '.join(f'{name}={vars(self)[name]!r}' for name in shown)})"

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Placement):
            return NotImplemented
        names = (f.name for f in dataclasses.fields(self) if f.compare and f.name in vars(self))
        return all(getattr(other, name, None) == vars(self)[name] for name in names)


def stored_placement(placement: Placement) -> StoredPlacement:
    """Return a placement as a run stores it, with its answer and grade still to be set."""
    stored = {name: getattr(placement, name) for name in _COPIED}
    stored |= {f"{name}_confidence": placement.scores.get(name) for name in SCORES}
    stored |= {"fields": placement.fields or None, "answer": None, "correct": None}
    stored["flaw"] = placement._flaw
    return cast(StoredPlacement, stored)


def stored_trace(history: History | None, whole: Placement | None = None) -> Trace:
    """Return a placement's history as a run stores it. An unfinished placement has no history.

    A run with `traces` passes the placement as `whole`, which adds its tokens and whole trace.
    """
    if history is None:
        return {"unmask_step": []}
    masked = history.masked_confidence
    trace: Trace = {
        "masked_confidence": None if masked is None else masked.round(8).tolist(),
        "step_confidence": history.step_confidence.round(8).tolist(),
        "token_confidence": history.token_confidence.round(8).tolist(),
        "unmask_step": history.unmask_step.tolist(),
    }
    if whole is None:
        return trace
    return {
        "input_ids": whole.input_ids,
        "tokens": whole.tokens,
        "forward_passes": whole.forward_passes,
        "trace": base64.b64encode(whole.trace.astype(_FLOAT32).tobytes()).decode(),
        **trace,
    }


def from_traces(
    record: ScoredRecord, build: Callable[[StoredPlacement, Trace, Json], T], settings: Json
) -> dict[int, T]:
    """Return `build(placement, trace, settings)` for each finished placement, by position.

    Traces that are still on the disk are read now, and an error names their file and line.
    """

    def built(traces: list[Trace]) -> dict[int, T]:
        pairs = zip(record["placements"], traces, strict=True)
        return {p["position"]: build(p, trace, settings) for p, trace in pairs if p["finished"]}

    line = record["traces"]
    if not isinstance(line, Location):
        return built(line)
    try:
        return built(line.traces())
    except KeyError as error:
        raise line.damaged(f"a trace has no {error}") from None
    except (ValueError, OverflowError, msgspec.DecodeError) as error:
        raise line.damaged(f"{error!s:.100}") from None


def history(placement: StoredPlacement, trace: Trace, settings: Json) -> History:
    """Rebuild a finished placement's `History`, or raise if its trace doesn't fit the run."""
    by_step = np.array(trace["step_confidence"], float)
    by_token = np.array(trace["token_confidence"], float)
    unmask_step = np.array(trace["unmask_step"], np.int64)
    stored_masked = trace.get("masked_confidence")
    masked = None if stored_masked is None else np.array(stored_masked, float)
    # How many tokens a choice has may depend on the query before it.
    length = by_token.size if settings["choices"] else settings["gen_length"]
    steps = settings["steps"]
    if settings["gen_length"] == "auto":
        length = by_token.size
        steps = steps_within(steps, length, settings["sampler"]["block_length"])
    if is_constrained(settings):
        steps = length
    if (
        not unmask_step.shape == by_token.shape == (length,)
        or not 0 <= unmask_step.max() < len(by_step) - 1 <= steps
        or (masked is not None and masked.shape != by_step.shape)
    ):
        raise ValueError(f"the trace of placement {placement['position']} doesn't fit the run")
    return History(
        by_step,
        unmask_step,
        by_token,
        total=steps + 1,
        by_tokens=is_constrained(settings) or settings["sampler"]["threshold"] is not None,
        masked_confidence=masked,
        answer_confidence=placement.get("answer_confidence"),
        stopped=bool(unmask_step.min() < 0),
        flaw=flaw_of(placement, settings),
    )


def restore(stored: StoredPlacement, trace: Trace, settings: Json) -> Placement:
    """Rebuild a finished `Placement`, for a user's score function to read."""
    values: Json = {name: stored.get(name) for name in _COPIED}
    values["fields"] = values["fields"] or {}
    values["scores"] = {n: x for n in SCORES if (x := confidence(stored, n)) is not None}
    values["_flaw"] = flaw_of(stored, settings)
    if settings["schema"] is not None and values["_flaw"] is None:
        values["_parsed"] = (json.loads(stored["text"]),)
    # A choice's steps are stored padded to the length of the longest choice.
    length = stored["answer_length"] if values["probabilities"] else None
    values["unmask_step"] = trace["unmask_step"][:length]
    if "trace" in trace:
        numbers = np.frombuffer(base64.b64decode(trace["trace"], validate=True), _FLOAT32)
        values |= {name: cast(Json, trace)[name] for name in ONLY_WITH_TRACES}
        values["trace"] = numbers.astype(np.float32).reshape(-1, len(trace["tokens"]))
        return Placement(**values)
    placement = object.__new__(_PlacementWithoutTrace)
    vars(placement).update(values, _leads={})
    return placement
