"""What a task is made of: a prompt, a grader, a source of rows, and seeded draws."""

import hashlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any, Self, TypeVar

from dllm_fast.checks import check_bool
from dllm_fast.extras import require
from dllm_fast.formats.rows import missing


@dataclass(frozen=True)
class Hub:
    """One split of a Hugging Face data set, with the rows of its configs laid end to end."""

    name: str
    split: str
    configs: tuple[str | None, ...] = (None,)

    def load(self) -> list[dict[str, Any]]:
        datasets = require("datasets", "eval")
        try:
            parts = [datasets.load_dataset(self.name, c, split=self.split) for c in self.configs]
        except Exception as error:  # each of datasets, the hub and its HTTP client has its own
            cause = " ".join(str(error).split())
            raise OSError(
                f"can't load {self.name} from the hub ({cause}); give a local file as the data"
            ) from error
        return [dict(row) for part in parts for row in part]


@dataclass(frozen=True)
class Generated:
    """A fixed set of puzzles with distinct inputs."""

    name: str
    split: str
    size: int
    attempt: Callable[[str], tuple[str, str] | None]  # seed -> (input, output), or None to skip it

    def load(self) -> list[dict[str, Any]]:
        puzzles: dict[str, str] = {}
        attempts = (self.attempt(f"{self.name}/{self.split}/{n}") for n in count())
        for puzzle, solution in filter(None, attempts):
            puzzles.setdefault(puzzle, solution)
            if len(puzzles) == self.size:
                break
        return [{"input": puzzle, "output": solution} for puzzle, solution in puzzles.items()]


Source = Hub | Generated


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
    other_columns: tuple[str, ...] = ()  # the task reads these too, where a row has them
    grader: int = 1  # a version; raise it when `grade` or `extract` changes its result for a text
    test: Source | None = None
    train: Source | None = None
    runs_code: bool = False
    many_solutions: bool = False  # a gold is one worked solution, and a shorter one may be right

    def seeded(self, seed: int) -> Self:
        """Return the task as a run with this seed poses it. Only hidden rules depend on seeds."""
        return self

    def pair(self, row: Row) -> tuple[str, str]:
        """Return the row's input and output, as a prompt shows them."""
        input_key, output_key = self.columns
        return column(row, input_key), column(row, output_key)

    def check(self, row: Row) -> None:
        """Raise ValueError unless the row can be both shown and graded. Runs no code."""
        _, output = self.pair(row)
        _, output_key = self.columns
        if not self.grade(output, row):
            raise ValueError(f"the row's own {output_key!r} is not a right answer to it")

    def check_consent(self, allow_code_execution: bool) -> None:
        """Raise ValueError if grading would run a model's code, and the user has not agreed."""
        check_bool("allow_code_execution", allow_code_execution)
        if self.runs_code and not allow_code_execution:
            raise ValueError(
                f"{self.name} grades by running the model's code on this machine; to agree, "
                "pass --allow-code-execution (allow_code_execution=True in Python)"
            )

    @abstractmethod
    def grade(self, text: str, row: Row) -> bool:
        """Return whether `text` is a right answer to the row."""

    @abstractmethod
    def extract(self, text: str) -> str | None:
        """Return the final answer in a canonical form for voting, or None if `text` has none."""


def column(row: Row, key: str) -> str:
    """Return a row's cell as stripped text with LF line ends. It must hold text or a number."""
    if key not in row:
        raise ValueError(missing(key, row))
    value = row[key]
    if value is not None and not isinstance(value, str | int | float):
        raise ValueError(f"{key!r} is a {type(value).__name__}, where text is wanted")
    if not has(row, key):
        raise ValueError(f"{key!r} is empty")
    return str(value).replace("\r\n", "\n").strip()


def has(row: Row, key: str) -> bool:
    """Return whether a row's cell is filled in. Absent, null, NaN and blank cells are not."""
    value = row.get(key)
    if isinstance(value, float):
        return not math.isnan(value)
    return value is not None and str(value).strip() != ""


class Custom(Task):
    """A task on the user's own data, graded by exact match."""

    def grade(self, text: str, row: Row) -> bool:
        return self.extract(text) == column(row, "output")

    def extract(self, text: str) -> str | None:
        return text.replace("\r\n", "\n").strip() or None


CUSTOM = Custom(
    name="custom", template="Q: {input}\nA: {output}", instruction="", stop=None, gen_length=32
)


T = TypeVar("T")


# `random` and numpy reserve the right to change their algorithms, which would change the rows that
# a stored run is resumed on. So draws come from a hash, which is the same everywhere.


def choice(items: Sequence[T], seed: str) -> T:
    """Return one of `items`, chosen by a hash of `seed`."""
    return items[_hash(seed) % len(items)]


def permutation(n: int, seed: str) -> list[int]:
    """Return the numbers below `n`, shuffled by a hash of `seed`."""
    return sorted(range(n), key=lambda index: _hash(f"{seed}/{index}"))


def _hash(seed: str) -> int:
    return int.from_bytes(hashlib.sha256(seed.encode()).digest(), "big")
