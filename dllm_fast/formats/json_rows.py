"""JSON Lines, an array of rows, or an object around such an array."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

from dllm_fast.formats.rows import Number, Record, folded, kind, listing, unique

_JSON = json.JSONDecoder(object_pairs_hook=unique, parse_int=Number, parse_float=Number)
_SPACE, _BETWEEN_ITEMS = re.compile(r"\s*"), re.compile(r"[\s,]*")


def read_json(
    lines: Iterable[str], by_line: bool, name: str, start: int, keys: Sequence[str]
) -> Iterator[Record]:
    """A file's only object is a row if it has one of `keys`, and otherwise holds the rows."""
    records: Iterator[Record]
    if by_line:
        texts = ((line.rstrip(), n) for n, line in enumerate(lines, start) if line.strip())
        records = (record for text, n in texts for record in _records(text, name, n))
    else:
        records = _records("".join(lines), name, start)
    first = next(records, None)
    if first is None:
        return
    lists = {} if any(map(first.has, keys)) else _lists_of_rows(first)
    second = list(islice(records, 1)) if lists else []
    if second or not lists:
        yield from chain([first], second, records)
    elif len(lists) > 1:
        raise ValueError(
            f"{first.where}: the rows could be any of the lists {listing(lists)}; "
            "keep one, or save it as a file of its own"
        )
    else:
        (items,) = lists.values()
        for number, item in enumerate(items, 1):
            yield _record(item, f"{name}, item {number} of {listing(lists)}")


def _records(text: str, name: str, start: int) -> Iterator[Record]:
    """Each value in `text`, or each of its items if it is an array."""
    line, counted, end = start, 0, 0

    def place(offset: int) -> str:
        nonlocal line, counted
        line, counted = line + text.count("\n", counted, offset), offset
        return f"{name}, line {line}"

    while (offset := _skip(_SPACE, text, end)) < len(text):
        value, end = _decode(text, offset, name, start)
        if not isinstance(value, list):
            yield _record(value, place(offset))
            continue
        # The json module tells no positions, so a second walk finds the line of each item.
        offset += 1
        for item in value:
            offset = _skip(_BETWEEN_ITEMS, text, offset)
            yield _record(item, place(offset))
            offset = _JSON.raw_decode(text, offset)[1]


def _skip(pattern: re.Pattern[str], text: str, offset: int) -> int:
    match = pattern.match(text, offset)
    return match.end() if match else offset


def _decode(text: str, offset: int, name: str, start: int) -> tuple[Any, int]:
    try:
        return _JSON.raw_decode(text, offset)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"{name}, line {start + error.lineno - 1}: not valid JSON ({error.msg}: column "
            f"{error.colno}); the file must hold one object a line, or one array of objects"
        ) from None
    except RecursionError:
        raise ValueError(f"{name}, line {start}: the JSON is nested too deeply") from None


def _lists_of_rows(outer: Record) -> dict[str, list[Any]]:
    return {
        key: value
        for key, value in outer.fields.items()
        if isinstance(value, list) and value and isinstance(value[0], dict) and key != "messages"
    }


def _record(value: Any, where: str) -> Record:
    if not isinstance(value, dict):
        raise ValueError(f"{where}: a row must be a JSON object, and this is {kind(value)}")
    return Record(folded(value.items()), where)
