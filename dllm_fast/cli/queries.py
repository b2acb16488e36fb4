"""`route --queries`: from the rows of a file to a line or a row for each."""

import dataclasses
import json
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dllm_fast.cli.options import KeyOptions
from dllm_fast.formats.answers import AnswerFile
from dllm_fast.formats.records import EXAMPLES, own_examples, query_of, read_query_rows
from dllm_fast.formats.rows import Record, as_written, fold_key

if TYPE_CHECKING:
    from dllm_fast.routing.results import RouteResult

    Outcome = RouteResult | Exception
    Routes = Callable[[Iterator[Any]], Iterator[Outcome]]

_ANSWER_KEYS = ("answer", "position", "confidence", "finish_reason", "error")
_OUR_KEYS = ("query", "error", "text", "position", "forward_passes", "placements")


def route_rows(
    path: Path, keys: KeyOptions, routes: "Routes"
) -> Iterator[tuple[Record, "Outcome"]]:
    """Each row with its result, or with what is wrong with it."""
    records = read_query_rows(path, keys.input_key)
    first = next(records)
    first.value(keys.input_key)  # a wrong column name is one error, not one for each row
    under_way: deque[tuple[Record, ValueError | None]] = deque()

    def queries() -> Iterator[Any]:
        for record in chain([first], records):
            query, fault = None, None  # None is no query, so it keeps the row's turn and fails
            try:
                text = query_of(record, keys.input_key)
                query = {
                    "input": text,
                    EXAMPLES: own_examples(record, keys.input_key, keys.output_key),
                }
            except ValueError as error:
                fault = error
            under_way.append((record, fault))
            yield query

    for outcome in routes(queries()):
        record, fault = under_way.popleft()
        yield record, fault or outcome


def _columns(record: Record, *but: str) -> dict[str, Any]:
    dropped = [fold_key(key) for key in but]
    kept = ((key, value) for key, value in record.fields.items() if key not in dropped)
    return {getattr(key, "written", key): as_written(value) for key, value in kept}


def _avoiding(reserved: Iterable[str], columns: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    """`columns`, with `prefix` before each name that is `reserved`."""
    renamed, taken = {}, {fold_key(key) for key in reserved}
    for key, value in columns.items():
        while fold_key(key) in taken:
            key = prefix + key
        renamed[key] = value
        taken.add(fold_key(key))
    return renamed


def print_line(record: Record, outcome: "Outcome", key: str, whole: bool) -> None:
    try:
        query = record.text(key)
    except ValueError:
        query = None
    if isinstance(outcome, Exception):
        ours = {"error": str(outcome)}
    else:
        ours = outcome.to_dict() if whole else _without_traces(outcome)
    own = _avoiding(_OUR_KEYS, _columns(record, key, EXAMPLES), "row_")
    print(json.dumps({**own, "query": query, **ours}, default=str), flush=True)


def _without_traces(result: "RouteResult") -> dict[str, Any]:
    """A trace is megabytes as JSON, so it is emptied before that is made of it."""
    emptied = [dataclasses.replace(p, trace=p.trace[:0]) for p in result.placements]
    outcome = dataclasses.replace(result, placements=emptied).to_dict()
    for placement in outcome["placements"]:
        del placement["trace"], placement["input_ids"]
    return outcome


class RowWriter:
    """The first row settles the names, so that no column holds both the user's values and ours."""

    def __init__(self, file: AnswerFile, score: str, choices: Iterable[str]) -> None:
        self._file, self._score, self._choices = file, score, list(choices)
        self._names: list[str] = []

    def write(self, record: Record, outcome: "Outcome") -> None:
        own = _columns(record, EXAMPLES)
        if not self._names:
            wanted = dict.fromkeys([*_ANSWER_KEYS, *(f"p({choice})" for choice in self._choices)])
            self._names = list(_avoiding(own, wanted, "routed_"))
        ours: dict[str, Any] = dict(zip(self._names, self._values(outcome), strict=True))
        self._file.write(_avoiding(self._names, own, "row_") | ours)

    def _values(self, outcome: "Outcome") -> list[Any]:
        if isinstance(outcome, Exception):
            return [None, None, None, None, str(outcome), *[None] * len(self._choices)]
        won = outcome.winner
        shares = (won.probabilities or {}).values()
        return [won.text, won.position, won.scores[self._score], won.finish_reason, None, *shares]
