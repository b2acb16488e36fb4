"""Searches, which decide the placements that get the next pass."""

import dataclasses
import os
from typing import Any

from dllm_fast.checks import SettingError
from dllm_fast.search.base import Conditions, Scoreboard, Search
from dllm_fast.search.calibration import Calibration
from dllm_fast.search.searches import Beam, BestFirst, Exhaustive, Race

__all__ = ["Beam", "BestFirst", "Calibration", "Conditions", "Race", "Scoreboard", "Search"]

SEARCHES: dict[str, type[Search]] = {
    "exhaustive": Exhaustive,
    "best_first": BestFirst,
    "beam": Beam,
    "race": Race,
}

SearchLike = str | os.PathLike[str] | Search


def get_search(search: SearchLike | None) -> Search:
    """Return the search that a name or a calibration file gives. None gives the exhaustive one."""
    if search is None or isinstance(search, Search):
        return search or Exhaustive()
    if isinstance(search, str) and search in SEARCHES:
        return SEARCHES[search]()
    if isinstance(search, str | os.PathLike) and os.path.isfile(search):
        return Calibration.load(search)
    raise SettingError(
        "search",
        f"unknown search {search!r}; choose from {', '.join(SEARCHES)}, "
        "or give the path of a calibration file",
    )


def read_search(described: dict[str, Any]) -> Search:
    """Return the search that `describe` described."""
    return SEARCHES[described["name"]](**{n: x for n, x in described.items() if n != "name"})


def describe(search: Any) -> dict[str, Any]:
    """Return a search's name and settings, as a run stores them."""
    if isinstance(search, Calibration):
        search = Race(search.margin, search.checkpoints)
    name = next(name for name, kind in SEARCHES.items() if isinstance(search, kind))
    return {"name": name, **dataclasses.asdict(search)}
