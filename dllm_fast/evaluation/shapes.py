"""What a run's manifest and records must hold, so that damage is named where it is read."""

from collections.abc import Mapping
from types import UnionType
from typing import Any

from dllm_fast.checks import check_choice
from dllm_fast.decoding.scores import SCORES
from dllm_fast.formats.rows import brief
from dllm_fast.search import SEARCHES, Conditions

Json = dict[str, Any]
Shape = Mapping[str, type | UnionType]

_NUMBER = float | int
_MANIFEST: Shape = dict(settings=dict, queries=int, examples=list, data=dict)
_DATA: Shape = dict(source=str, rows=int, digest=str)
_SETTINGS: Shape = {
    **dict.fromkeys(("task", "model", "fingerprint", "dtype"), str),
    **dict.fromkeys(("shots", "gen_length", "steps", "seed", "example_seed", "attention"), int),
    **dict(limit=int | None, positions=list, sampler=dict, search=dict),
}
_QUERY: Shape = dict(id=int, input=str, gold=str)
_SCORED: Shape = dict(seconds=_NUMBER, position=int, forward_passes=int, placements=list)
_PLACEMENT: Shape = dict(position=int, finished=bool, text=str, answer_length=int)
_GRADED: Shape = dict(answer=str | None, correct=bool)
_SCORE_KEYS = [f"{name}_confidence" for name in SCORES]
_SCORE_KEYS_OF_VERSION_1 = ["average_confidence", "decoded_confidence"]


def function_name(function: Any) -> str:
    """All that a run keeps of a function. The brackets tell it from a name of ours."""
    return f"{getattr(function, '__name__', type(function).__name__)}()"


def is_function(stored: object) -> bool:
    return isinstance(stored, str) and stored.endswith("()")


def _check(name: str, value: Any, shape: Shape) -> None:
    if not isinstance(value, dict):
        raise ValueError(f"{name} is {brief(value)}")
    for key, kind in shape.items():
        if key not in value:
            raise ValueError(f"{name} has no {key!r}")
        if not isinstance(value[key], kind):
            raise ValueError(f"{name} has {brief(value[key])} for {key!r}")


def check_manifest(manifest: Json) -> None:
    _check("the manifest", manifest, _MANIFEST)
    settings = manifest["settings"]
    _check("'data'", manifest["data"], _DATA)
    _check("'settings'", settings, _SETTINGS)
    _check("'search'", settings["search"], {"name": str})
    check_choice("search", settings["search"]["name"], SEARCHES)
    if not is_function(settings["score"]):
        check_choice("score", settings["score"], SCORES)
    try:
        Conditions.read(settings)
    except TypeError as error:  # a sampler with a setting that we don't have
        raise ValueError(str(error)) from None


def check_record(record: Any, settings: Json) -> None:
    """All but its traces."""
    _check("the record", record, _QUERY)
    if "error" in record:
        _check("the record", record, {"error": str})
        return
    _check("the record", record, {**_SCORED, "traces": object})
    if not record["seconds"] > 0:
        raise ValueError(f"the record has {brief(record['seconds'])} for 'seconds'")
    placements = record["placements"]
    for position, placement in enumerate(placements):
        _check(f"placement {position}", placement, _PLACEMENT)
    if [placement["position"] for placement in placements] != list(range(settings["shots"] + 1)):
        raise ValueError(f"its placements are not those of a run with {settings['shots']} shots")

    known = set(_SCORE_KEYS_OF_VERSION_1).union(*placements)
    graded = {**_GRADED, **{key: _NUMBER for key in _SCORE_KEYS if key in known}}
    for position, placement in enumerate(placements):
        shape = graded if placement["finished"] else dict.fromkeys(graded, object)
        _check(f"placement {position}", placement, shape)
    finished = [placement["position"] for placement in placements if placement["finished"]]
    every = settings["positions"] if settings["search"]["name"] == "exhaustive" else []
    for position in (record["position"], *every):
        if position not in finished:
            raise ValueError(f"placement {brief(position)} is not finished")
