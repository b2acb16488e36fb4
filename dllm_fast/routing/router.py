"""Routing as a state object, for those who run the forward pass themselves."""

import functools
import warnings
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dllm_fast.checks import check_choice, check_int
from dllm_fast.decoding.history import SCORES, History
from dllm_fast.decoding.sampler import Sampler
from dllm_fast.decoding.schedule import plan_passes, resolve_steps
from dllm_fast.decoding.state import DecodeState
from dllm_fast.models import tokens as text
from dllm_fast.models.model import Model, check_model
from dllm_fast.ops.backends import get_backend
from dllm_fast.ops.step import check_logits
from dllm_fast.prompts.prompt import Prompt, PromptTooLong
from dllm_fast.routing.results import Extract, Placement, RouteResult, choose, read_answer
from dllm_fast.search import Conditions, Search, SearchLike, get_search
from dllm_fast.search.exhaustive import Exhaustive


def shortlist(positions: Sequence[int] | None, shots: int) -> tuple[int, ...]:
    """Sorted positions, with negative ones counted from the end."""
    if positions is None:
        return tuple(range(shots + 1))
    if not isinstance(positions, Sequence) or not positions:
        raise ValueError(f"positions must be a non-empty list, got {positions!r}")
    for position in positions:
        check_int(f"with {shots} examples, a position", position, -shots - 1, shots)
    return tuple(sorted({int(position) % (shots + 1) for position in positions}))


def check_length(model: Model, prompt: Prompt, gen_length: int) -> None:
    length = prompt.length + gen_length
    if model.max_length is not None and length > model.max_length:
        raise PromptTooLong(
            f"gen_length {gen_length} and a {prompt.length:,}-token prompt exceed the model's "
            f"{model.max_length:,} tokens; drop examples or shorten gen_length"
        )
    if model.trained_length is not None and length > model.trained_length:
        warnings.warn(
            f"the prompt and answer pass the {model.trained_length:,} tokens that "
            f"{model.name or 'the model'} was trained on; answers may suffer",
            stacklevel=2,
        )


class Request(NamedTuple):
    """What a router was asked, once checked."""

    prompt: Prompt
    conditions: Conditions
    search: Search


def request_of(router: "Router") -> Request:
    return router._request


class _Board:
    """The live `Scoreboard`: positions on the outside, rows of the state within."""

    def __init__(self, state: DecodeState, positions: Sequence[int], score: str | None) -> None:
        self.state, self.positions, self.score, self.total = state, positions, score, state.total
        self.rows = {position: row for row, position in enumerate(positions)}

    def progress(self, position: int) -> int:
        return self.state.progress[self.rows[position]]

    def finished(self, position: int) -> bool:
        if self.score is None:  # no final pass
            return self.state.masks[self.rows[position]] == 0
        return self.progress(position) == self.total

    def shortfall(self, position: int, upto: int | None = None) -> float:
        return self.state.history(self.rows[position]).shortfall(self.score or "decoded", upto)


class Router:
    """One query being routed. Read its rows, run your forward pass, hand back the logits.

    The arguments are those of `route`, which is this loop. The batch changes from pass to pass
    as placements finish or are dropped; the length doesn't.

    >>> router = Router(Model(mask_id=0), Prompt([1], [[2, 3]]), gen_length=2)
    >>> while not router.done:
    ...     batch, length = router.answer_positions.shape  # of router.input_ids
    ...     router.advance(torch.arange(4.0).expand(batch, length, 4))
    >>> router.result().placements[0].tokens
    [3, 3]
    """

    def __init__(
        self,
        model: Model,
        prompt: Prompt,
        gen_length: int = 256,
        steps: int | None = None,
        *,
        sampler: Sampler = Sampler(),
        search: SearchLike = "exhaustive",
        score: str | None = "average",
        positions: Sequence[int] | None = None,
        vote: Extract | None = None,
        max_rows: int | None = None,
        backend: str | None = None,
    ) -> None:
        check_model(model)
        for name, value, kind in (("prompt", prompt, Prompt), ("sampler", sampler, Sampler)):
            if not isinstance(value, kind):
                raise ValueError(f"{name} must be a dllm_fast.{kind.__name__}, got {value!r:.80}")
        steps, gen_length = int(resolve_steps(gen_length, steps, sampler)), int(gen_length)
        plan = plan_passes(model.family, gen_length, steps, sampler)
        check_length(model, prompt, gen_length)
        get_backend(backend, torch.device(model.device))
        shots = len(prompt.examples)
        positions = shortlist(positions, shots)
        if score is not None or len(positions) > 1:
            check_choice("score", score, SCORES)
        twins = 2 if sampler.guidance else 1
        if max_rows is not None:
            check_int(
                "with guidance, max_rows" if sampler.guidance else "max_rows", max_rows, twins
            )
        strategy = get_search(search)
        if vote is not None and not (callable(vote) and isinstance(strategy, Exhaustive)):
            raise ValueError(
                "vote must be a function of an answer's text, with search='exhaustive'"
            )
        conditions = Conditions(
            model.name, model.fingerprint, shots, gen_length, steps, sampler, str(score), positions
        )
        strategy.check(conditions)
        self._end_ids = tuple(dict.fromkeys((*model.eos_ids, *prompt.end_ids)))
        if (sampler.ban_eos or sampler.defer_eos) and not self._end_ids:
            raise ValueError("ban_eos and defer_eos need a model with eos_ids")

        self._model, self._request, self._vote = model, Request(prompt, conditions, strategy), vote
        rows = [prompt.row(position, gen_length, model.mask_id) for position in positions]
        self._state = DecodeState(model, rows, plan, sampler, self._end_ids, backend)
        self._board = _Board(self._state, positions, score)
        size = len(positions) if max_rows is None else max_rows // twins
        self._batches = self._split(strategy.rounds(self._board), size)
        self._next()

    def _split(self, rounds: Iterator[list[int]], size: int) -> Iterator[list[int]]:
        for positions in rounds:
            rows = sorted(self._board.rows[position] for position in positions)
            yield from (rows[start : start + size] for start in range(0, len(rows), size))

    def _next(self) -> None:
        self._batch = next(self._batches, [])
        self._inputs = self._state.inputs(self._batch) if self._batch else None

    def _pending(self) -> tuple[Tensor, Tensor]:
        if self._inputs is None:
            raise ValueError("routing is done, so there is no next pass; call result()")
        return self._inputs

    @property
    def done(self) -> bool:
        return self._inputs is None

    @property
    def input_ids(self) -> Tensor:
        """The rows of the next pass, [B, L] int64."""
        return self._pending()[0]

    @property
    def answer_positions(self) -> Tensor:
        """Where each row's answer lies, [B, G] int64."""
        return self._pending()[1]

    @property
    def progress(self) -> float:
        """The share of an exhaustive search that is behind us; 1 when done."""
        state = self._state
        return 1.0 if self.done else sum(state.progress) / (state.total * len(state.progress))

    def advance(self, logits: Tensor) -> None:
        """Take a step, given the logits that predict `answer_positions`, [B, G, V]."""
        positions = self.answer_positions
        check_logits(logits)
        if logits.shape[:-1] != positions.shape or logits.device != positions.device:
            raise ValueError(
                f"logits must be {list(positions.shape)} x V on {positions.device}, a row for "
                f"each answer position, got {list(logits.shape)} on {logits.device}"
            )
        self._state.advance(self._batch, logits.detach())
        self._next()

    def result(self) -> RouteResult:
        if not self.done:
            raise ValueError("routing is not done; advance until `done` is true")
        placements = [self._placement(p) for p in range(self._request.conditions.shots + 1)]
        return choose(placements, self._board.score or "decoded", self._vote)

    def _placement(self, position: int) -> Placement:
        model, state, (prompt, conditions, _) = self._model, self._state, self._request
        row, length = self._board.rows.get(position), conditions.gen_length
        if row is None:  # not on the shortlist
            tokens, trace = [model.mask_id] * length, np.empty((0, length), np.float32)
            history = History(np.empty(0), np.full(length, -1), np.ones(length), state.total, False)
        else:
            tokens, trace = state.tokens[row].tolist(), state.step_trace(row)
            history = state.history(row)

        finished = row is not None and self._board.finished(position)
        scored = finished and self._board.score is not None
        decode = (
            None if model.tokenizer is None else functools.partial(text.decode, model.tokenizer)
        )
        answer = read_answer(tokens if finished else [], self._end_ids, prompt.stop, decode)
        return Placement(
            position=position,
            text=answer[0],
            finished=finished,
            average_confidence=1 - history.shortfall("average") if scored else None,
            decoded_confidence=1 - history.shortfall("decoded") if finished else None,
            input_ids=prompt.row(position, length, model.mask_id).ids,
            tokens=tokens,
            unmask_step=history.unmask_step.tolist(),
            answer_length=answer[1],
            forward_passes=0 if row is None else state.forward_passes[row],
            trace=trace,
            _history=history,
        )
