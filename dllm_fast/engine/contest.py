"""One query's placements under way: a search picks those that get each pass."""

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence

from dllm_fast.decoding.constrained import ConstrainedDecode
from dllm_fast.decoding.pool import Entry, Pool
from dllm_fast.decoding.scores import CUT_OFF, SCORES, RunningShortfall
from dllm_fast.decoding.state import Course, Decode, Leases
from dllm_fast.prompts.prompt import Row
from dllm_fast.search import Search


class _Seats:
    """Which placement has which leases. One with none takes those that have lain idle longest."""

    def __init__(self, seats: list[Leases], give_back: Callable[[int], None]) -> None:
        self.size, self._free, self._give_back = len(seats), seats, give_back
        self._held: dict[int, Leases] = {}  # by position, the longest idle first

    def __contains__(self, position: int) -> bool:
        return position in self._held

    def take(self, positions: Sequence[int]) -> dict[int, Leases]:
        taken = {p: self._held.pop(p) for p in positions if p in self._held}
        for p in positions:
            if p not in taken:
                taken[p] = (
                    self._free.pop(0) if self._free else self._held.pop(next(iter(self._held)))
                )
        self._held |= taken
        return taken

    def keep(self, positions: set[int]) -> None:
        """Free the other placements' seats, and give back those that nobody can need."""
        self._free += [self._held.pop(p) for p in list(self._held) if p not in positions]
        while self._free and len(self._free) + len(self._held) > len(positions):
            for lease in self._free.pop():
                if lease is not None:
                    self._give_back(lease)


class Contest:
    """A `Work`, and its search's live `Scoreboard`."""

    def __init__(
        self,
        rows: Mapping[int, Row],
        course: Course,
        search: Search,
        score: str | None,
        max_rows: int | None,
    ) -> None:
        self.course, self.total = course, course.total
        self.positions: Sequence[int] = list(rows)
        self.length = len(rows[self.positions[0]].ids)
        self.twins = 2 if course.sampler.guidance else 1
        self.cached = course.sampler.cache is not None
        self.scored, self._score = score is not None, SCORES[score or "decoded"]
        self._rows, self._search, self._max_rows = rows, search, max_rows
        self.decodes: dict[int, Decode] = {}
        self.alive: set[int] = set()  # neither dropped nor finished
        self.room = len(rows)

    def rows(self, per_pass: int) -> int:
        every = len(self.positions) * self.twins
        return min(every, self._max_rows or every) // self.twins * self.twins

    def passes(
        self, pool: Pool, leases: Sequence[int | None], give_back: Callable[[int], None]
    ) -> Generator[list[Entry], None, None]:
        size = len(leases) // self.twins
        self._seats = _Seats([leases[i::size] for i in range(size)], give_back)
        self.room = size if self.cached else len(self.positions)
        self.alive = set(self.positions)
        self._running = {p: RunningShortfall(self._score) for p in self.positions}
        length = self.course.unmasking.width
        kind = Decode if self.course.grammar is None else ConstrainedDecode
        first = pool.lease(len(self.positions) * length)
        try:
            self.decodes = {
                p: kind(p, row, self.course, pool, first + i * length)
                for i, (p, row) in enumerate(self._rows.items())
            }
            for positions in self._search.rounds(self):
                positions = sorted(positions)
                for start in range(0, len(positions), size):
                    yield from self._pass(positions[start : start + size])
                if done := set(filter(self.finished, positions)):
                    self.keep(list(self.alive - done))
            self.alive = set()
        finally:
            pool.give_back(first)
            del self._seats  # they refer to the driver, which would keep the model in a cycle

    def _pass(self, positions: list[int]) -> Iterator[list[Entry]]:
        evicted = [p for p in positions if self.cached and p not in self._seats]
        seats = self._seats.take(positions)
        refills = {p: self.decodes[p].refills(seats[p]) for p in evicted}
        while entries := {p: entry for p in evicted if (entry := next(refills[p], None))}:
            yield from self._run(entries)
        yield from self._run({p: self.decodes[p].entry(seats[p]) for p in positions})

    def _run(self, entries: dict[int, Entry]) -> Iterator[list[Entry]]:
        yield list(entries.values())
        for position, entry in entries.items():
            self.decodes[position].advance(entry)

    @property
    def share_done(self) -> float:
        """Of an exhaustive search."""
        if not self.alive:
            return 1.0
        return sum(map(self.progress, self.positions)) / (self.total * len(self.positions))

    def leader(self) -> tuple[int, str]:
        """The best of the placements that have come furthest, and its text so far."""
        position = max(self.positions, key=lambda p: (self.progress(p), -self.shortfall(p), p))
        return position, self.decodes[position].partial()

    def progress(self, position: int) -> int:
        return self.decodes[position].progress

    def finished(self, position: int) -> bool:
        decode = self.decodes[position]
        return decode.progress == self.total or not (decode.masks or self.scored)

    def shortfall(self, position: int, upto: int | None = None) -> float:
        history = self.decodes[position].ledger.history
        if upto is None:
            behind = CUT_OFF if history.cut_off and self.finished(position) else 0
            return self._running[position].update(history) + behind
        return self._score.curve(history).at(upto)

    def leap(self, positions: Sequence[int], progress: int) -> None:
        """Live, every pass has to be run."""

    def keep(self, positions: Sequence[int]) -> None:
        self.alive &= set(positions)
        self._seats.keep(self.alive)
