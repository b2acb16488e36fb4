"""A benchmark's results. Each is a `Figure`, which stands beside its baseline and its target."""

import dataclasses
from collections.abc import Mapping
from typing import Any


@dataclasses.dataclass(frozen=True)
class Figure:
    name: str
    value: float | str
    unit: str = ""  # the text after the value, such as "x as fast"
    baseline: str = ""  # what the value is compared with
    seconds: float | None = None  # this and the next are the two times of a ratio
    baseline_seconds: float | None = None
    at_least: float | None = None
    at_most: float | None = None

    @property
    def met(self) -> bool | None:
        """Whether the value meets its target, or None if it has no target."""
        if self.at_least is not None:
            return float(self.value) >= self.at_least
        return None if self.at_most is None else float(self.value) <= self.at_most

    def cells(self) -> tuple[str, str, str, str]:
        """Return the figure's name, result, baseline and target, as a table shows them."""
        target = ""
        if self.met is not None:
            side, bound = (
                ("most", self.at_most) if self.at_least is None else ("least", self.at_least)
            )
            target = f"at {side} {_rounded(bound)}: {'met' if self.met else 'MISSED'}"
        result = _with_time(f"{_rounded(self.value)}{self.unit}", self.seconds)
        return self.name, result, _with_time(self.baseline, self.baseline_seconds), target

    def to_dict(self) -> dict[str, Any]:
        fields = dataclasses.asdict(self) | {"met": self.met}
        return {key: value for key, value in fields.items() if value not in (None, "")}


def speedup(
    seconds: Mapping[str, float], ours: str, baseline: str, at_least: float | None = None
) -> Figure:
    """Return how many times as fast the work named `ours` is as the work named `baseline`."""
    own, other = seconds[ours], seconds[baseline]
    return Figure(ours, other / own, "x as fast", baseline, own, other, at_least=at_least)


def time_ratio(
    seconds: Mapping[str, float], ours: str, baseline: str, at_most: float | None = None
) -> Figure:
    """Return the time of the work named `ours`, divided by that of the work named `baseline`."""
    own, other = seconds[ours], seconds[baseline]
    return Figure(ours, own / other, "x the time", baseline, own, other, at_most=at_most)


def _rounded(value: Any) -> str:
    if isinstance(value, str):
        return value
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _with_time(text: str, seconds: float | None) -> str:
    if seconds is None:
        return text
    span = f"{_rounded(seconds)} s" if seconds >= 1 else f"{_rounded(1e3 * seconds)} ms"
    return f"{text} ({span})"
