"""Opens users' data files, and hands each file to the reader of its format."""

import gzip
import io
import json
import os
import sys
import warnings
import zlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from dllm_fast.formats.binary import read_parquet, read_workbook
from dllm_fast.formats.rows import (
    EXAMPLES,
    ROW_LIMIT,
    Record,
    Unusable,
    fold_key,
    folded,
    kind,
    listing,
)
from dllm_fast.formats.text import Lines, Numbered, read_text

File = str | os.PathLike[str]

_ROLES = {"input": "user", "output": "assistant"}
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


def pairs_of(records: Iterable[Record], *keys: str) -> list[tuple[str, ...]]:
    """Return each row's texts under `keys`, with a single warning for all the empty cells."""
    pairs = []
    empty: list[tuple[Record, str]] = []
    for record in records:
        pairs.append(tuple(map(record.text, keys)))
        empty += [(record, key) for key, text in zip(keys, pairs[-1], strict=True) if not text]
    if empty:
        _warn_empty(*empty[0], others=len(empty) - 1)
    return pairs


def read_pairs(
    path: File, input_key: str = "input", output_key: str = "output"
) -> list[tuple[str, ...]]:
    return pairs_of(read_records(path, (input_key, output_key)), input_key, output_key)


def read_query_rows(path: File, key: str = "input") -> Iterator[Record]:
    return read_records(path, (key,), queries=True)


def query_of(record: Record, key: str) -> str:
    """Return a row's input, with a warning if it is empty."""
    text = record.text(key)
    if not text:
        _warn_empty(record, key)
    return text


def read_queries(path: File, key: str = "input") -> Iterator[str]:
    """Yield each row's input, reading the file only as far as asked."""
    return (query_of(record, key) for record in read_query_rows(path, key))


def own_examples(record: Record, *keys: str) -> list[tuple[str, ...]] | None:
    """Return the examples in a row's `examples` column, or None if the row has none.

    The column holds a list of pairs or of objects, or such a list as JSON text.
    """
    examples = record.value(EXAMPLES) if record.has(EXAMPLES) else None
    if isinstance(examples, str):
        try:
            examples = json.loads(examples.strip() or "null", parse_int=str, parse_float=str)
        except (ValueError, RecursionError):
            raise ValueError(f"{record.where}: {EXAMPLES!r} is text, and no list in JSON") from None
    if examples is None:
        return None
    if not isinstance(examples, list):
        raise ValueError(f"{record.where}: {EXAMPLES!r} is {kind(examples)}, and no list")
    pairs = []
    for i, example in enumerate(examples):
        where = f"{record.where}, example {i}"
        if isinstance(example, list) and len(example) == len(keys):
            example = dict(zip(keys, example, strict=True))
        if not isinstance(example, dict):
            raise ValueError(f"{where}: it must be an [input, output] pair or an object")
        own = Record(folded(example.items()), where)
        pairs.append(tuple(map(own.text, keys)))
    return pairs


def _warn_empty(record: Record, key: str, others: int = 0) -> None:
    more = f", as are {others:,} more cell(s)" if others else ""
    warnings.warn(
        f"{record.where}: {key!r} is empty{more}; the keys here are {listing(record.fields)}",
        stacklevel=1,
    )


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
    warned = False
    for record in records:
        messages = record.fields.get("messages")
        lacking = [key for key in wanted if key not in record.fields]
        if lacking and isinstance(messages, list) and all(isinstance(m, dict) for m in messages):
            if not warned and any(m.get("role") not in _ROLES.values() for m in messages):
                warned = True
                warnings.warn(
                    f"{record.where}: only the user's and the assistant's messages are read; "
                    "give a system message as the instruction",
                    stacklevel=1,
                )
            turns = {key: _turn(messages, _ROLES[key]) for key in lacking}
            texts = [(key, turn) for key, turn in turns.items() if isinstance(turn, str)]
            record = Record(record.fields | turns, record.where, [*record.cells, *texts])
        yield record


def _turn(messages: list[dict[str, Any]], role: str) -> Any:
    """Return the content of the only message with this role, or `Unusable` if there isn't one."""
    contents = [message.get("content") for message in messages if message.get("role") == role]
    if len(contents) != 1:
        return Unusable(f"needs one {role} turn in 'messages', and there are {len(contents)}")
    (content,) = contents
    if isinstance(content, list) and all(
        isinstance(part, dict) and isinstance(part.get("text"), str) for part in content
    ):
        return "\n".join(part["text"] for part in content)
    return content
