"""One request under way: a search picks placements, and they become the batches of passes."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from dllm_fast.decoding.history import History
from dllm_fast.decoding.scores import SCORES, RunningShortfall
from dllm_fast.decoding.slots import Slots
from dllm_fast.decoding.state import DecodeState, Inputs
from dllm_fast.ops.step import check_logits
from dllm_fast.routing.request import Request
from dllm_fast.routing.results import Decodes, Placement


class Batch(NamedTuple):
    rows: list[int]  # of the state
    inputs: Inputs
    slots: list[int]  # the row of the cache that each row of `inputs` uses
    refill: bool  # it only rebuilds keys and values, so its logits are dropped

    def check(self, logits: Tensor) -> None:
        positions = self.inputs.positions
        check_logits(logits)
        if logits.shape[:-1] != positions.shape or logits.device != positions.device:
            raise ValueError(
                f"logits must be {list(positions.shape)} x V on {positions.device}, a row for "
                f"each answer position, got {list(logits.shape)} on {logits.device}"
            )


class _Board:
    """The live `Scoreboard`: positions on the outside, rows of the state within."""

    def __init__(
        self, state: DecodeState, positions: Sequence[int], score: str | None, room: int
    ) -> None:
        self.state, self.positions, self.total, self.room = state, positions, state.total, room
        self.scored, self.score = score is not None, SCORES[score or "decoded"]
        self.rows = {position: row for row, position in enumerate(positions)}
        self.running = {position: RunningShortfall(self.score) for position in positions}

    def progress(self, position: int) -> int:
        return self.state.cursors[self.rows[position]].progress

    def finished(self, position: int) -> bool:
        at = self.state.cursors[self.rows[position]]
        return at.progress == self.total or not (at.masks or self.scored)

    def shortfall(self, position: int, upto: int | None = None) -> float:
        history = self.state.ledger(self.rows[position]).history
        if upto is None:
            return self.running[position].update(history)
        return self.score.curve(history).at(upto)

    def leap(self, positions: Sequence[int], progress: int) -> None:
        """Live, every pass has to be run."""


class Contest:
    def __init__(self, request: Request) -> None:
        model, settings, positions = request.model, request.settings, request.positions
        rows = [request.prompt.row(p, settings.gen_length, model.mask_id) for p in positions]
        self.request = request
        self._state = DecodeState(
            model, rows, request.plan, settings.sampler, request.ending, settings.backend
        )
        fit = len(rows) if settings.max_rows is None else settings.max_rows // settings.twins
        self._slots = Slots(min(fit, len(rows)))
        self.cache_rows = self._slots.size * settings.twins
        room = self._slots.size if settings.sampler.cache else len(rows)
        score = "average" if callable(settings.score) else settings.score
        self._board = _Board(self._state, positions, score, room)
        self._batches = self._all_batches()
        self.batch = next(self._batches, None)  # None once all is decoded

    def _all_batches(self) -> Iterator[Batch]:
        state, size = self._state, self._slots.size
        for positions in self.request.search.rounds(self._board):
            alike = defaultdict(list)
            for row in sorted(self._board.rows[position] for position in positions):
                whole, columns = state.reach(row)
                alike[whole, len(columns)].append(row)
            for (whole, _), group in alike.items():
                for start in range(0, len(group), size):
                    yield from self._batches_of(group[start : start + size], whole)
            for position in filter(self._board.finished, positions):
                self._slots.release(self._board.rows[position])

    def _batches_of(self, rows: list[int], whole: bool) -> Iterator[Batch]:
        state, slots = self._state, self._slots
        evicted = [] if whole else [row for row in rows if row not in slots]
        held = dict(zip(rows, slots.take(rows), strict=True))

        def with_twins(some: list[int]) -> list[int]:
            return [held[r] for r in some] + [slots.size + held[r] for r in state.guided(some)]

        if evicted:
            yield Batch(evicted, state.refill_inputs(evicted), with_twins(evicted), True)
        yield Batch(rows, state.inputs(rows), with_twins(rows), False)

    @property
    def pending(self) -> Batch:
        if self.batch is None:
            raise ValueError("routing is done, so there is no next pass; call result()")
        return self.batch

    @property
    def progress(self) -> float:
        if self.batch is None:
            return 1.0
        cursors = self._state.cursors
        return sum(at.progress for at in cursors) / (self._state.total * len(cursors))

    def advance(self, logits: Tensor) -> None:
        batch = self.pending
        batch.check(logits)
        self._state.count_pass(batch.rows)
        if not batch.refill:
            self._state.advance(batch.rows, logits.detach())
        self.batch = next(self._batches, None)

    def leader(self) -> tuple[int, str]:
        """The best of the placements that have come furthest, and its text so far."""
        board, state = self._board, self._state
        position = max(board.positions, key=lambda p: (board.progress(p), -board.shortfall(p), p))
        return position, state.ending.partial(
            state.tokens[board.rows[position]].tolist(), state.mask_id
        )

    def decodes(self) -> Decodes:
        if self.batch is not None:
            raise ValueError("routing is not done; advance until `done` is true")
        pairs = [self._placement(position) for position in range(self.request.shots + 1)]
        histories = {p.position: history for p, history in pairs if history is not None}
        return Decodes([placement for placement, _ in pairs], histories)

    def _placement(self, position: int) -> tuple[Placement, History | None]:
        state, board, placement = self._state, self._board, self.request.unstarted(position)
        if (row := board.rows.get(position)) is None:
            return placement, None
        at, ledger, tokens = state.cursors[row], state.ledger(row), state.tokens[row].tolist()
        placement = dataclasses.replace(
            placement,
            tokens=tokens,
            unmask_step=ledger.history.unmask_step.tolist(),
            forward_passes=at.forward_passes,
            trace=ledger.trace,
        )
        if not board.finished(position):
            return placement, None
        answer = state.ending.read(tokens[: at.settled] if at.stopped else tokens)
        blank = state.ending.decode is not None and not answer.text
        history = ledger.closed(0 if blank else answer.length)
        scores = {
            name: 1 - score.shortfall(history)
            for name, score in SCORES.items()
            if board.scored or not score.needs_final_pass
        }
        return dataclasses.replace(
            placement,
            text=answer.text,
            finished=True,
            average_confidence=scores.get("average"),
            decoded_confidence=scores.get("decoded"),
            answer_length=answer.length,
            scores=scores,
            finish_reason=answer.reason,
        ), history
