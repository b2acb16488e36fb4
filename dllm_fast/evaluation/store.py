"""A run on disk: manifest.json, and a file of records for each rank."""

import json
import os
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from dllm_fast.decoding.history import History
from dllm_fast.decoding.scores import SCORES
from dllm_fast.evaluation.placements import pick, restore
from dllm_fast.evaluation.record_files import read_records
from dllm_fast.evaluation.shapes import Json, check_manifest, is_function
from dllm_fast.evaluation.traces import from_traces, history
from dllm_fast.routing.results import Placement
from dllm_fast.routing.settings import defaults
from dllm_fast.search import Conditions

FORMAT, VERSION = "dllm-fast run", 2
_OLD_PROMPT = (
    "a run of version 1 ended no query with a space, and route() may keep one before answers like "
    "these; run eval again to measure the prompt that you will use"
)
MANIFEST = "manifest.json"
_OTHER_ROWS = r"Vanilla|Prefix|Random|Position \d+|Best static|Vote|Oracle|Routed.*"

Score = Callable[[Placement], float]


class AddedScore(NamedTuple):
    function: Score
    picks: dict[int, int]  # by query


@dataclass(frozen=True)
class Run:
    """A stored run, from `evaluate` or `read_run`.

    Attributes:
        folder: Where it is stored.
        manifest: The content of manifest.json: settings, examples, data, versions and hardware.
        settings: The manifest's settings. One that is newer than the run has its default.
        records: A dict for each query, in the order of their ids. Each has "id" (the row's index
            in the data), "input" and "gold". One that failed has an "error". The others have
            "position" (the winner), "forward_passes", "seconds", "shared" (true if the seconds
            are a share of passes that served other queries too) and "placements". Those are dicts
            with "position", "finished", "text", "answer_length", "finish_reason" and
            "probabilities" as in `Placement`, "NAME_confidence" for each score, "answer" (what a
            vote counts) and "correct". Version 1 has only the average and decoded scores, and no
            "shared", "finish_reason" or "probabilities".

    >>> record = read_run("tests/stored/run-v1").records[0]
    >>> record["input"], record["placements"][record["position"]]["correct"]
    ('Japan', False)
    """

    folder: Path
    manifest: Json = field(repr=False)
    records: list[Json] = field(repr=False)  # read their traces through `histories`
    added_scores: Mapping[str, AddedScore] = field(default_factory=dict, repr=False)
    functions: Json = field(default_factory=dict, repr=False)  # its score and vote, if at hand

    @property
    def settings(self) -> Json:
        return self.manifest["settings"]

    def summary(self) -> Json:
        """The verdict, accuracies and costs, as `dllm-fast report --json` prints them.

        >>> summary = read_run("tests/stored/run-v1").summary()
        >>> summary["verdict"]["method"], summary["accuracy"]["Decoded confidence"] * 12
        ('Vanilla', 5.0)
        """
        from dllm_fast.evaluation.metrics import summarize  # which reads runs

        return summarize(self)

    def like(self, *, score: Score | None = None, vote: Callable[[str], Any] | None = None) -> Json:
        """Keyword arguments with which `route` and `route_many` answer as this run's verdict says.

        They are its examples in their order, its wording, length, sampler and choices, and the
        positions, score, vote and search of the verdict's method. The model is yours to match.

        Args:
            score: The function that the run was made with, if it was. A run stores only its name.
            vote: Likewise.

        >>> like = read_run("tests/stored/run-v1").like()  # route(model, query, **like)
        >>> like["examples"], like["positions"]
        ([('France', 'Paris'), ('Egypt', 'Cairo')], [2])
        """
        from dllm_fast.evaluation.verdict import route_arguments  # which reads runs

        if (
            self.manifest.get("version") == 1
            and " {output}" in self.settings["template"]
            and not all(output[:1].isalpha() for _, output in self.manifest["examples"])
        ):
            warnings.warn(_OLD_PROMPT, stacklevel=2)
        given = {name: f for name, f in (("score", score), ("vote", vote)) if f is not None}
        return route_arguments(self, self.functions | given)

    @property
    def scored(self) -> list[Json]:
        return [record for record in self.records if "error" not in record]

    @property
    def exhaustive(self) -> bool:
        # Whether every placement of every query was decoded.
        settings = self.settings
        every = len(settings["positions"]) == settings["shots"] + 1
        return every and settings["search"]["name"] == "exhaustive"

    @property
    def conditions(self) -> Conditions:
        # Of a calibration on this run.
        if is_function(self.settings["score"]) or self.settings.get("choices"):
            raise ValueError(
                f"{self.folder} was made with choices or a score function, which need every "
                "placement, so there is no search to calibrate"
            )
        return Conditions.read(self.settings)

    def histories(self, record: Json) -> dict[int, History]:
        # Of a record's finished placements, by position.
        return from_traces(record, lambda stored, trace: history(stored, trace, self.settings))


class StoredHistories:
    """Those of each scored query, read as they are reached and as often as they are asked for."""

    def __init__(self, run: Run) -> None:
        self.run, self.records = run, run.scored

    def __len__(self) -> int:
        return len(self.records)

    def __iter__(self) -> Iterator[dict[int, History]]:
        return map(self.run.histories, self.records)


def read_run(folder: str | os.PathLike[str], scores: Mapping[str, Score] | None = None) -> Run:
    """Open a stored run, finished or not. It needs no model.

    Args:
        folder: One that `evaluate` or `dllm-fast eval` wrote.
        scores: More rows for its summary and verdict, by name. Each is a function of a `Placement`,
            as `route` takes for `score`. It can read `trace`, `tokens`, `input_ids` and
            `forward_passes` only if the run was made with `traces`.

    >>> run = read_run("tests/stored/run-v1", {"Latest": lambda placement: placement.position})
    >>> run.summary()["accuracy"]["Latest"] * 12
    8.0
    """
    folder = Path(folder)
    manifest = read_manifest(folder)
    records = sorted(read_records(folder, manifest), key=lambda record: record["id"])
    run = Run(folder, manifest, records)
    return run if scores is None else replace(run, added_scores=_add_scores(run, scores))


def _add_scores(run: Run, scores: Mapping[str, Score]) -> dict[str, AddedScore]:
    if not isinstance(scores, Mapping) or not all(map(callable, scores.values())):
        raise ValueError(f"scores must map each row's name to a function, got {scores!r:.80}")
    if scores and (search := run.settings["search"]["name"]) != "exhaustive":
        raise ValueError(f"a score needs every placement, and {run.folder} searched by {search}")
    taken = "|".join([*(score.method for score in SCORES.values()), _OTHER_ROWS])
    for name in scores:
        if not isinstance(name, str) or re.fullmatch(taken, name):
            raise ValueError(f"{name!r} can't name a new row of a report; choose another name")
    added = {name: AddedScore(function, {}) for name, function in scores.items()}
    for record in run.scored if added else ():
        placements = list(from_traces(record, restore).values())
        for function, picks in added.values():
            picks[record["id"]] = pick(function, placements)
    return added


def read_manifest(folder: Path) -> Json:
    path = folder / MANIFEST
    if not path.is_file():
        raise ValueError(f"{folder} has no {MANIFEST}, so it is not a run; make one with eval")
    try:
        manifest = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is damaged: {error}") from error
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise ValueError(f"{path} was not written by dllm-fast eval")
    if manifest.get("version") not in range(1, VERSION + 1):
        raise ValueError(
            f"{path} has format version {manifest.get('version')!r}, and this release reads up to "
            f"{VERSION}; upgrade dllm-fast"
        )
    try:
        if isinstance(settings := manifest.get("settings"), dict):
            _add_defaults(settings)
        check_manifest(manifest)
    except ValueError as error:
        raise ValueError(f"{path} is damaged: {error}") from None
    return manifest


def _add_defaults(settings: Json) -> None:
    """A setting that is newer than the run was at its default."""
    settings |= {name: value for name, value in defaults().items() if name not in settings}
    if isinstance(settings["sampler"], dict):
        settings["sampler"] = defaults()["sampler"] | settings["sampler"]
