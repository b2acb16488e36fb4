"""Finds the first length that `gen_length="auto"` tries: from the examples, or by a probe.

The probe is the first stage of DAEDAL (arXiv 2508.00819). A model that has room to spare predicts
EOS at the end of its masks, and one that hasn't doesn't.
"""

import math
import sys
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from dllm_fast import ops
from dllm_fast.decoding.history import Floats
from dllm_fast.decoding.token_pool import TokenPool
from dllm_fast.engine.jobs import Program, Work
from dllm_fast.engine.scoring_work import ScoringRow, ScoringWork
from dllm_fast.models.forward.packed_batch import BatchRow, Ints
from dllm_fast.models.model import Model
from dllm_fast.models.tokens import encode
from dllm_fast.prompts.prompt import Prompt

LONGEST = 2048  # the default cap of an automatic length
_PROBED = (64, 128, 256, 512)
_WINDOW, _ENOUGH = 32, 0.5  # DAEDAL's: the last positions that count, and their mean EOS confidence
_LEAST_MARGIN = 4


def can_end(model: Model, prompt: Prompt) -> bool:
    """Return whether an answer can show where it ends."""
    return bool(model.eos_ids or prompt.end_ids or (prompt.stop and model.tokenizer is not None))


def expected_length(model: Model, prompt: Prompt, outputs: Sequence[str]) -> int | None:
    """Return the answer's length as the examples suggest it, or None if there are none.

    A `Prompt` shows only its first example's output or, if it is bare ids, its examples' lengths.
    """
    if outputs:
        return first_length(model, outputs)
    if not prompt.examples:
        return None
    return prompt._stand_in.count(model.mask_id) or max(map(len, prompt.examples))


def first_length(model: Model, outputs: Sequence[str]) -> int:
    """Return the longest output's length and a quarter more, which has room for its ending."""
    if not outputs:
        return _PROBED[0]
    longest = max(len(encode(model.tokenizer, output)) for output in outputs)
    return longest + max(_LEAST_MARGIN, math.ceil(longest / 4))


class _Predicted(NamedTuple):
    """A `LogitsConsumer` that gives a candidate's probability where it is best, and else 0."""

    candidates: int
    backend: str | None

    def pack(self, operands: Sequence[Ints]) -> Ints:
        return np.concatenate(operands)

    def launch(self, pool: TokenPool, logits: Tensor, packed: Tensor) -> Tensor:
        confidence, token = ops.confidence(logits, self.backend)
        return confidence[..., None] * (token[..., None] == packed.view(*token.shape, -1))


class Unwatched:
    """Work that only helps to find the length. Watchers see no progress and no text in it."""

    fraction_done = 0.0

    def __init__(self, work: Work) -> None:
        self.row_length, self.cached = work.row_length, work.cached
        self.rows_per_placement, self.rows_wanted = work.rows_per_placement, work.rows_wanted
        self.passes = work.passes


def probing(
    model: Model,
    prompt: Prompt,
    end_ids: Sequence[int],
    limit: int,
    backend: str | None,
    hint: int | None = None,
) -> Program[tuple[int, int]]:
    """Return the length to start from, and the passes that it took to find, with the query last.

    It tries `_PROBED` and the `hint` in rising order, within `limit` and the trained length.
    """

    def ends(length: int) -> Program[Floats]:
        """Return the probability at each position that predicts an end."""
        row = prompt.row(len(prompt.examples), length, model.mask_id)
        batch_row = BatchRow(np.array(row.ids), np.array(row.answer))
        candidates = np.tile(end_ids, (length, 1))
        found: list[Floats] = []
        probe = ScoringRow(
            (batch_row,), candidates, _Predicted(len(end_ids), backend), found.append
        )
        yield Unwatched(ScoringWork([probe], 1, len(row.ids)))
        return found[0][found[0] > 0]

    most = min(limit, max(_PROBED[0], (model.trained_length or sys.maxsize) - prompt.length))
    lengths = {min(length, most, _PROBED[-1]) for length in (*_PROBED, hint) if length}
    if len(lengths) == 1:
        return min(lengths), 0
    sureness: dict[int, float] = {}
    for length in sorted(lengths):
        predicted = yield from ends(length)
        window = _WINDOW
        if length < _PROBED[0]:  # a short hint has no more than its margin to spare
            window = max(1, length // 8)
        sureness[length] = predicted[-window:].sum() / window
        if sureness[length] >= _ENOUGH:
            needed = length - len(predicted) + _WINDOW
            return min(length, max(needed, _PROBED[0])), len(sureness)
    # Where more room makes the model little surer of an end, it isn't room that it lacks.
    best = max(sureness.values())
    enough = [length for length, sure in sureness.items() if sure > best / 2]
    return min(enough, default=max(lengths)), len(lengths)
