"""The flaws that make an answer lose to a sound one, however sure the model is of it."""

from collections.abc import Iterable, Mapping
from typing import Literal, get_args

# From the least grave. An invalid answer fails the schema's validator. An empty one has no text.
# One that is cut off ran out of masks before its grammar let it end.
Flaw = Literal["invalid", "empty", "cut_off"]
_RANKS: dict[Flaw | None, int] = {flaw: i for i, flaw in enumerate((None, *get_args(Flaw)))}


def penalty(flaw: Flaw | None) -> float:
    """Return what is added to a finished placement's shortfall, which is itself at most 1."""
    return 2.0 * _RANKS[flaw]


def least_flawed(flaws: Mapping[int, Flaw | None]) -> list[int]:
    """Return the positions that may win, whatever the score or the vote."""
    least = min(flaws.values(), key=penalty)
    return [position for position, flaw in flaws.items() if flaw == least]


def needs_another(flaws: Iterable[Flaw | None]) -> bool:
    """Return whether a search whose answers have these flaws should finish one more placement.

    If they are all cut off, the others most likely need more masks too.
    """
    return min(flaws, key=penalty) not in (None, "cut_off")
