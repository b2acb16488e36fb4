"""Where `gen_length="auto"` starts: from the examples' outputs, or else by asking the model.

Asking is the first stage of DAEDAL (arXiv 2508.00819). A model that has room to spare predicts EOS
at the end of its masks, and one that hasn't doesn't.
"""

import math
import sys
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
_PROBED = (64, 128, 256, 512)
_WINDOW, _ENOUGH = 32, 0.5  # DAEDAL's
_LEAST_MARGIN = 4


def can_end(model: Model, prompt: Prompt) -> bool:
    """Whether an answer can show where it ends."""
    return bool(model.eos_ids or prompt.end_ids or (prompt.stop and model.tokenizer is not None))


def expected_length(model: Model, prompt: Prompt, outputs: Sequence[str]) -> int | None:
    """What the examples suggest. Of a `Prompt` we know its first output, or only their lengths."""
    if outputs:
        return first_length(model, outputs)
    if not prompt.examples:
        return None
    return prompt._stand_in.count(model.mask_id) or max(map(len, prompt.examples))


def first_length(model: Model, outputs: Sequence[str]) -> int:
    """The longest output and a quarter more, which is also room for the text that ends it."""
    if not outputs:
        return _PROBED[0]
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
    hint: int | None = None,
) -> Program[tuple[int, int]]:
    """The length to start from, and how many rows it took to find, with the query last.

    It tries `_PROBED` and the `hint` in rising order, within `limit` and the trained length.
    """

    def ends(length: int) -> Program[Floats]:
        """The probability of each position that predicts an end."""
        row, found = prompt.row(len(prompt.examples), length, model.mask_id), list[Floats]()
        line = Line(np.array(row.ids), np.array(row.answer))
        reducer, tokens = _Predicted(len(end_ids), backend), np.tile(end_ids, (length, 1))
        yield _Probe([Question((line,), tokens, reducer, found.append)], 1, len(row.ids))
        return found[0][found[0] > 0]

    most = min(limit, max(_PROBED[0], (model.trained_length or sys.maxsize) - prompt.length))
    lengths = {min(length, most, _PROBED[-1]) for length in (*_PROBED, hint) if length}
    if len(lengths) == 1:
        return min(lengths), 0
    sureness: dict[int, float] = {}
    for length in sorted(lengths):
        predicted, window = (yield from ends(length)), _WINDOW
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
