"""Where `gen_length="auto"` starts: from the examples' outputs, or else by asking the model.

Asking is the first stage of DAEDAL (arXiv 2508.00819). A model that has room to spare predicts EOS
at the end of its masks, and one that hasn't doesn't.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from dllm_fast import ops
from dllm_fast.decoding.history import Floats
from dllm_fast.decoding.pool import Pool
from dllm_fast.engine.driver import Program
from dllm_fast.engine.weighing import Question, Weighing
from dllm_fast.models.forward.flat import Ints, Line
from dllm_fast.models.model import Model
from dllm_fast.models.tokens import encode
from dllm_fast.prompts.prompt import Prompt

LONGEST = 2048
_FIRST, _STRIDE, _WINDOW, _ENOUGH, _SPARE = 64, 8, 32, 0.5, 16  # DAEDAL's
_MOST_AT_ONCE = 8  # lengths in one pass
_LEAST_MARGIN = 4


def first_length(model: Model, outputs: Sequence[str]) -> int:
    """The longest output and a quarter more, which is also room for the text that ends it."""
    if not outputs:
        return _FIRST
    longest = max(len(encode(model.tokenizer, output)) for output in outputs)
    return longest + max(_LEAST_MARGIN, math.ceil(longest / 4))


class _Predicted(NamedTuple):
    """Each candidate's probability where it is the likeliest token, and 0 elsewhere."""

    candidates: int
    backend: str | None

    def pack(self, operands: Sequence[Ints]) -> Ints:
        return np.concatenate(operands)

    def launch(self, pool: Pool, logits: Tensor, packed: Tensor) -> Tensor:
        confidence, token = ops.confidence(logits, self.backend)
        return confidence[..., None] * (token[..., None] == packed.view(*token.shape, -1))


class _Probe(Weighing):
    @property
    def share_done(self) -> float:
        return 0.0  # of the answer


def probing(
    model: Model,
    prompt: Prompt,
    end_ids: Sequence[int],
    limit: int,
    backend: str | None,
    max_rows: int | None,
) -> Program[tuple[int, int]]:
    """The length to start from, and how many rows it took to find, with the query last."""

    def question(length: int) -> Question:
        row = prompt.row(len(prompt.examples), length, model.mask_id)
        line, reducer = (
            Line(np.array(row.ids), np.array(row.answer)),
            _Predicted(len(end_ids), backend),
        )
        return Question((line,), np.tile(end_ids, (length, 1)), reducer, answers.append)

    lengths, tried = range(_FIRST, limit - _SPARE, _STRIDE), 0
    while batch := lengths[tried : tried + min(tried + 1, _MOST_AT_ONCE)]:
        answers: list[Floats] = []
        yield _Probe(map(question, batch), len(batch), prompt.length + batch[-1], max_rows=max_rows)
        tried += len(batch)
        for length, answer in zip(batch, answers, strict=True):
            if answer[answer > 0][-_WINDOW:].sum() / _WINDOW >= _ENOUGH:
                return length + _SPARE, tried
    return limit, tried
