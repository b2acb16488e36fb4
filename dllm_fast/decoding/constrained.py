"""Constrained decoding. An answer that must match a grammar is committed from the left.

The fused step only proposes tokens, as it would commit them in a free decode. The host then walks
the matcher along them, so a pass whose proposals are allowed never computes a mask.
"""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dllm_fast.decoding.ending import Answer
from dllm_fast.decoding.grammar import Matcher
from dllm_fast.decoding.history import check_softmax
from dllm_fast.decoding.sequence import DecodePlan, DecodeSequence
from dllm_fast.decoding.token_pool import ScheduledRow, TokenPool
from dllm_fast.decoding.unmasking import Predictions, Unmasking
from dllm_fast.models.forward.packed_batch import BatchRow, Ints
from dllm_fast.ops.step import MAX_SEED
from dllm_fast.prompts.prompt import Row


class ProposalStep(NamedTuple):
    """One row's operands for a `TokenProposer`."""

    step: int
    draw: int  # the step that seeds its draws
    seed: int
    offset: int  # of the window in the answer
    columns: slice  # of the window: the positions that may be committed


class TokenProposer(NamedTuple):
    """A `LogitsConsumer` that picks tokens as `Unmasking` does, and commits none of them.

    A row's values are its trace, its tokens and, under a threshold, their probabilities.
    """

    unmasking: Unmasking

    def pack(self, operands: Sequence[ProposalStep]) -> Ints:
        state = np.zeros((2, len(operands), self.unmasking.width), np.int64)
        for unmask_step, step in zip(state[1], operands, strict=True):
            unmask_step[step.columns] = -1
        each = np.array([(step.draw, step.seed, step.offset) for step in operands])
        return np.concatenate((each.T, state), axis=None)

    def launch(self, pool: TokenPool, logits: Tensor, packed: Tensor) -> Tensor:
        unmasking = self.unmasking
        predicted = unmasking.split_logits(logits, pool.mask_id)
        rows, width = len(predicted.logits), unmasking.width
        draw, seed, offset, state = packed.split_with_sizes([*[rows] * 3, 2 * rows * width])
        tokens, unmask_step = state.clone().view(2, rows, width)
        trace = unmasking.bound_op(predicted, draw, seed, offset)(tokens, unmask_step, width)
        results = [trace, tokens.float()]  # which is exact below 2^24
        if unmasking.threshold is not None:
            results.append(self._probability(predicted, tokens, trace))
        return torch.stack(results, 1)

    def _probability(self, predicted: Predictions, tokens: Tensor, trace: Tensor) -> Tensor:
        rule, (logits, _, mask_id) = self.unmasking, predicted
        if rule.temperature or rule.guidance or rule.top_p or rule.top_k:
            return rule.probability(predicted, tokens)
        if mask_id is None:
            return trace
        # Only the mask can lead a greedy token, so the logits needn't be read again.
        lead = logits.gather(2, tokens[..., None])[..., 0].float() - logits[..., mask_id]
        return trace * lead.clamp(max=0).exp()

    def among(
        self, allowed: NDArray[np.bool_], logits: Tensor, step: ProposalStep, mask_id: int
    ) -> int:
        """Pick again among the `allowed` ids, after the grammar has refused a proposed token.

        Let the allowed ids have mass a, and one of them probability p. That token comes of the
        first draw with probability p, and of this one with (1 - a) p / a. The sum is p / a, as it
        should be, provided that the two draws are independent. So this draw has another seed.
        """
        rule = self.unmasking._replace(width=1)
        refused = torch.from_numpy(~allowed).to(logits.device)
        if rule.temperature and (rule.top_p or rule.top_k):  # they filtered the first draw
            (ranking,) = rule.rankings(rule.split_logits(logits, mask_id))
            if not (dropped := refused | ranking[0].isneginf()).all():
                rule, refused = rule._replace(top_p=None, top_k=None), dropped
        predicted = rule.split_logits(logits.masked_fill(refused, -math.inf), mask_id)
        token, unmask_step = torch.tensor([[[0]], [[-1]]], device=logits.device)
        column = step.offset + step.columns.start
        rule.bound_op(predicted, step.draw, (step.seed + 1) & MAX_SEED, column)(token, unmask_step)
        chosen = int(token)
        return chosen if allowed[chosen] else int(allowed.argmax())  # if all logits were -inf


class ConstrainedSequence(DecodeSequence):
    """A sequence under a grammar. Its tokens are kept on the host, and not in the token pool."""

    def __init__(
        self, position: int, row: Row, plan: DecodePlan, pool: TokenPool, cell: int
    ) -> None:
        super().__init__(position, row, plan, pool, cell)
        assert plan.grammar is not None
        self._grammar, self._matcher = plan.grammar, Matcher(plan.grammar)
        self._cells = np.full((2, self._length), [[pool.mask_id], [-1]])
        self._reason: str | None = None  # why it has ended
        self._stopped_in_text = False
        self._opening = 0  # tokens that are forced before the first pass
        self._proposals: list[int] = []  # of a pass that has not been read yet
        self._sure: list[bool] = []  # whether each of those passes the threshold

    def begin(self) -> Iterator[None]:
        # A pass must have a token to take.
        yield from self._matcher.force(self._length - 1, to_the_end=False)
        self._opening = len(self._matcher.tokens)
        self._write(self._matcher.tokens, step=0)

    def _write(self, tokens: list[int], step: int) -> None:
        self._cells[0, : len(tokens)] = tokens
        self._cells[1, self._length - self.masks_left : len(tokens)] = step
        self.masks_left = self._length - len(tokens)
        for ids in self._ids:
            ids[self._answer] = self._cells[0]

    def cells(self) -> Ints:
        return self._cells

    def _answer_before(self, number: int) -> Ints:
        tokens = super()._answer_before(number)
        tokens[: self._opening] = self._matcher.tokens[: self._opening]
        return tokens

    def _with_consumer(
        self, batch_rows: tuple[BatchRow, ...], unmasking: Unmasking, offset: int
    ) -> ScheduledRow:
        now, first = self._plan.schedule[self.passes], self._length - self.masks_left
        stop = min((self._block + 1) * self._block_length, self._length)
        if unmasking.threshold is None:
            stop = min(stop, first + now.commits)
        columns = slice(first - offset, stop - offset)
        step = ProposalStep(now.step, now.draw or 0, self._seed, offset, columns)
        proposer = TokenProposer(unmasking)
        on_logits = partial(self._take_first, proposer, step) if self.masks_left else None
        return ScheduledRow(batch_rows, proposer, step, on_logits)

    def _take_first(
        self,
        proposer: TokenProposer,
        step: ProposalStep,
        results: NDArray[np.float32],
        logits: Tensor,
    ) -> None:
        """Take one token while the logits still exist, and keep the proposals for `read_pass`.

        If memory runs out, nothing has been taken yet, so the pass can be run again.
        """
        trace, proposed, *judged = results.reshape(-1, logits.shape[1])[:, step.columns]
        check_softmax(trace)
        proposals, threshold = proposed.astype(int).tolist(), proposer.unmasking.threshold
        if not self._take(proposals[0]):
            allowed = self._matcher.substitutes(proposals[0], logits.shape[-1])
            own = logits[:, step.columns.start]
            moved = self._take(proposer.among(allowed, own, step, self._pool.mask_id))
            assert moved
        self._proposals = proposals
        self._sure = [threshold is None or judged[0][i] >= threshold for i in range(len(proposals))]

    def read_pass(self) -> Iterator[None]:
        """Take forced tokens, and proposals while the answer is the one that the model foresaw."""
        matcher, taken, first = self._matcher, self._matcher.tokens, self._length - self.masks_left
        proposals, self._proposals = self._proposals, []
        while proposals and not self._reason:
            yield from matcher.force(self._length - len(taken))
            if matcher.complete:
                self._reason = "eos"
            if self._reason or (i := len(taken) - first) >= len(proposals):
                return
            if not (self._sure[i] and taken[first:] == proposals[:i] and self._take(proposals[i])):
                return

    def _take(self, token: int) -> bool:
        """Take `token`, or end the answer at it. Return False if the grammar refuses it."""
        if self._matcher.take(token):
            return True
        if self._matcher.ends_at(token):
            self._reason = "eos" if token in self._plan.ending.end_ids else "stop"
        return self._reason is not None

    def _count_commits(self, launched: ScheduledRow) -> None:
        launched.on_logits = None  # it refers to this sequence, which would make a cycle
        if not self.masks_left:  # the final pass only scores
            self.progress += 1
            return
        self._stop_in_free_text()
        end = self._plan.ending.end_ids[:1] if self._reason else ()
        self._write([*self._matcher.tokens, *end][: self._length], launched.operands.step)
        self.stopped = bool(self._reason and self.masks_left)
        self.progress = self._plan.total if self.stopped else self._length - self.masks_left

    def has_ended(self) -> bool:
        return self._reason is not None

    def _stop_in_free_text(self) -> None:
        """End the answer at a stop string in the free text that may precede a tool call."""
        calls, ending = self._grammar.shape.calls, self._plan.ending
        if calls and ending.stop and ending.reached(self._matcher.tokens):
            text = self._matcher.text
            free = calls.before_call(text)
            if free == text or any(string in free for string in ending.stop):
                self._reason, self._stopped_in_text = "stop", True

    @cached_property
    def answer(self) -> Answer:
        shape, text = self._grammar.shape, self._matcher.text
        is_free_text = shape.or_text and shape.calls and shape.calls.start(text) is None
        if is_free_text or self._stopped_in_text:
            answer = self._plan.ending.read(self._cells[0].tolist())
        else:
            text = self._grammar.trimmed(text) if self._reason else text.strip()
            answer = Answer(text, range(len(self._matcher.tokens)), self._reason or "length", {})
        if shape.parse is None:
            return answer
        if answer.reason == "length":
            return answer._replace(parse_error="the answer ran out of masks before it ended")
        try:
            return answer._replace(parsed=(shape.parse(answer.text),))
        except ValueError as error:
            return answer._replace(parse_error=str(error))
