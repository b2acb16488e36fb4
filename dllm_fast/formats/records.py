"""Opens users' data files, and hands each file to the reader of its format."""

import gzip
import io
import json
import os
import sys
import zlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from dllm_fast.formats.binary import read_parquet, read_workbook
from dllm_fast.formats.rows import (
    EXAMPLES,
    ROW_LIMIT,
    Input,
    Number,
    Pairs,
    Record,
    Unusable,
    as_json,
    columns_among,
    composed,
    fold_key,
    folded,
    kind,
    listing,
    texts_of,
    with_columns,
)
from dllm_fast.formats.text import Lines, Numbered, read_text

File = str | os.PathLike[str]

# The columns in which a row brings its own examples or settings, in place of the command's.
OVERRIDE_COLUMNS = (EXAMPLES, "choices", "settings")

_ROLES = {"input": "user", "output": "assistant"}
_SYSTEM_ROLES = ("system", "developer")
_NO_TEXT = "comes with a system message that is no text"
_STDIN = "-"
_BINARY = {".parquet": read_parquet, ".xlsx": read_workbook}


def read_records(
    path: File, keys: Sequence[str] = ("input", "output"), *, queries: bool = False
) -> Iterator[Record]:
    """Yield the rows of a file, reading JSON Lines, CSV and Parquet only as far as asked.

    `keys` are the columns that will be used. A file of `queries` may be plain text, with an input
    on each line. Content that can't be understood is a one-line ValueError with the file, the place
    and the cause.
    """
    name = "standard input" if os.fspath(path) == _STDIN else os.fspath(path)
    zipped = name.lower().endswith(".gz")
    suffix = Path(name.lower().removesuffix(".gz")).suffix
    record = None
    try:
        with _open(path, zipped) as file:
            if suffix in _BINARY:
                records = _BINARY[suffix](file, name, keys)
            else:
                lines = _decoded(file, name)
                live = not file.seekable()
                size = 0 if os.fspath(path) == _STDIN else os.path.getsize(path)
                records = read_text(
                    lines, name, suffix, keys, queries=queries, live=live, size=size
                )
            for record in _with_turns(records, keys):
                yield record
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"{name} can't be read as gzip ({error})") from None
    if record is None:
        raise ValueError(f"{name}, line 1: the file has no rows of data")


def example_keys(
    input_key: str, output_key: str, blanks: Collection[str] | None
) -> tuple[str, ...]:
    """Return the columns of an example: the input's, then the output's or each blank's."""
    if blanks and "output" not in blanks and output_key != "output":
        raise ValueError("each blank is read from the column of its own name; drop the output key")
    outputs = [output_key if name == "output" else name for name in blanks or ["output"]]
    return input_key, *outputs


def columns_of(record: Record, names: Collection[str]) -> dict[str, str]:
    """Return the row's text for each of a template's `names` that is one of the row's columns."""
    return {name: record.text(name) for name in columns_among(names, record.fields)}


def input_of(record: Record, key: str, names: Collection[str] = ()) -> Input:
    """Return a row's input with the columns among a template's `names`, or raise if it is empty."""
    given = with_columns(record.text(key), columns_of(record, names))
    if not any(texts_of(given).values()):
        raise _empty(record, key)
    return given


def example_of(
    record: Record, input_key: str | None, output_keys: Sequence[str], names: Collection[str] = ()
) -> tuple[Any, ...]:
    """Return a row as an example, or raise if its input or one of its outputs is empty.

    `input_key` is None for a template that has no {input}.
    """
    if input_key is None:
        given = with_columns("", columns_of(record, names))
    else:
        given = input_of(record, input_key, names)
    outputs = list(map(record.text, output_keys))
    if "" in outputs:
        raise _empty(record, output_keys[outputs.index("")])
    return given, *outputs


def read_pairs(path: File, input_key: str = "input", output_key: str = "output") -> Pairs:
    records = read_records(path, (input_key, output_key))
    return [example_of(record, input_key, [output_key]) for record in records]


def read_query_rows(path: File, key: str = "input") -> Iterator[Record]:
    return read_records(path, (key,), queries=True)


def own_examples(record: Record, keys: Sequence[str], names: Collection[str] = ()) -> Pairs | None:
    """Return the examples in a row's `examples` column, or None if the row has none.

    The column holds a list of pairs or of objects, or such a list as JSON text. An object has the
    `keys`, and may have columns among a template's `names`.
    """
    examples = _structured(record, EXAMPLES, list)
    if examples is None:
        return None
    pairs = []
    for i, example in enumerate(examples):
        where = f"{record.where}, example {i}"
        if isinstance(example, list) and len(example) == len(keys):
            example = dict(zip(keys, example, strict=True))
        if not isinstance(example, dict):
            raise ValueError(f"{where}: it must be an [input, output] pair or an object")
        own = Record(folded(example.items()), where)
        text, *outputs = map(own.text, keys)
        pairs.append((with_columns(text, columns_of(own, names)), *outputs))
    return pairs


def own_settings(record: Record, used: Collection[str]) -> dict[str, Any]:
    """Return the arguments of `route` in a row's `settings` and `choices` columns.

    A column that is `used` as text, by the template or as the input, holds no settings.
    """
    settings = {}
    if not columns_among(used, ["settings"]):
        settings = json.loads(as_json(_structured(record, "settings", dict) or {}))
    if not columns_among(used, ["choices"]) and (choices := _structured(record, "choices", list)):
        if "choices" in settings:
            raise ValueError(f"{record.where}: 'settings' has choices too; keep one of the two")
        cell = Record({"choices": choices}, record.where)
        settings["choices"] = [cell.text(f"choices.{i}") for i in range(len(choices))]
    return settings


def system_of(record: Record, names: Collection[str]) -> str:
    """Return a row's system message, unless a template with these `names` shows it as {system}."""
    return "" if columns_among(names, ["system"]) else record.system


def common_system(source: object, messages: Iterable[str]) -> str:
    """Return the system message that some examples have, or raise if they have different ones."""
    distinct = dict.fromkeys(filter(None, messages))
    if len(distinct) > 1:
        raise ValueError(
            f"the examples of {source} have different system messages ({listing(distinct)}), and "
            "a prompt has one; make them alike, or show each with {system} in the template"
        )
    return "".join(distinct)


def _structured(record: Record, key: str, wanted: type) -> Any:
    """Return the list or the object in a column, which may be JSON text, or None if it is empty."""
    value = record.value(key) if record.has(key) else None
    name = "list" if wanted is list else "object"
    advice = f"a row's own {key} are a JSON {name}, so rename a column that holds anything else"
    if isinstance(value, str):
        try:
            value = json.loads(value.strip() or "null", parse_int=Number, parse_float=Number)
        except (ValueError, RecursionError):
            raise ValueError(f"{record.where}: {key!r} is text, and no JSON; {advice}") from None
    if value is not None and not isinstance(value, wanted):
        raise ValueError(f"{record.where}: {key!r} is {kind(value)}; {advice}")
    return value


def _empty(record: Record, key: str) -> ValueError:
    return ValueError(f"{record.where}: {key!r} is empty; fill it in, or remove the row")


def _open(path: File, zipped: bool) -> Any:
    if os.fspath(path) != _STDIN:
        return gzip.open(path) if zipped else open(path, "rb")
    if sys.stdin is None or sys.stdin.closed:
        raise ValueError("standard input is closed or already read; only one file can be '-'")
    return sys.stdin.buffer


def _decoded(file: IO[bytes], name: str) -> Lines:
    """Yield each line of UTF-8 text with its number. A line past `ROW_LIMIT` comes in pieces."""
    number = 1
    try:
        # Universal newlines, which the csv module advises against, make a CRLF in a cell an LF.
        with io.TextIOWrapper(file, encoding="utf-8") as text:
            while line := text.readline(ROW_LIMIT + 2):
                yield Numbered(number, line.removeprefix("\ufeff"))  # joined files have a BOM each
                number += line.endswith("\n")
    except UnicodeDecodeError as error:
        # The decoder works a chunk ahead of the lines that it has handed over.
        number += error.object.count(b"\n", 0, error.start)
        raise ValueError(
            f"{name}, line {number}: not UTF-8 text; save the file as UTF-8, or end its name in "
            ".parquet, .xlsx or .gz if it is one of those"
        ) from None


def _with_turns(records: Iterable[Record], keys: Sequence[str]) -> Iterator[Record]:
    """Yield `records`, taking a wanted input or output that a row lacks from its `messages`."""
    wanted = [key for key in map(fold_key, keys) if key in _ROLES]
    for record in records:
        messages = record.fields.get("messages")
        lacking = [key for key in wanted if key not in record.fields]
        if lacking and isinstance(messages, list) and all(isinstance(m, dict) for m in messages):
            # Some chat formats keep the system message beside the others.
            beside = _content(record.fields.get("system"))
            inside = (_content(m.get("content")) for m in messages if _role(m) in _SYSTEM_ROLES)
            parts = [part for part in (beside, *inside) if part is not None]
            turns = {key: _turn(messages, _ROLES[key]) for key in lacking}
            if not all(isinstance(part, str) for part in parts):
                turns, parts = dict.fromkeys(lacking, Unusable(_NO_TEXT)), []
            system = "\n\n".join(dict.fromkeys(filter(None, map(str.strip, parts))))
            texts = [(key, turn) for key, turn in turns.items() if isinstance(turn, str)]
            fields = record.fields | turns | ({"system": system} if system else {})
            record = Record(fields, record.where, [*record.cells, *texts], composed(system))
        yield record


def _role(message: dict[str, Any]) -> str:
    return fold_key(str(message.get("role")))


def _turn(messages: list[dict[str, Any]], role: str) -> Any:
    """Return the content of the only message with this role, or `Unusable` if there isn't one."""
    contents = [message.get("content") for message in messages if _role(message) == role]
    if len(contents) != 1:
        return Unusable(f"needs one {role} turn in 'messages', and there are {len(contents)}")
    if others := {*map(_role, messages)}.difference(_ROLES.values(), _SYSTEM_ROLES):
        return Unusable(f"can't show the {listing(sorted(others))} turn in 'messages'; remove it")
    return _content(contents[0])


def _content(content: Any) -> Any:
    """Return a message's content, as one text if it is a list of parts that are all text."""
    if isinstance(content, list) and all(
        isinstance(part, dict) and isinstance(part.get("text"), str) for part in content
    ):
        return "\n".join(part["text"] for part in content)
    return content
