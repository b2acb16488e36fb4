"""Which placement has which row of the cache."""

from collections.abc import Sequence


class Slots:
    """`size` slots. A placement with none takes the one that has lain idle longest."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._held: dict[int, int] = {}  # by placement, the longest idle first

    def __contains__(self, row: int) -> bool:
        return row in self._held

    def release(self, row: int) -> None:
        self._held.pop(row, None)

    def take(self, rows: Sequence[int]) -> list[int]:
        """A slot for each of `rows`, which are `size` at most."""
        kept = {row: self._held.pop(row) for row in rows if row in self._held}
        used = {*self._held.values(), *kept.values()}
        free = [slot for slot in range(self.size) if slot not in used]
        for row in rows:
            if row not in kept:
                kept[row] = free.pop(0) if free else self._held.pop(next(iter(self._held)))
        self._held |= kept
        return [kept[row] for row in rows]
