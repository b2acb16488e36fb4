"""Declares what a run stores. msgspec checks the files against these types, and mypy the code.

The types are dicts because `Run` hands them to users as dicts. Older versions are upgraded here, as
they are read, so that no other module knows of them.
"""

from numbers import Real
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, NotRequired, TypedDict, TypeGuard, cast

import msgspec
import numpy as np

from dllm_fast.checks import check_choice
from dllm_fast.declare import function_name, is_function
from dllm_fast.decoding.flaws import Flaw, least_flawed
from dllm_fast.decoding.scores import SCORES
from dllm_fast.models import identity
from dllm_fast.routing.settings import defaults
from dllm_fast.search import SEARCHES, Conditions

FORMAT, VERSION = "dllm-fast run", 5

Json = dict[str, Any]
Seconds = Annotated[float, msgspec.Meta(gt=0)]

# What runs did before each setting existed. A setting that isn't here was at today's default.
_BEFORE: Json = dict(fast=False, chat=False, vote=None, choices=None, own_examples=None)
_SAMPLER_BEFORE: Json = dict(cache=None, refresh_every=None, stop_early=False, share_examples=False)


class Data(TypedDict):
    """The identity of the rows from which a run's queries were drawn."""

    source: str
    rows: int
    digest: str


class Manifest(TypedDict):
    """The content of a run's manifest.json."""

    format: str
    version: int
    settings: Json  # the settings of `route`, and the others in `_RequiredSettings`
    queries: int
    examples: list[list[Any]]  # those of each query that brings none, in the form of `Pairs`
    data: Data
    versions: dict[str, str | None]
    hardware: Json
    run: NotRequired[str]  # the run's name, which each record repeats; version 1 has none
    grader: NotRequired[int]  # the version of the task's grader
    # These exist since version 3. They don't identify a run, so a resuming command updates them.
    loading: NotRequired[dict[str, str]]  # the arguments of `load`
    columns: NotRequired[dict[str, str]]  # input_key and output_key


class _NamedSearch(TypedDict):
    name: str


class _RequiredSettings(TypedDict):
    """The settings that reading a run relies on."""

    task: str
    model: str
    fingerprint: str
    dtype: str
    shots: int
    gen_length: int | Literal["auto"]
    steps: int | None
    positions: list[int]
    sampler: Json
    search: _NamedSearch
    limit: int | None
    seed: int
    example_seed: int
    attention: int
    own_examples: NotRequired[str | None]  # a digest of the examples that the rows bring


class StoredPlacement(TypedDict):
    """A placement as a run stores it.

    A key that is also an attribute of `Placement` is copied from and to that attribute. A key that
    isn't required reads as None where a run lacks it, so a new key needs only a line here.
    """

    position: int
    finished: bool
    text: str
    flaw: NotRequired[Flaw | None]  # before version 5, an empty answer could win like any other
    parse_error: NotRequired[str | None]
    answer_length: int
    finish_reason: NotRequired[str | None]
    probabilities: NotRequired[dict[str, float] | None]
    fields: NotRequired[dict[str, str] | None]
    average_confidence: float | None
    decoded_confidence: float | None
    answer_confidence: NotRequired[float | None]
    masked_confidence: NotRequired[float | None]
    least_confidence: NotRequired[float | None]
    answer: str | None
    correct: bool | None


class Trace(TypedDict):
    """The course of one placement's decode. If unfinished, it has only an empty `unmask_step`."""

    unmask_step: list[int]
    step_confidence: NotRequired[list[float]]
    token_confidence: NotRequired[list[float]]
    masked_confidence: NotRequired[list[float] | None]
    # Only a run with `traces` has the rest.
    input_ids: NotRequired[list[int]]
    tokens: NotRequired[list[int]]
    forward_passes: NotRequired[int]
    trace: NotRequired[str]  # float32 in base64: exact, at a quarter of its size as text


class StoredFlow(TypedDict):
    """A query's attention flow by position, with None for a placement that did not finish."""

    by_layer: list[list[list[float]] | None]
    rollout: list[list[float] | None]


class Location(NamedTuple):
    """The line that holds a record. The record's large traces stay there until they are needed."""

    path: Path
    number: int
    offset: int

    def __str__(self) -> str:
        return f"{self.path}, line {self.number}"

    def traces(self) -> list[Trace]:
        with self.path.open("rb") as file:
            file.seek(self.offset)
            return msgspec.json.decode(file.readline(), type=_Traces)["traces"]

    def damaged(self, cause: object) -> ValueError:
        """Return the error for a line that can't be read."""
        return ValueError(
            f"{self} is damaged ({cause}); delete that line, and the same eval command will redo "
            "its query"
        )

    def foreign(self, sign: str) -> ValueError:
        """Return the error for a line of another run. `sign` says what gave the line away."""
        return ValueError(
            f"{self}: {sign}, so the folder holds another run's records; move them out of it"
        )


class BaseRecord(TypedDict):
    """The fields that every query's record has."""

    run: NotRequired[str]
    id: int
    input: str
    gold: str
    examples: NotRequired[list[list[Any]]]  # the row's own examples


class FailedRecord(BaseRecord):
    error: str


class _ScoredFields(BaseRecord):
    """The fields of a query that was decoded and graded, apart from its traces."""

    seconds: Seconds
    shared: NotRequired[bool]
    static_seconds: NotRequired[Seconds]
    attention: NotRequired[StoredFlow]
    position: int
    forward_passes: int
    placements: list[StoredPlacement]


class ScoredRecord(_ScoredFields):
    traces: Location | list[Trace]


class _ScoredOnDisk(_ScoredFields):
    traces: list[Any]


class _Traces(TypedDict):
    traces: list[Trace]


class _Error(TypedDict):
    error: NotRequired[str]


QueryRecord = ScoredRecord | FailedRecord

_TRACES_KEY, _TRACES_END = b',"traces":[', b"]}]}\n"
_SCORED = msgspec.json.Decoder(_ScoredOnDisk)
_OPTIONAL = [
    key for key in StoredPlacement.__annotations__ if key in StoredPlacement.__optional_keys__
]
_LATER_SCORES = [key for key in _OPTIONAL if key.endswith("_confidence")]
_KNOWN_WHEN_FINISHED = ("correct", "average_confidence", "decoded_confidence")


def is_scored(record: QueryRecord) -> TypeGuard[ScoredRecord]:
    return "error" not in record


def is_constrained(settings: Json) -> bool:
    return settings["schema"] is not None or settings["regex"] is not None


def flaw_of(placement: StoredPlacement, settings: Json) -> Flaw | None:
    """Return an answer's flaw. Runs before version 5 store none, and knew only answers cut off."""
    cut_off = is_constrained(settings) and placement.get("finish_reason") == "length"
    return "cut_off" if cut_off else placement.get("flaw")


def contenders(record: ScoredRecord, settings: Json) -> list[StoredPlacement]:
    """Return the placements that may win, which are those that `route` chooses among."""
    placements = record["placements"]
    flaws = {p["position"]: flaw_of(p, settings) for p in placements if p["finished"]}
    return [placements[position] for position in least_flawed(flaws)]


def winner(record: ScoredRecord) -> StoredPlacement:
    return record["placements"][record["position"]]


def confidence(placement: StoredPlacement, score: str) -> Any:
    """Return a placement's score, or None if it is unfinished or the run predates the score."""
    return placement.get(f"{score}_confidence")


def plain(value: Any) -> Any:
    """Return what JSON holds in place of a NumPy number or a function."""
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, Real):
        return float(value)
    if callable(value):
        return function_name(value)
    raise ValueError(f"a run can't store {value!r:.80}")


def parse_manifest(content: Json) -> Manifest:
    """Check a manifest's content, and fill in whatever its version lacks."""
    manifest = msgspec.convert(content, Manifest)
    settings = manifest["settings"]
    msgspec.convert(settings, _RequiredSettings)
    earlier = defaults() | _BEFORE
    settings |= {name: value for name, value in earlier.items() if name not in settings}
    settings["sampler"] = earlier["sampler"] | _SAMPLER_BEFORE | settings["sampler"]
    if settings["choices"] and not settings["weigh"]:  # runs before version 5 left it open
        settings["weigh"] = "contrast"
    check_choice("search", settings["search"]["name"], SEARCHES)
    if not is_function(settings["score"]):
        check_choice("score", settings["score"], SCORES)
    try:
        Conditions.read(settings)
    except TypeError as error:  # a sampler with a setting that we don't have
        raise ValueError(str(error)) from None
    manifest["loading"] = manifest.get("loading") or _likely_loading(settings)
    manifest.setdefault("columns", {})
    return manifest


def _likely_loading(settings: Json) -> dict[str, str]:
    """Guess the arguments of `load` for a run that doesn't store them.

    The stored name of a model is a hub id, or the last part of a folder's path.
    """
    found = {"name": settings["model"], "dtype": settings["dtype"]}
    for kind in ("int8", "fp8"):  # the only kinds that version 2 had
        if identity.part("quantization", kind) in settings["fingerprint"]:
            found["quantize"] = kind
    return {name: value for name, value in found.items() if value}


def parse_record(text: bytes, line: Location) -> QueryRecord:
    """Return the record on a line, with its location in place of its traces.

    Raises msgspec's `DecodeError` for text that isn't JSON, and its `ValidationError` for JSON that
    isn't a record.
    """
    # Traces are most of a line. Where they stand last, as we write them, they aren't even scanned.
    if text.endswith(_TRACES_END) and b"\0" not in text and (start := text.find(_TRACES_KEY)) > 0:
        text = text[:start] + _TRACES_KEY + b"]}"
    try:
        record = cast(ScoredRecord, _SCORED.decode(text))
    except msgspec.ValidationError:
        if not msgspec.json.decode(text, type=_Error):
            raise
        return msgspec.json.decode(text, type=FailedRecord)
    record["traces"] = line
    record.setdefault("shared", False)
    for placement in record["placements"]:
        for key in _OPTIONAL:
            cast(Json, placement).setdefault(key, None)
    return record


def encode_record(record: QueryRecord) -> bytes:
    """Return a record as a line of JSON, with its traces last so that a reader can skip them."""
    traces_last = dict(sorted(record.items(), key=lambda item: item[0] == "traces"))
    return msgspec.json.encode(traces_last, enc_hook=plain) + b"\n"


def check_placements(record: ScoredRecord, settings: Json) -> None:
    """Raise if a record's placements contradict the run's settings, or lack a grade or score."""
    placements = record["placements"]
    if [placement["position"] for placement in placements] != list(range(settings["shots"] + 1)):
        raise ValueError(f"its placements are not those of a run with {settings['shots']} shots")
    finished = {p["position"]: p for p in placements if p["finished"]}
    every = settings["positions"] if settings["search"]["name"] == "exhaustive" else []
    for position in (record["position"], *every):
        if position not in finished:
            raise ValueError(f"placement {position} is not finished")
    scores = [key for key in _LATER_SCORES if winner(record).get(key) is not None]
    for position, placement in finished.items():
        for key in (*_KNOWN_WHEN_FINISHED, *scores):
            if placement.get(key) is None:
                raise ValueError(f"placement {position} has no {key!r}")
