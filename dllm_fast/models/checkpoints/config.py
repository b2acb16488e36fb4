"""Reads a checkpoint's JSON files, so that each fault names its file and its key."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from dllm_fast.checks import check_int, check_real


@dataclass(frozen=True)
class Config:
    """The values in one of a checkpoint's JSON files, with getters that check them.

    A key that is null counts as absent. The getters that check a value require its key, unless they
    are given a `default`.
    """

    values: Mapping[str, Any]
    file: str = "config.json"

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            values = json.loads(path.read_bytes())
        except ValueError as error:
            raise ValueError(f"{path} is not a JSON object: {error}") from error
        if not isinstance(values, dict):
            raise ValueError(f"{path} is not a JSON object: it holds {values!r:.40}")
        return cls(values, str(path))

    def get(self, key: str, default: Any = None) -> Any:
        return default if self.values.get(key) is None else self.values[key]

    def size(self, key: str, default: int | None = None, most: int | None = None) -> int:
        value = self.get(key, default)
        check_int(f"{key} in {self.file}", value, 1, most)
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        check_real(f"{key} in {self.file}", value, 0, open_low=True)
        return value

    def of_type(self, key: str, kind: type, default: Any = None) -> Any:
        value = self.get(key, default)
        if not isinstance(value, kind):
            raise ValueError(f"{key} in {self.file} must be a {kind.__name__}, got {value!r:.40}")
        return value

    def flag(self, key: str, default: bool = False) -> bool:
        return self.of_type(key, bool, default)

    def token_ids(self, key: str, vocab: int) -> list[int]:
        """Return the token ids under a key, which may be absent, one id, or a list of ids."""
        value = self.get(key, [])
        ids = value if isinstance(value, list) else [value]
        for token in ids:
            check_int(f"{key} in {self.file}", token, 0, vocab - 1)
        return ids

    def require(self, fixed: Mapping[str, Any]) -> None:
        """Raise unless each key of `fixed` is absent or has the value given there.

        A key that holds a list, with an item for each layer, must have that value throughout.
        """
        for key, value in fixed.items():
            found = self.get(key, value)
            if any(item != value for item in (found if isinstance(found, list) else [found])):
                raise ValueError(f"{self.file} has {key}={found!r}; only {value!r} is supported")
