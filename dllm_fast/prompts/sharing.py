"""A row as its shared examples and a window of its own, and the rows that prime the examples.

Without its query, every placement is the same run of tokens. A row is that run with one window
spliced in: the query, the answer, what ends it, and the joint that it adds.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from dllm_fast.models.forward.flat import Ints
from dllm_fast.models.forward.primed import Primer
from dllm_fast.models.model import Model
from dllm_fast.prompts.prompt import Prompt, Row


class Shared(NamedTuple):
    window: range
    primers: tuple[Primer, Primer]  # of the row, and of its twin under guidance

    @property
    def passes(self) -> int:
        """Rows that went through the model to prime for this one."""
        return sum(primer.passes for primer in self.primers)

    @property
    def found(self) -> int:
        """The row's tokens that somebody else had primed."""
        return 0 if self.passes else self.primers[0].tokens


def shared(model: Model, prompt: Prompt, position: int, row: Row) -> Shared:
    """Nothing in the primers depends on the query, or on the length of its answer."""
    shots, ids = len(prompt.examples), np.array(row.ids)
    joint = prompt.joint if shots else ()
    last = position == shots  # its joint comes before it; that of any other comes after
    window = range(
        row.query.start - len(joint) * last,
        row.span.stop + len(prompt.after) + len(joint) * (not last),
    )
    run, stand_in = np.delete(ids, slice(window.start, window.stop)), _stand_in(model, prompt)
    if position == 0 and shots:  # primed with it last, real weights lose 9 points here
        at, stand_in = len(prompt.opening), (*stand_in, *joint)
    else:
        at, stand_in = len(run) - len(prompt.closing), (*joint, *stand_in)
    if model.max_length is not None:  # the query fitted, but the stand-in may be longer
        stand_in = stand_in[len(run) - model.max_length :]
    primed: Ints = np.concatenate((run[:at], stand_in, run[at:]))
    primer = partial(Primer, stand_in=range(at, at + len(stand_in)), examples=run.tobytes())
    return Shared(window, (primer(primed), primer(np.full_like(primed, model.mask_id))))


def _stand_in(model: Model, prompt: Prompt) -> tuple[int, ...]:
    """Bare ids don't show where an output lies, so the last token before `after` stands for it."""
    if prompt._stand_in:
        return prompt._stand_in
    example, after = tuple(prompt.examples[0]) if prompt.examples else (), tuple(prompt.after)
    end = len(example) - len(after) if after and example[-len(after) :] == after else len(example)
    return (*example[: max(end - 1, 0)], model.mask_id, *example[end:])
