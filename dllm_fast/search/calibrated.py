"""A race whose margin was calibrated, and its file."""

import dataclasses
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from dllm_fast.checks import check_choice
from dllm_fast.decoding.scores import SCORES
from dllm_fast.formats.files import write_whole
from dllm_fast.models.identity import differing_part
from dllm_fast.search.base import Conditions, Rounds, Scoreboard, Search
from dllm_fast.search.race import Race

FORMAT, VERSION = "dllm-fast calibration", 2


@dataclass(frozen=True)
class Tradeoff:
    """A search's mean cost in decodes of T+1 passes, and how often it agrees with exhaustive."""

    search: str
    decodes: float
    agreement: float


@dataclass(frozen=True)
class Calibration(Search):
    """What `calibrate` returns. Pass it, or the path that it was saved to, as `search=`.

    Attributes:
        margin: The race's margin.
        checkpoints: The race's checkpoints.
        coverage: How often the exhaustive winner survives, on average over like queries.
        queries: How many queries it was calibrated on.
        conditions: The model and settings that it holds for. Any others are refused.
        tradeoffs: Each search's `decodes` and `agreement` on those queries.
    """

    margin: float
    checkpoints: tuple[float, ...]
    coverage: float
    queries: int
    conditions: Conditions
    tradeoffs: tuple[Tradeoff, ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "checkpoints", Race(self.margin, self.checkpoints).checkpoints)

    def rounds(self, board: Scoreboard) -> Rounds:
        return Race(self.margin, self.checkpoints).rounds(board)

    def check(self, conditions: Conditions) -> None:
        then, now = self.conditions, conditions
        if part := differing_part(then.model, then.fingerprint, now.model, now.fingerprint):
            raise ValueError(
                f"this calibration is for model {then.model}, and {now.model or 'this one'} "
                f"differs in its {part}; use the same model, or calibrate again"
            )
        given = _comparable(now)
        for name, value in _comparable(then).items():
            unknown = name == "dtype" and not (value and given[name])
            if given[name] != value and not unknown:
                raise ValueError(
                    f"this calibration is for {name} {value!r}, not {given[name]!r}; "
                    "use the same settings, or calibrate again"
                )

    def to_dict(self) -> dict[str, Any]:
        """The file's content."""
        return {"format": FORMAT, "version": VERSION, **dataclasses.asdict(self)}

    def save(self, path: str | os.PathLike[str]) -> None:
        text = json.dumps(self.to_dict(), indent=1, default=lambda number: number.item())  # numpy's
        write_whole(path, text + "\n")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        try:
            data = json.loads(Path(path).read_bytes())
            if not isinstance(data, dict) or data.pop("format", None) != FORMAT:
                raise ValueError("it was not written by dllm-fast calibrate")
            if (version := data.pop("version")) not in range(1, VERSION + 1):
                raise ValueError(
                    f"it has version {version!r}, and this release reads up to {VERSION}"
                )
            conditions = Conditions.read(data.pop("conditions"))
            check_choice("score", conditions.score, SCORES)
            tradeoffs = tuple(Tradeoff(**row) for row in data.pop("tradeoffs"))
            return cls(**data, conditions=conditions, tradeoffs=tradeoffs)
        except (KeyError, TypeError, ValueError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"{os.fspath(path)} is no usable calibration: {cause}") from error


def _comparable(conditions: Conditions) -> dict[str, object]:
    flat: dict[str, Any] = {"shots": conditions.shots}  # named before the positions that follow it
    flat |= dataclasses.asdict(conditions)
    flat |= {f"sampler {name}": value for name, value in flat.pop("sampler").items()}
    del flat["model"], flat["fingerprint"]
    del flat["sampler seed"]  # another seed draws like queries
    return flat
