"""`route --queries`: answers each row of a file, as a JSON line or as a row of `--out`."""

import dataclasses
import json
import sys
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any

import dllm_fast
from dllm_fast.cli.examples import check_examples_fit
from dllm_fast.cli.options import KeyOptions
from dllm_fast.cli.progress import progress_bar
from dllm_fast.declare import values_of
from dllm_fast.formats.answers import AnswerFile, own_columns
from dllm_fast.formats.records import (
    OVERRIDE_COLUMNS,
    example_keys,
    input_of,
    own_examples,
    own_settings,
    read_query_rows,
    system_of,
)
from dllm_fast.formats.rows import EXAMPLES, Record, as_json, columns_among, fold_key, texts_of
from dllm_fast.prompts.wording import other_names, with_system
from dllm_fast.routing.functions import code_digests
from dllm_fast.routing.options import Options
from dllm_fast.routing.settings import Settings, stored_settings

if TYPE_CHECKING:
    from dllm_fast import Model, RouteResult

    Outcome = RouteResult | Exception

_OUR_KEYS = ("query", "error", "text", "finish_reason", "position", "forward_passes", "placements")


@dataclass(frozen=True)
class QueryFile:
    """A file of queries, with everything that is needed to answer them."""

    path: Path
    keys: KeyOptions
    load: Callable[[], "Model"]  # called only after the file's first row has been read
    examples: Sequence[tuple[Any, ...]]
    arguments: Mapping[str, Any]  # the keyword arguments of `route`
    token_budget: int | None

    @cached_property
    def options(self) -> Options:
        return Options.read(**self.arguments)

    def print_lines(self, whole: bool) -> int:
        """Print a JSON line for each row, with traces if `whole`. Return how many rows failed."""
        first, records = self._read()
        options = self.options
        optional = {"fields": bool(options.blanks), "gen_length": _finds_lengths(options)}
        optional |= dict.fromkeys(("parsed", "parse_error"), options.schema is not None)
        optional["settings"] = options.fast
        failures = 0
        answers = self._routed(self._checked_model(first), records)
        with progress_bar("Answered", live=False) as progress:
            for count, (record, outcome) in enumerate(answers, 1):
                failures += isinstance(outcome, Exception)
                print(_line(record, outcome, self.keys.input_key, whole, optional), flush=True)
                if not sys.stdout.isatty():  # on a terminal, the lines show the progress
                    progress(None, f" {count:,} rows")
        return failures

    def write_rows(self, file: AnswerFile) -> int:
        """Write the rows that `file` lacks. Return how many rows failed, earlier ones included."""
        first, records = self._read()
        total = None  # a pipe's length is unknown
        if self.path.is_file():
            total = file.survey(records)
            records = read_query_rows(self.path, self.keys.input_key)
        elif file.is_table:
            held = list(records)  # a pipe can be read only once
            total = file.survey(held)
            records = iter(held)
        else:
            file.survey([first])
        model = self._checked_model(first)
        columns = _answer_columns(self.options)
        with file.open(list(columns), self._identity(model), records) as earlier:
            failed = ["error" in answer for answer in earlier]
            if failed:
                print(f"Resuming after {len(failed):,} row(s).", file=sys.stderr)
            with progress_bar("Answered") as progress:
                for record, outcome in self._routed(model, records):
                    if isinstance(outcome, Exception):
                        cells = {"error": str(outcome)}
                    else:
                        cells = {name: of(outcome) for name, of in columns.items() if of}
                        if mismatch := outcome.winner._mismatch:
                            cells["error"] = f"the answer doesn't match the schema: {mismatch}"
                    failed.append("error" in cells)
                    file.write(record, cells)
                    progress(total and len(failed) / total, f" ({len(failed):,} rows)")
        return sum(failed)

    def _read(self) -> tuple[Record, Iterator[Record]]:
        """Return the first row, and an iterator over all the rows, the first included."""
        records = read_query_rows(self.path, self.keys.input_key)
        first = next(records)
        if not first.has(self.keys.input_key):
            first.value(self.keys.input_key)  # raises, so a wrong key is one error for the file
        return first, chain([first], records)

    def _foreseen(self, known: Iterable[Record]) -> Iterable[Record]:
        """Return all the rows once more, or only the `known` rows of a pipe."""
        return read_query_rows(self.path, self.keys.input_key) if self.path.is_file() else known

    def _checked_model(self, first: Record) -> "Model":
        """Load the model, and raise if the common examples and settings would fail every row."""
        model = self.load()
        try:
            check_examples_fit(model, self.examples, self.arguments, for_rows=True)
        except ValueError:
            own = (row.fields.get(k) for row in self._foreseen([first]) for k in OVERRIDE_COLUMNS)
            if all(cell in (None, "") for cell in own):
                raise
        return model

    def _identity(self, model: "Model") -> dict[str, Any]:
        """Return everything that decides a row's answer, under the names that a refusal uses."""
        return {
            "model": model.fingerprint or model.name,
            "dtype": model.dtype,
            "column names": [fold_key(self.keys.input_key), fold_key(self.keys.output_key)],
            **self._settings(model),
        }

    def _settings(self, model: "Model") -> dict[str, Any]:
        from dllm_fast.routing.resolve import resolve

        # The plan shows what `fast` picks. Without examples here, positions are among a row's own.
        positions = self.options.positions
        options = (
            self.options if self.examples else dataclasses.replace(self.options, positions=None)
        )
        try:
            stored = resolve(model, "", self.examples, options).stored()
        except ValueError:  # only rows with their own examples or settings will get an answer
            stored = stored_settings(values_of(options, Settings))
        stored["positions"] = positions
        if self.options.fast:
            stored["gen_length"] = self.options.gen_length
        functions = code_digests(self.options, "order", "score", "vote")
        return {"examples": self.examples, **stored, **functions}

    def _routed(
        self, model: "Model", records: Iterable[Record]
    ) -> Iterator[tuple[Record, "Outcome"]]:
        """Yield each row with its result, or with the error that it caused."""
        under_way: deque[tuple[Record, ValueError | None]] = deque()
        columns = template_columns(self._foreseen([]), self.options)

        def queries() -> Iterator[Any]:
            for record in records:
                query, fault = None, None  # `route_many` fails a None, which keeps rows in step
                columns.update(template_columns([record], self.options))  # a pipe's come late
                try:
                    query = self._query(record, columns)
                except ValueError as error:
                    fault = error
                under_way.append((record, fault))
                yield query

        budget = self.token_budget
        if budget is None and not self.path.is_file():
            budget = 1  # whoever writes to a pipe may be waiting for each answer
        for outcome in self._answers(model, queries(), budget):
            record, fault = under_way.popleft()
            yield record, fault or outcome

    def _query(self, record: Record, columns: Collection[str]) -> dict[str, Any]:
        return as_query(record, self.keys, self.options, columns)

    def _answers(
        self, model: "Model", queries: Iterable[Any], token_budget: int | None
    ) -> Iterator["Outcome"]:
        return dllm_fast.route_many(
            model, queries, self.examples, token_budget=token_budget, **self.arguments
        )


def template_columns(records: Iterable[Record], options: Options) -> set[str]:
    """Return the names in the template's braces that are columns of any of these rows."""
    names = other_names(options.template, options.blanks)
    return {n for record in (records if names else ()) for n in columns_among(names, record.fields)}


def as_query(
    record: Record, keys: KeyOptions, options: Options, columns: Collection[str]
) -> dict[str, Any]:
    """Return a row as a query of `route_many`. The row must have the template's `columns`."""
    used = example_keys(keys.input_key, keys.output_key, options.blanks)
    names = other_names(options.template, options.blanks)
    settings = own_settings(record, [*used, *names])
    if "blanks" in settings:
        raise ValueError(f"{record.where}: the blanks are the same for all rows; use --blank")
    if "template" in settings:
        names, columns = other_names(str(settings["template"]), options.blanks), ()
    for name in sorted(columns):
        record.value(name)  # raises, so that the braces don't reach the model in place of the text
    if system := system_of(record, names):
        instruction = str(settings.get("instruction", options.instruction))
        settings["instruction"] = with_system(instruction, system)
    query = {**texts_of(input_of(record, keys.input_key, names)), "settings": settings}
    examples = own_examples(record, used, names)
    return query if examples is None else query | {EXAMPLES: examples}


def _finds_lengths(options: Options) -> bool:
    """Return whether each query gets a length of its own."""
    return options.gen_length == "auto" or (options.fast and options.choices is None)


def _answer_columns(options: Options) -> dict[str, Callable[["RouteResult"], Any] | None]:
    """Return the columns that `--out` adds, each with the function that reads it from a result."""
    score = str(options.score or Options.score)

    def share(choice: str) -> Callable[["RouteResult"], float | None]:
        return lambda result: (result.winner.probabilities or {}).get(choice)

    def field(name: str) -> Callable[["RouteResult"], str]:
        return lambda result: result.fields[name]

    about: dict[str, Callable[[RouteResult], Any] | None] = {
        "position": lambda result: result.position,
        "confidence": lambda result: result.winner.scores[score],
        "finish_reason": lambda result: result.winner.finish_reason,
        **({"gen_length": attrgetter("gen_length")} if _finds_lengths(options) else {}),
        "error": None,
        **{f"p({choice})": share(choice) for choice in options.choices or ()},
    }
    blanks = {f"{n}_blank" if fold_key(n) in about else n: field(n) for n in options.blanks or ()}
    return {**(blanks or {"answer": attrgetter("text")}), **about}


def _line(
    record: Record, outcome: "Outcome", key: str, whole: bool, optional: Mapping[str, bool]
) -> str:
    """Return a row's JSON line: its own columns, followed by its result or its error.

    `optional` says which of the result's optional keys are in use. A column with the name of a key
    in use is renamed, and a column with the name of an unused key replaces that key.
    """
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
    """Return a result as a dict without traces or input ids.

    Traces can take megabytes, so they are emptied before the result is converted.
    """
    emptied = [dataclasses.replace(p, trace=p.trace[:0]) for p in result.placements]
    outcome = dataclasses.replace(result, placements=emptied).to_dict()
    for placement in outcome["placements"]:
        del placement["trace"], placement["input_ids"]
    return outcome
