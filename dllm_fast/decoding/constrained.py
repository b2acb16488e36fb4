"""A placement whose answer must match a grammar, and so is committed from the left.

The fused step only proposes tokens, as it would commit them in a free decode. The host then walks
the matcher along them, so a pass whose proposals are allowed never computes a mask.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dllm_fast.decoding.ending import Answer
from dllm_fast.decoding.grammar import Matcher
from dllm_fast.decoding.history import check_softmax
from dllm_fast.decoding.pool import Entry, Pool
from dllm_fast.decoding.state import Course, Decode
from dllm_fast.decoding.unmasking import Predictions, Unmasking
from dllm_fast.models.forward.flat import Ints, Line
from dllm_fast.ops.step import MAX_SEED
from dllm_fast.prompts.prompt import Row


class Offer(NamedTuple):
    """What differs among the rows of one launch."""

    step: int
    draw: int  # the step that seeds its draws
    seed: int
    offset: int  # of the window in the answer
    columns: slice  # of the window: the positions that may be committed


class Proposing(NamedTuple):
    """A row's results are its trace, its tokens and, under a threshold, their probabilities."""

    unmasking: Unmasking

    def pack(self, operands: Sequence[Offer]) -> Ints:
        state = np.zeros((2, len(operands), self.unmasking.width), np.int64)
        for unmask_step, offer in zip(state[1], operands, strict=True):
            unmask_step[offer.columns] = -1
        each = np.array([(offer.draw, offer.seed, offer.offset) for offer in operands])
        return np.concatenate((each.T, state), axis=None)

    def launch(self, pool: Pool, logits: Tensor, packed: Tensor) -> Tensor:
        unmasking = self.unmasking
        predicted = unmasking.rows(logits, pool.mask_id)
        rows, width = len(predicted.logits), unmasking.width
        draw, seed, offset, state = packed.split_with_sizes([*[rows] * 3, 2 * rows * width])
        tokens, unmask_step = state.clone().view(2, rows, width)
        trace = unmasking.fused(predicted, draw, seed, offset)(tokens, unmask_step, width)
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

    def among(self, allowed: NDArray[np.bool_], logits: Tensor, offer: Offer, mask_id: int) -> int:
        """The best or a drawn one of the `allowed` ids, by the logits of one position.

        If they have mass a, a token comes of the first draw with probability p, and of this one
        with (1 - a) p / a. That makes p / a, as long as the two draws are independent.
        """
        rule = self.unmasking._replace(width=1)
        refused = torch.from_numpy(~allowed).to(logits.device)
        if rule.temperature and (rule.top_p or rule.top_k):  # they filtered the first draw
            (ranking,) = rule.rankings(rule.rows(logits, mask_id))
            if not (dropped := refused | ranking[0].isneginf()).all():
                rule, refused = rule._replace(top_p=None, top_k=None), dropped
        predicted = rule.rows(logits.masked_fill(refused, -math.inf), mask_id)
        token, unmask_step = torch.tensor([[[0]], [[-1]]], device=logits.device)
        column = offer.offset + offer.columns.start
        rule.fused(predicted, offer.draw, (offer.seed + 1) & MAX_SEED, column)(token, unmask_step)
        return chosen if allowed[chosen := int(token)] else int(allowed.argmax())  # all were -inf


class ConstrainedDecode(Decode):
    """Its tokens are on the host, so its rows hold them, and nothing of the pool."""

    def __init__(self, position: int, row: Row, course: Course, pool: Pool, cell: int) -> None:
        super().__init__(position, row, course, pool, cell)
        assert course.grammar is not None
        self._grammar, self._matcher = course.grammar, Matcher(course.grammar)
        self._cells = np.full((2, self._length), [[pool.mask_id], [-1]])
        self._reason: str | None = None  # why it has ended
        self._matcher.force(self._length - 1, to_the_end=False)  # a pass must have a token to take
        self._opening = len(self._matcher.tokens)
        self._write(self._matcher.tokens, step=0)

    def _write(self, tokens: list[int], step: int) -> None:
        self._cells[0, : len(tokens)] = tokens
        self._cells[1, self._length - self.masks : len(tokens)] = step
        self.masks = self._length - len(tokens)
        for ids in self._ids:
            ids[self._answer] = self._cells[0]

    def cells(self) -> Ints:
        return self._cells

    def _before(self, number: int) -> Ints:
        tokens = super()._before(number)
        tokens[: self._opening] = self._matcher.tokens[: self._opening]
        return tokens

    def _entry(self, lines: tuple[Line, ...], unmasking: Unmasking, offset: int) -> Entry:
        now, first = self._course.plan[self.passes], self._length - self.masks
        stop = min((self._block + 1) * self._block_length, self._length)
        if unmasking.threshold is None:
            stop = min(stop, first + now.commits)
        columns = slice(first - offset, stop - offset)
        offer = Offer(now.step, now.draw or 0, self._seed, offset, columns)
        proposing = Proposing(unmasking)
        review = partial(self._follow, proposing, offer) if self.masks else None
        return Entry(lines, proposing, offer, review)

    def _follow(
        self, proposing: Proposing, offer: Offer, results: NDArray[np.float32], logits: Tensor
    ) -> None:
        """Take proposals for as long as the answer is the one that the model foresaw.

        If memory runs out, nothing has been taken yet, so the pass can be run again.
        """
        trace, proposed, *judged = results.reshape(-1, logits.shape[1])[:, offer.columns]
        check_softmax(trace)
        proposals, taken = proposed.astype(int).tolist(), self._matcher.tokens
        first, threshold = len(taken), proposing.unmasking.threshold
        if not self._take(proposals[0]):
            allowed = self._matcher.allowed(logits.shape[-1])
            own = logits[:, offer.columns.start]
            moved = self._take(proposing.among(allowed, own, offer, self._pool.mask_id))
            assert moved
        while not self._reason and (i := len(taken) - first) < len(proposals):
            sure = threshold is None or judged[0][i] >= threshold
            if not (sure and taken[first:] == proposals[:i] and self._take(proposals[i])):
                break

    def _take(self, token: int) -> bool:
        """`token` if it is allowed, and then those that are forced."""
        matcher = self._matcher
        if not matcher.take(token):
            if matcher.ends_at(token):
                self._reason = "eos" if token in self._course.ending.end_ids else "stop"
            return self._reason is not None
        matcher.force(self._length - len(matcher.tokens))
        self._reason = "eos" if matcher.complete else None
        return True

    def _take_step(self, entry: Entry) -> None:
        entry.review = None  # it refers to this decode, which keeps the entry
        if not self.masks:  # the final pass only scores
            self.progress += 1
            return
        tokens, ending = self._matcher.tokens, self._course.ending
        if self._is_free() and ending.reached(tokens):
            self._reason = "stop"
        end = ending.end_ids[:1] if self._reason else ()
        self._write([*tokens, *end][: self._length], entry.operands.step)
        self.parses = bool(self._reason) and not self._is_free()
        self.stopped = bool(self._reason and self.masks)
        self.progress = self._course.total if self.stopped else self._length - self.masks
        self._ledger.cut_off = not (self._reason or self.masks)

    def _is_free(self) -> bool:
        """Whether it is text that stands in place of an object."""
        return self._grammar.shape.or_text and not self._matcher.text.lstrip().startswith("{")

    @property
    def answer(self) -> Answer:
        if self._is_free():
            return super().answer
        text, columns = self._matcher.text, range(len(self._matcher.tokens))
        text = self._grammar.trimmed(text) if self._reason else text.strip()
        return Answer(text, columns, self._reason or "length", {})
