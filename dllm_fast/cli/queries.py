"""`route --queries`: from the rows of a file to a line or a row for each."""

import dataclasses
import json
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any

import dllm_fast
from dllm_fast.cli.options import KeyOptions
from dllm_fast.formats.answers import AnswerFile, own_columns
from dllm_fast.formats.records import example_keys, own_examples, query_of, read_query_rows
from dllm_fast.formats.rows import EXAMPLES, Record, as_json, fold_key
from dllm_fast.prompts.wording import TEMPLATE, checked_blanks
from dllm_fast.routing.options import Options

if TYPE_CHECKING:
    from dllm_fast.models.model import Model
    from dllm_fast.routing.results import RouteResult

    Outcome = RouteResult | Exception

_OUR_KEYS = ("query", "error", "text", "position", "forward_passes", "placements")


@dataclass(frozen=True)
class QueryFile:
    """Both ways of answering it return how many rows failed."""

    path: Path
    keys: KeyOptions
    load: Callable[[], "Model"]  # called once the file has shown itself readable
    examples: Sequence[tuple[str, ...]]
    options: Mapping[str, Any]
    token_budget: int | None

    def print_lines(self, whole: bool) -> int:
        first, records = self._read()
        failures, settings = 0, Options.read(**self.options)
        optional = {"fields": bool(settings.blanks), "gen_length": _finds_lengths(settings)}
        optional |= {"settings": settings.fast, "parsed": settings.schema is not None}
        for record, outcome in self._routed(self.load(), chain([first], records)):
            failures += isinstance(outcome, Exception)
            print(_line(record, outcome, self.keys.input_key, whole, optional), flush=True)
        return failures

    def write_rows(self, file: AnswerFile) -> int:
        first, rest = self._read()
        records: Iterator[Record] = chain([first], rest)
        if self.path.is_file():
            file.survey(records)
            records = read_query_rows(self.path, self.keys.input_key)
        elif file.is_table:
            file.survey(held := list(records))
            records = iter(held)
        else:
            file.survey([first])
        model, settings = self.load(), Options.read(**self.options)
        columns = _answer_columns(settings)
        with file.open(list(columns), self._identity(model, settings), records) as earlier:
            failed = ["error" in answer for answer in earlier]
            if failed:
                print(f"Resuming after {len(failed):,} row(s).", file=sys.stderr)
            for record, outcome in self._routed(model, records):
                failed.append(isinstance(outcome, Exception))
                if isinstance(outcome, Exception):
                    file.write(record, {"error": str(outcome)})
                else:
                    file.write(record, {name: of(outcome) for name, of in columns.items() if of})
        return sum(failed)

    def _read(self) -> tuple[Record, Iterator[Record]]:
        records = read_query_rows(self.path, self.keys.input_key)
        first = next(records)
        if not first.has(self.keys.input_key):  # one error, and not one for each row
            first.value(self.keys.input_key)
        return first, records

    def _identity(self, model: "Model", settings: Options) -> dict[str, Any]:
        """All that decides a row's answer, by the name that a refusal gives it."""
        from dllm_fast.routing.resolve import resolve

        # The plan shows what `fast` picks. Rows may bring examples, so positions stay as given.
        plan = resolve(model, "", self.examples, dataclasses.replace(settings, positions=None))
        stored = plan.stored() | {"positions": settings.positions}
        if settings.fast:
            stored["gen_length"] = settings.gen_length
        return {
            "model": model.fingerprint or model.name,
            "dtype": model.dtype,
            "column names": [fold_key(self.keys.input_key), fold_key(self.keys.output_key)],
            "examples": self.examples,
            **stored,
        }

    def _routed(
        self, model: "Model", records: Iterable[Record]
    ) -> Iterator[tuple[Record, "Outcome"]]:
        """Each row with its result, or with what is wrong with it."""
        under_way: deque[tuple[Record, ValueError | None]] = deque()
        blanks = checked_blanks(self.options.get("template", TEMPLATE), self.options.get("blanks"))
        names = example_keys(self.keys.input_key, self.keys.output_key, blanks)

        def queries() -> Iterator[Any]:
            for record in records:
                query, fault = None, None  # None is no query, so it keeps the row's turn and fails
                try:
                    query = {
                        "input": query_of(record, names[0]),
                        EXAMPLES: own_examples(record, *names),
                    }
                except ValueError as error:
                    fault = error
                under_way.append((record, fault))
                yield query

        budget = self.token_budget
        if budget is None and not self.path.is_file():
            budget = 1  # whoever writes to a pipe may be waiting for each answer
        for outcome in dllm_fast.route_many(
            model, queries(), self.examples, token_budget=budget, **self.options
        ):
            record, fault = under_way.popleft()
            yield record, fault or outcome


def _finds_lengths(settings: Options) -> bool:
    return settings.gen_length == "auto" or (settings.fast and settings.choices is None)


def _answer_columns(settings: Options) -> dict[str, Callable[["RouteResult"], Any] | None]:
    """The columns that `--out` adds, and how each is read from a result."""
    score = str(settings.score or Options.score)

    def share(choice: str) -> Callable[["RouteResult"], float]:
        return lambda result: (result.winner.probabilities or {})[choice]

    def field(name: str) -> Callable[["RouteResult"], str]:
        return lambda result: result.fields[name]

    about: dict[str, Callable[[RouteResult], Any] | None] = {
        "position": lambda result: result.position,
        "confidence": lambda result: result.winner.scores[score],
        "finish_reason": lambda result: result.winner.finish_reason,
        **({"gen_length": attrgetter("gen_length")} if _finds_lengths(settings) else {}),
        "error": None,
        **{f"p({choice})": share(choice) for choice in settings.choices or ()},
    }
    blanks = {f"{n}_blank" if fold_key(n) in about else n: field(n) for n in settings.blanks or ()}
    return {**(blanks or {"answer": attrgetter("text")}), **about}


def _line(
    record: Record, outcome: "Outcome", key: str, whole: bool, optional: Mapping[str, bool]
) -> str:
    """`optional` says which of some keys of ours are in use. The others yield to a row's own."""
    try:
        query = record.text(key)
    except ValueError:
        query = None
    if isinstance(outcome, Exception):
        ours = {"error": str(outcome)}
    else:
        ours = outcome.to_dict() if whole else _without_traces(outcome)
    used = (EXAMPLES,) if query is None else (EXAMPLES, fold_key(key))
    others = [cell for cell in record.cells if fold_key(cell[0]) not in used]
    own = own_columns(others, [*_OUR_KEYS, *filter(optional.get, optional)])
    ours = {name: value for name, value in ours.items() if name not in own}
    own["query"] = query
    return f"{as_json(own)[:-1]}, {json.dumps(ours)[1:]}"  # the json module is faster on traces


def _without_traces(result: "RouteResult") -> dict[str, Any]:
    """A trace is megabytes as JSON, so it is emptied before that is made of it."""
    emptied = [dataclasses.replace(p, trace=p.trace[:0]) for p in result.placements]
    outcome = dataclasses.replace(result, placements=emptied).to_dict()
    for placement in outcome["placements"]:
        del placement["trace"], placement["input_ids"]
    return outcome
