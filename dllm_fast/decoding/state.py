"""One placement being decoded: what its next pass computes, and what comes of it.

Under a fixed schedule the host knows each row's progress, so nothing here waits for the device
until someone asks for its tokens or its `ledger`.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from dllm_fast.decoding.ending import Answer, Ending
from dllm_fast.decoding.grammar import Grammar
from dllm_fast.decoding.history import Ledger
from dllm_fast.decoding.pool import Entry, Pool
from dllm_fast.decoding.sampler import Sampler
from dllm_fast.decoding.schedule import Pass
from dllm_fast.decoding.unmasking import RowStep, Unmasking, row_seed
from dllm_fast.models.forward.flat import Ints, Line
from dllm_fast.prompts.prompt import Row
from dllm_fast.prompts.sharing import Shared

Leases = Sequence[int | None]  # of a row and of its twin


@dataclass(frozen=True)
class Course:
    """What the placements of one query share."""

    plan: Sequence[Pass]
    sampler: Sampler
    unmasking: Unmasking  # of the whole answer
    ending: Ending
    provisional: bool = False  # a winner that is cut short will be decoded again, with more room
    share: Callable[[int, Row], Shared] | None = None  # of a position and its row
    grammar: Grammar | None = None

    @property
    def total(self) -> int:
        """The progress of a whole decode."""
        return self.plan[-1].step + 1


class Decode:
    """A row whose G answer positions have the cells of `pool` from `cell` on."""

    def __init__(self, position: int, row: Row, course: Course, pool: Pool, cell: int) -> None:
        self.row, self._course, self._pool, self._cell = row, course, pool, cell
        self.shared = course.share(position, row) if course.share else None
        self._answer, self._seed = np.array(row.answer), row_seed(course.sampler, row.ids)
        self._length = self.masks = len(row.answer)
        self._block_length = course.sampler.block_length or self._length
        self._ids = self._rows(~np.arange(cell, cell + self._length))

        self.passes = self.forward_passes = 0
        self.progress = 0  # in the weight of `History`
        self.stopped = False
        self.parses = False  # it has ended, and matches its grammar
        self._settled = 0  # at the last look for the answer's end, under `stop_early`
        self._whole: int | None = None  # the latest pass that filled the whole row
        self._wide = self._wide_block = 0  # the latest over all of the answer, and its block

        by_tokens = course.sampler.threshold is not None or course.grammar is not None
        self._ledger = Ledger(self._length, course.total, by_tokens)
        self._unrecorded: list[Entry] = []
        self._latest = np.empty(self._length, np.float32)  # each position's confidence

    def _rows(self, answer: Ints) -> list[Ints]:
        """The row with `answer` in it and, under guidance, its twin, whose prompt is masked."""
        rows = [np.array(self.row.ids)]
        if self._course.sampler.guidance:
            rows.append(np.full_like(rows[0], self._pool.mask_id))
        for ids in rows:
            ids[self._answer] = answer
        return rows

    @property
    def _block(self) -> int:
        return (self._length - self.masks) // self._block_length

    @property
    def _query_and_answer(self) -> range:
        return range(self.row.query.start, self.row.span.stop)

    def reach(self) -> tuple[range | None, range]:
        """The next pass's window, or None for the whole row, and the columns that it predicts."""
        sampler, answer = self._course.sampler, range(self._length)
        cache, every = sampler.cache, sampler.refresh_every
        if cache is None or self._whole is None or (every and self.passes - self._whole >= every):
            return None, answer
        if cache == "examples" or not self.masks or self._block != self._wide_block:
            return None if cache == "block" else self._query_and_answer, answer
        block = answer[self._block * self._block_length :][: self._block_length]
        return range(self.row.answer[block[0]], self.row.answer[block[-1]] + 1), block

    def entry(self, leases: Leases) -> Entry:
        """For the next pass."""
        window, columns = self.reach()
        wanted = self._answer[columns.start : columns.stop]
        lines = self._lines(self.passes, self._ids, wanted, window, leases)
        unmasking = self._course.unmasking.narrowed(len(columns), guided=len(lines) > 1)
        return self._entry(lines, unmasking, columns.start)

    def _entry(self, lines: tuple[Line, ...], unmasking: Unmasking, offset: int) -> Entry:
        now = self._course.plan[self.passes]
        step = RowStep(now.commits, now.step, self._seed, offset, self._cell + offset)
        return Entry(lines, unmasking, step)

    def refills(self, leases: Leases) -> Iterator[Entry]:
        """Earlier passes over again, which rebuild the keys and values that the next one needs.

        A pass rewrites all of its window, so only the latest of each wider kind matters.
        """
        window = self.reach()[0]
        if window is None or self._whole is None:
            return
        again: dict[int, range | None] = {self._whole: None}
        if window != self._query_and_answer:
            again.setdefault(self._wide, self._query_and_answer)
        for then, window in again.items():
            rows = self._rows(self._before(then))
            yield Entry(self._lines(then, rows, self._answer[:1], window, leases), None)

    def _before(self, number: int) -> Ints:
        """The answer as the pass with this number saw it."""
        tokens, unmask_step = self.cells()
        return np.where(unmask_step >= self._course.plan[number].step, self._pool.mask_id, tokens)

    def _lines(
        self, number: int, rows: list[Ints], wanted: Ints, window: range | None, leases: Leases
    ) -> tuple[Line, ...]:
        """Of the pass with this number. With shared examples, the first is only a window."""
        count = len(rows) if self.masks else 1  # the final pass only scores, so it needs no twin
        if number == 0 and self.shared:
            window, primers = self.shared
            return tuple(Line(rows[i], wanted, window, leases[i], primers[i]) for i in range(count))
        return tuple(Line(rows[i], wanted, window, leases[i]) for i in range(count))

    def advance(self, entry: Entry) -> None:
        """Take note of a pass that was launched."""
        self.forward_passes += len(entry.lines)
        if entry.reducer is None:
            return
        line = entry.lines[0]
        window = None if line.primer else line.window
        if window is None:
            self._whole = self.passes
        if window is None or window == self._query_and_answer:
            self._wide, self._wide_block = self.passes, self._block
        self.passes += 1
        self._unrecorded.append(entry)
        self._take_step(entry)

    def _take_step(self, entry: Entry) -> None:
        done, sampler = entry.operands, self._course.sampler
        if sampler.threshold is None:
            self.masks, self.progress = self.masks - done.commits, done.step + 1
        else:
            left = int(np.count_nonzero(self.cells()[1] < 0))
            self.masks, self.progress = left, self.progress + max(1, self.masks - left)
        if sampler.stop_early and self.masks:
            self._stop_if_ended()

    def _stop_if_ended(self) -> None:
        tokens, ending = self.cells()[0].tolist(), self._course.ending
        if (settled := ending.settled(tokens)) > self._settled:
            self._settled = settled
            if ending.reached(tokens):
                self.stopped, self.progress = True, self._course.total

    def cells(self) -> Ints:
        """[2, G]: the tokens and `unmask_step`. Waits for the device."""
        if not self.passes:
            return np.full((2, self._length), [[self._pool.mask_id], [-1]])
        return self._pool.read_cells(self._cell, self._length)

    @property
    def answer(self) -> Answer:
        """Of a finished decode."""
        return self._course.ending.read(self.cells()[0].tolist())

    def partial(self) -> str:
        """The text so far."""
        return self._course.ending.partial(self.cells()[0].tolist())

    @property
    def ledger(self) -> Ledger:
        """Up to date. Waits for the device, and raises if any logits so far had no softmax."""
        if entries := self._unrecorded:
            trace = np.empty((len(entries), self._length), np.float32)
            for confidence, entry in zip(trace, entries, strict=True):
                first, width = entry.operands.offset, len(entry.lines[0].wanted)
                # The positions outside a window keep theirs.
                self._latest[first : first + width] = self._pool.read(entry)[:width]
                confidence[:] = self._latest
            steps = [entry.operands.step for entry in entries]
            self._ledger.record(trace, steps, self.cells()[1].copy())
            self._unrecorded = []
            if self.stopped:
                self._ledger.stop()
        return self._ledger
