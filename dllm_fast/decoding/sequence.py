"""One placement that is being decoded: what its next pass computes, and what comes of that pass.

Under a fixed schedule the host knows each sequence's progress. So nothing here waits for the device
until someone asks for the sequence's tokens or its trace.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from dllm_fast.decoding.ending import Answer, Ending
from dllm_fast.decoding.flaws import Flaw
from dllm_fast.decoding.grammar import Grammar
from dllm_fast.decoding.history import TraceRecorder
from dllm_fast.decoding.sampler import Sampler
from dllm_fast.decoding.schedule import ScheduledStep
from dllm_fast.decoding.token_pool import ScheduledRow, TokenPool
from dllm_fast.decoding.unmasking import RowStep, Unmasking, row_seed
from dllm_fast.models.forward.packed_batch import BatchRow, Ints
from dllm_fast.prompts.prompt import Row
from dllm_fast.prompts.sharing import SharedLayout

# The first slot in the KV cache of each of some rows. A row that uses no cache has None.
FirstSlots = Sequence[int | None]


@dataclass(frozen=True)
class DecodePlan:
    """What the sequences of one query have in common."""

    schedule: Sequence[ScheduledStep]
    sampler: Sampler
    unmasking: Unmasking  # for a pass that predicts the whole answer
    ending: Ending
    may_grow: bool = False  # a winner that is cut short will be decoded again, with more room
    shared_layout: Callable[[int, Row], SharedLayout] | None = None  # from a position and its row
    grammar: Grammar | None = None

    @property
    def total(self) -> int:
        """The progress of a finished decode: its steps, and one for the final pass."""
        return self.schedule[-1].step + 1

    @property
    def validates(self) -> bool:
        """Whether a finished answer is checked against a schema, which it may fail."""
        return self.grammar is not None and self.grammar.shape.parse is not None


class DecodeSequence:
    """The state of one placement's decode. Its G answer tokens are in `pool`, from `cell` on."""

    def __init__(
        self, position: int, row: Row, plan: DecodePlan, pool: TokenPool, cell: int
    ) -> None:
        self.row, self._plan, self._pool, self._cell = row, plan, pool, cell
        self.shared = plan.shared_layout(position, row) if plan.shared_layout else None
        self._answer = np.array(row.answer)
        self._seed = row_seed(plan.sampler, row.ids)
        self._length = self.masks_left = len(row.answer)
        self._block_length = plan.sampler.block_length or self._length
        placeholders = ~np.arange(cell, cell + self._length)  # ~c stands for cell c's token
        self._ids = self._ids_with(placeholders)

        self.passes = 0  # of the schedule
        self.forward_passes = 0  # rows sent through the model, guided and recomputed ones too
        self.progress = 0  # in the weights that `History` describes
        self.stopped = False  # it ended before all of its masks were filled
        self._settled = 0  # leading tokens that were committed when `stop_early` last looked
        self._last_whole_pass: int | None = None  # the latest that computed the whole row
        self._last_wide_pass = 0  # the latest that computed at least the query and the answer
        self._block_at_wide_pass = 0

        by_tokens = plan.sampler.threshold is not None or plan.grammar is not None
        self._recorder = TraceRecorder(self._length, plan.total, by_tokens)
        self._unrecorded: list[ScheduledRow] = []
        self._confidence = np.empty(self._length, np.float32)  # each position's latest

    def _ids_with(self, answer: Ints) -> list[Ints]:
        """Return the row with `answer` in it and, under guidance, a copy with its prompt masked."""
        rows = [np.array(self.row.ids)]
        if self._plan.sampler.guidance:
            rows.append(np.full_like(rows[0], self._pool.mask_id))
        for ids in rows:
            ids[self._answer] = answer
        return rows

    @property
    def _block(self) -> int:
        return (self._length - self.masks_left) // self._block_length

    @property
    def _query_and_answer(self) -> range:
        return range(self.row.query.start, self.row.span.stop)

    def next_window(self) -> tuple[range | None, range]:
        """Return the positions that the next pass computes, and the answer's columns it predicts.

        A window of None means the whole row.
        """
        cache, refresh_every = self._plan.sampler.cache, self._plan.sampler.refresh_every
        answer = range(self._length)
        if cache is None or self._last_whole_pass is None:
            return None, answer
        if refresh_every and self.passes - self._last_whole_pass >= refresh_every:
            return None, answer
        if cache == "examples" or not self.masks_left or self._block != self._block_at_wide_pass:
            return (None if cache == "block" else self._query_and_answer), answer
        block = answer[self._block * self._block_length :][: self._block_length]
        return range(self.row.answer[block[0]], self.row.answer[block[-1]] + 1), block

    def next_row(self, first_slots: FirstSlots) -> ScheduledRow:
        """Return this sequence's part in the next pass."""
        window, columns = self.next_window()
        wanted = self._answer[columns.start : columns.stop]
        batch_rows = self._batch_rows(self.passes, self._ids, wanted, window, first_slots)
        unmasking = self._plan.unmasking.narrowed(len(columns), guided=len(batch_rows) > 1)
        return self._with_consumer(batch_rows, unmasking, columns.start)

    def _with_consumer(
        self, batch_rows: tuple[BatchRow, ...], unmasking: Unmasking, offset: int
    ) -> ScheduledRow:
        now = self._plan.schedule[self.passes]
        step = RowStep(now.commits, now.step, self._seed, offset, self._cell + offset)
        return ScheduledRow(batch_rows, unmasking, step)

    def recomputed_rows(self, first_slots: FirstSlots) -> Iterator[ScheduledRow]:
        """Yield the earlier passes that rebuild this sequence's keys and values after an eviction.

        A pass rewrites all of its window, so only the latest pass of each wider kind matters.
        """
        window = self.next_window()[0]
        if window is None or self._last_whole_pass is None:
            return
        windows: dict[int, range | None] = {self._last_whole_pass: None}
        if window != self._query_and_answer:
            windows.setdefault(self._last_wide_pass, self._query_and_answer)
        for number, window in windows.items():
            ids = self._ids_with(self._answer_before(number))
            batch_rows = self._batch_rows(number, ids, self._answer[:1], window, first_slots)
            yield ScheduledRow(batch_rows, consumer=None)

    def _answer_before(self, number: int) -> Ints:
        """Return the answer as the pass with this number saw it."""
        tokens, unmask_step = self.cells()
        return np.where(unmask_step >= self._plan.schedule[number].step, self._pool.mask_id, tokens)

    def _batch_rows(
        self,
        number: int,
        ids: list[Ints],
        wanted: Ints,
        window: range | None,
        first_slots: FirstSlots,
    ) -> tuple[BatchRow, ...]:
        """Return the rows of the pass with this number."""
        count = (
            len(ids) if self.masks_left else 1
        )  # the final pass only scores, so it has no guidance
        if number == 0 and self.shared:  # the shared prompt stands in for the first whole pass
            window, prompts = self.shared
            return tuple(
                BatchRow(ids[i], wanted, window, first_slots[i], prompts[i]) for i in range(count)
            )
        return tuple(BatchRow(ids[i], wanted, window, first_slots[i]) for i in range(count))

    def begin(self) -> Iterator[None]:
        """Do the host's work before the first pass. Each yield is a point at which it may pause."""
        return iter(())

    def read_pass(self) -> Iterator[None]:
        """Do the host's work between a pass and `advance`, with pauses as in `begin`."""
        return iter(())

    def advance(self, launched: ScheduledRow) -> None:
        """Update the sequence after the pass with this row has been launched."""
        self.forward_passes += len(launched.batch_rows)
        if launched.consumer is None:
            return
        row = launched.batch_rows[0]
        window = None if row.shared_prompt else row.window
        if window is None:
            self._last_whole_pass = self.passes
        if window is None or window == self._query_and_answer:
            self._last_wide_pass, self._block_at_wide_pass = self.passes, self._block
        self.passes += 1
        self._unrecorded.append(launched)
        self._count_commits(launched)

    def _count_commits(self, launched: ScheduledRow) -> None:
        sampler = self._plan.sampler
        if sampler.threshold is None:
            self.masks_left -= launched.operands.commits
            self.progress = launched.operands.step + 1
        else:  # only the device knows how many tokens passed the threshold
            masks = int(np.count_nonzero(self.cells()[1] < 0))
            self.progress += max(1, self.masks_left - masks)
            self.masks_left = masks
        if sampler.stop_early and self.masks_left:
            self._stop_if_ended()

    def _stop_if_ended(self) -> None:
        tokens, ending = self.cells()[0].tolist(), self._plan.ending
        if (settled := ending.settled(tokens)) > self._settled:
            self._settled = settled
            if ending.reached(tokens):
                self.stopped, self.progress = True, self._plan.total

    def cells(self) -> Ints:
        """Return the answer's tokens and `unmask_step`, [2, G]. This waits for the device."""
        if not self.passes:
            return np.full((2, self._length), [[self._pool.mask_id], [-1]])
        return self._pool.read_cells(self._cell, self._length)

    @functools.cached_property
    def answer(self) -> Answer:
        """The answer of a finished sequence."""
        return self._plan.ending.read(self.cells()[0].tolist())

    @property
    def flaw(self) -> Flaw | None:
        """What is wrong with the answer of a finished sequence, if anything is."""
        text, columns, reason, fields, _, parse_error = self.answer
        if self._plan.grammar is not None and reason == "length":
            return "cut_off"
        if parse_error:
            return "invalid"
        has_text = self._plan.ending.decode is None or any(fields.values() or [text])
        return None if columns and has_text else "empty"

    def has_ended(self) -> bool:
        """Return whether the committed tokens already hold the end of the answer."""
        tokens, ending = self.cells()[0].tolist(), self._plan.ending
        return not set(tokens).isdisjoint(ending.end_ids) or ending.reached(tokens)

    def partial(self) -> str:
        """Return the text so far."""
        return self._plan.ending.partial(self.cells()[0].tolist())

    @property
    def recorder(self) -> TraceRecorder:
        """The trace so far. This waits for the device, and raises if any logits held NaN."""
        if rows := self._unrecorded:
            trace = np.empty((len(rows), self._length), np.float32)
            for confidence, row in zip(trace, rows, strict=True):
                first, width = row.operands.offset, len(row.batch_rows[0].wanted)
                # The positions outside the window keep their latest confidence.
                self._confidence[first : first + width] = self._pool.read(row)[:width]
                confidence[:] = self._confidence
            steps = [row.operands.step for row in rows]
            self._recorder.record(trace, steps, self.cells()[1].copy())
            self._unrecorded = []
            if self.stopped:
                self._recorder.stop()
        return self._recorder
