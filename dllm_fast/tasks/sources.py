"""Where a task's rows come from when the user gives no file."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from typing import Any

from dllm_fast.extras import require


@dataclass(frozen=True)
class Hub:
    """One split of a Hugging Face data set, its configs laid end to end."""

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
