"""A `Placement` as a run stores it, and back again for a score of the user's own."""

import base64
from collections.abc import Callable
from typing import Any

import numpy as np

from dllm_fast.decoding.scores import SCORES, best
from dllm_fast.evaluation.shapes import Json, function_name
from dllm_fast.routing.results import Placement, own_score

_PLAIN = ("position", "finished", "text", "answer_length", "finish_reason", "probabilities")
_WHOLE = ("input_ids", "tokens", "forward_passes", "trace")
_FLOAT32 = "<f4"


def placement_record(placement: Placement) -> Json:
    stored = {name: getattr(placement, name) for name in _PLAIN}
    return stored | {f"{name}_confidence": placement.scores.get(name) for name in SCORES}


def whole_trace(placement: Placement) -> Json:
    """What `traces` adds. In base64 the numbers are exact, at a quarter of their size as text."""
    trace = base64.b64encode(placement.trace.astype(_FLOAT32).tobytes()).decode()
    return {name: getattr(placement, name) for name in _WHOLE} | {"trace": trace}


def restore(stored: Json, trace: Json) -> Placement:
    """Of a finished placement. An attribute that the run didn't keep is absent."""
    scores = {name: stored[key] for name in SCORES if (key := f"{name}_confidence") in stored}
    values: Json = {name: stored.get(name) for name in _PLAIN} | dict.fromkeys(_WHOLE)
    if "trace" in trace:
        numbers = np.frombuffer(base64.b64decode(trace["trace"], validate=True), _FLOAT32)
        values |= {name: trace[name] for name in _WHOLE}
        values["trace"] = numbers.astype(np.float32).reshape(-1, len(trace["tokens"]))
    placement = Placement(
        **values,
        average_confidence=scores["average"],
        decoded_confidence=scores["decoded"],
        # The steps of a choice are stored at the length of the longest.
        unmask_step=trace["unmask_step"][
            : values["answer_length"] if values["probabilities"] else None
        ],
        scores=scores,
    )
    for name in () if "trace" in trace else _WHOLE:
        object.__delattr__(placement, name)
    return placement


def pick(score: Callable[[Any], float], placements: list[Placement]) -> int:
    """The position that `route` would take with this score."""
    try:
        return best({p.position: -own_score(score, p) for p in placements})
    except Exception as error:
        absent = isinstance(error, AttributeError) and isinstance(error.obj, Placement)
        if absent and (name := getattr(error, "name", None)) in _WHOLE:
            raise ValueError(
                f"this score reads a placement's {name}, which the run didn't keep; "
                "make a run with --traces (traces=True in Python)"
            ) from None
        raise ValueError(f"the score {function_name(score)} failed: {error!r:.200}") from error
