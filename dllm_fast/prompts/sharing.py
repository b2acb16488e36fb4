"""Splits a row into the examples that it shares with other rows, and a window of its own.

Without its query, every placement is the same run of tokens. A row is that run with one window
spliced in: the query, the answer, the text that ends the answer, and the joint that it adds.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from dllm_fast.models.forward.packed_batch import Ints
from dllm_fast.models.forward.shared_prompts import Requester, SharedPrompt
from dllm_fast.models.model import Model
from dllm_fast.prompts.masking import ends_with
from dllm_fast.prompts.prompt import Prompt, Row

_ANYONE = Requester()


class SharedLayout(NamedTuple):
    """A row's own window, and the shared prompts that hold the keys and values around it."""

    window: range
    prompts: tuple[SharedPrompt, SharedPrompt]  # for the row, and for its unconditional row

    @property
    def prefills(self) -> int:
        """The number of passes that were run to prefill this row's shared prompts."""
        return sum(prompt.prefills for prompt in self.prompts)

    @property
    def cached_tokens(self) -> int:
        """The number of this row's tokens that had been prefilled for another request."""
        return self.prompts[0].tokens if self.prompts[0].reused and not self.prefills else 0


def shared_layout(
    model: Model, prompt: Prompt, position: int, row: Row, requester: Requester = _ANYONE
) -> SharedLayout:
    """Split `row`. Its shared prompts depend on neither the query nor the answer's length."""
    shots = len(prompt.examples)
    joint = prompt.joint if shots else ()
    start, stop = row.query.start, row.span.stop + len(prompt.after)
    if position < shots:
        window = range(start, stop + len(joint))
    elif shots:  # the last item's joint and separator come before it, and any other's after it
        window = range(start - len(joint) - prompt._trim, stop - prompt._trim)
    else:
        window = range(start, stop - prompt._trim)
    shared = np.delete(np.array(row.ids), slice(window.start, window.stop))
    stand_in = _stand_in(model, prompt)
    separator = prompt.after[len(prompt.after) - prompt._trim :] if shots else ()
    lengths = map(len, (prompt.opening, prompt.closing, separator, joint, stand_in))
    family = np.array([*lengths, *separator, *joint, *stand_in]).tobytes() + shared.tobytes()
    if position == 0 and shots:  # with the stand-in last, real weights lose 9 points here
        at, stand_in = len(prompt.opening), (*stand_in, *joint)
    else:
        if prompt._trim and ends_with(stand_in, prompt.after[-prompt._trim :]):
            stand_in = stand_in[: -prompt._trim]
        at, stand_in = len(shared) - len(prompt.closing), (*separator, *joint, *stand_in)
    if model.max_length is not None:  # the query fitted, but the stand-in may be longer
        stand_in = stand_in[len(shared) - model.max_length :]
    ids: Ints = np.concatenate((shared[:at], stand_in, shared[at:]))
    of_ids = partial(
        SharedPrompt, stand_in=range(at, at + len(stand_in)), family=family, requester=requester
    )
    return SharedLayout(window, (of_ids(ids), of_ids(np.full_like(ids, model.mask_id))))


def _stand_in(model: Model, prompt: Prompt) -> tuple[int, ...]:
    """Return the tokens that stand for the query in a prefill: an example with its output masked.

    A prompt of bare ids doesn't show where an output lies, so its last token before `after` is
    taken for the output.
    """
    if prompt._stand_in:
        return prompt._stand_in
    example = tuple(prompt.examples[0]) if prompt.examples else ()
    after = tuple(prompt.after)
    end = len(example) - len(after) if ends_with(example, after) else len(example)
    return (*example[: max(end - 1, 0)], model.mask_id, *example[end:])
