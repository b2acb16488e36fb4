"""The work of decoding one query's placements, in the order that a search asks for."""

from collections.abc import Callable, Iterator, Mapping, Sequence

from dllm_fast.decoding.constrained import ConstrainedSequence
from dllm_fast.decoding.flaws import Flaw, penalty
from dllm_fast.decoding.scores import SCORES, RunningShortfall
from dllm_fast.decoding.sequence import DecodePlan, DecodeSequence, FirstSlots
from dllm_fast.decoding.token_pool import ScheduledRow, TokenPool
from dllm_fast.engine.jobs import Passes
from dllm_fast.prompts.prompt import Row
from dllm_fast.search import Search


class _CacheRows:
    """Assigns a work's rows of the KV cache to its placements, of which there may be more.

    A placement that has no row takes the row of the placement that was used least recently.
    """

    def __init__(self, rows: list[FirstSlots], free_slots: Callable[[int], None]) -> None:
        self._unused, self._free_slots = rows, free_slots
        self._held: dict[int, FirstSlots] = {}  # by position, the least recently used first

    def __contains__(self, position: int) -> bool:
        return position in self._held

    def assign(self, positions: Sequence[int]) -> dict[int, FirstSlots]:
        assigned = {p: self._held.pop(p) for p in positions if p in self._held}
        for position in positions:
            if position in assigned:
                continue
            if self._unused:
                assigned[position] = self._unused.pop(0)
            else:
                assigned[position] = self._held.pop(next(iter(self._held)))
        self._held |= assigned
        return assigned

    def keep(self, positions: set[int]) -> None:
        """Take back the other placements' rows, and free those that no placement can need.

        One row is never freed, since a search may go back to a placement that it has dropped.
        """
        self._unused += [self._held.pop(p) for p in list(self._held) if p not in positions]
        while self._unused and len(self._unused) + len(self._held) > max(len(positions), 1):
            for first_slot in self._unused.pop():
                if first_slot is not None:
                    self._free_slots(first_slot)


class DecodeWork:
    """Decodes the placements of one query. It is a `Work`, and the `Scoreboard` of its search."""

    def __init__(
        self,
        rows: Mapping[int, Row],
        plan: DecodePlan,
        search: Search,
        score: str | None,
        max_rows: int | None,
    ) -> None:
        """`rows` has each placement's row by its position. With no `score`, no final pass runs."""
        self.decode_plan, self.total = plan, plan.total
        self.positions: Sequence[int] = list(rows)
        self.row_length = len(rows[self.positions[0]].ids)
        self.rows_per_placement = 2 if plan.sampler.guidance else 1
        self.cached = plan.sampler.cache is not None
        self.scored = score is not None
        self._score = SCORES[score or "decoded"]
        self._rows, self._search, self._max_rows = rows, search, max_rows
        self.sequences: dict[int, DecodeSequence] = {}
        self.alive: set[int] = set()  # the positions that are neither dropped nor finished
        self.room = len(rows)  # how many placements the KV cache holds at once

    def rows_wanted(self, per_pass: int) -> int:
        each = self.rows_per_placement
        every = len(self.positions) * each
        return min(every, self._max_rows or every) // each * each

    def passes(
        self, pool: TokenPool, first_slots: FirstSlots, free_slots: Callable[[int], None]
    ) -> Passes:
        at_once = len(first_slots) // self.rows_per_placement
        by_placement = [first_slots[i::at_once] for i in range(at_once)]  # pairs, under guidance
        self._cache_rows = _CacheRows(by_placement, free_slots)
        self.room = at_once if self.cached else len(self.positions)
        self.alive = set(self.positions)
        self._shortfalls = {p: RunningShortfall(self._score) for p in self.positions}
        length = self.decode_plan.unmasking.width
        kind = DecodeSequence if self.decode_plan.grammar is None else ConstrainedSequence
        first_cell = pool.allocate(len(self.positions) * length)
        try:
            self.sequences = {
                position: kind(position, row, self.decode_plan, pool, first_cell + i * length)
                for i, (position, row) in enumerate(self._rows.items())
            }
            for sequence in self.sequences.values():
                yield from ([] for _ in sequence.begin())
            for positions in self._search.rounds(self):
                positions = sorted(positions)
                for start in range(0, len(positions), at_once):
                    yield from self._step(positions[start : start + at_once])
                if done := set(filter(self.finished, positions)):
                    self.keep(list(self.alive - done))
            self.alive = set()
        finally:
            pool.free(first_cell)
            del self._cache_rows  # it refers to the engine, which would keep the model in a cycle

    def _step(self, positions: list[int]) -> Iterator[list[ScheduledRow]]:
        """Advance these placements by one pass, after rebuilding the cache of evicted ones."""
        evicted = [p for p in positions if self.cached and p not in self._cache_rows]
        slots = self._cache_rows.assign(positions)
        recomputed = {p: self.sequences[p].recomputed_rows(slots[p]) for p in evicted}
        while rows := {p: row for p in evicted if (row := next(recomputed[p], None))}:
            yield from self._run(rows)
        yield from self._run({p: self.sequences[p].next_row(slots[p]) for p in positions})

    def _run(self, rows: dict[int, ScheduledRow]) -> Iterator[list[ScheduledRow]]:
        yield list(rows.values())
        for position, row in rows.items():
            yield from ([] for _ in self.sequences[position].read_pass())
            self.sequences[position].advance(row)
            if self.decode_plan.validates and self.finished(position):
                yield []  # the engine may pause before the validator runs, and not in a search
                self.flaw(position)

    @property
    def fraction_done(self) -> float:
        """The fraction of an exhaustive search that has been run, or 1 once the search ends."""
        if not self.alive:
            return 1.0
        return sum(map(self.progress, self.positions)) / (self.total * len(self.positions))

    def leader(self) -> tuple[int, str]:
        """Return the best of the placements that have come furthest, and its text so far."""
        position = max(self.positions, key=lambda p: (self.progress(p), -self.shortfall(p), p))
        return position, self.sequences[position].partial()

    # The remaining methods are those of `Scoreboard`, which documents them.

    def progress(self, position: int) -> int:
        return self.sequences[position].progress

    def finished(self, position: int) -> bool:
        sequence = self.sequences[position]
        return sequence.progress == self.total or not (sequence.masks_left or self.scored)

    def shortfall(self, position: int, upto: int | None = None) -> float:
        history = self.sequences[position].recorder.history
        if upto is not None:
            return self._score.curve(history).at(upto)
        lost = self._shortfalls[position].update(history)
        return lost + penalty(self.flaw(position)) if self.finished(position) else lost

    def flaw(self, position: int) -> Flaw | None:
        return self.sequences[position].flaw

    def leap(self, positions: Sequence[int], progress: int) -> None:
        """Do nothing, since a live decode has to run every pass."""

    def keep(self, positions: Sequence[int]) -> None:
        self.alive = {position for position in positions if not self.finished(position)}
        self._cache_rows.keep(self.alive)
