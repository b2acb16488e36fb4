"""What every task provides."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from dllm_fast.formats.rows import missing
from dllm_fast.tasks.sources import Source

Row = Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class Task(ABC):
    """A benchmark: its data, its prompt and its grader.

    Methods that take a row raise ValueError if they can't use it. None raises or hangs on `text`.
    """

    name: str
    template: str
    instruction: str
    stop: tuple[str, ...] | None  # None leaves the choice to the router
    gen_length: int
    columns: tuple[str, str] = ("input", "output")
    other_columns: tuple[str, ...] = ()  # that it also reads, where a row has them
    grader: int = 1  # goes up whenever `grade` or `extract` would judge a stored answer anew
    test: Source | None = None
    train: Source | None = None
    runs_code: bool = False

    def seeded(self, seed: int) -> Self:
        """The task that a run with this seed poses. Only a hidden rule depends on it."""
        return self

    def pair(self, row: Row) -> tuple[str, str]:
        """The row's input and output, as a prompt shows them."""
        return column(row, self.columns[0]), column(row, self.columns[1])

    def check(self, row: Row) -> None:
        """Raise ValueError unless the row can be both shown and graded. Runs no code."""
        if not self.grade(self.pair(row)[1], row):
            raise ValueError(f"the row's own {self.columns[1]!r} is not a right answer to it")

    @abstractmethod
    def grade(self, text: str, row: Row) -> bool:
        """Whether `text` answers the row."""

    @abstractmethod
    def extract(self, text: str) -> str | None:
        """The final answer in a canonical form, for voting; None if `text` gives none."""


def column(row: Row, key: str) -> str:
    """A column that must hold text or a number, stripped and with LF line ends."""
    if key not in row:
        raise ValueError(missing(key, row))
    value = row[key]
    if value is not None and not isinstance(value, str | int | float):
        raise ValueError(f"{key!r} is a {type(value).__name__}, where text is wanted")
    if not has(row, key):
        raise ValueError(f"{key!r} is empty")
    return str(value).replace("\r\n", "\n").strip()


def has(row: Row, key: str) -> bool:
    """Whether a column is filled in: absent, null, NaN and a blank cell all mean that it isn't."""
    value = row.get(key)
    if isinstance(value, float):
        return not math.isnan(value)
    return value is not None and str(value).strip() != ""
