"""One pass for the batches of several queries, in as few calls as the forward and memory allow."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from dllm_fast.models.forward.parts import Part
from dllm_fast.routing.memory import NoRoom, is_out_of_memory

Outcome = Tensor | Exception


def _tokens(part: Part) -> int:
    return (part.input_ids if part.window is None else part.window).numel()


def _halves(part: Part) -> list[Part]:
    middle = len(part.input_ids) // 2
    return [
        Part(
            part.input_ids[rows],
            part.positions[rows],
            None if part.window is None else part.window[rows],
            part.slots[rows],
            part.cache,
        )
        for rows in (slice(middle), slice(middle, None))
    ]


class SharedPasses:
    def __init__(self, forward: Any) -> None:
        self._forward = forward
        self._too_many: float = torch.inf  # tokens of the smallest call that ran out of memory

    def run(self, parts: Sequence[Part]) -> list[Outcome]:
        """Each part's logits or, if that part is to blame for an error, the error."""
        tokens = sum(map(_tokens, parts))
        one_row = len(parts) == 1 and len(parts[0].input_ids) == 1
        if tokens < self._too_many or one_row:
            try:
                return list(self._call(parts))
            except (ValueError, IndexError) as error:  # such as an id outside the vocabulary
                if len(parts) == 1:
                    return [error.with_traceback(None)]
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                self._too_many = min(self._too_many, tokens)
        # Out here the failed call's tensors are gone.
        if one_row:
            advice = "lower gen_length or the number of examples, or load the model quantised"
            return [NoRoom(f"out of memory on a single row of {tokens:,} tokens; {advice}")]
        if len(parts) > 1:
            return [*self.run(parts[: len(parts) // 2]), *self.run(parts[len(parts) // 2 :])]
        halves = [self.run([half])[0] for half in _halves(parts[0])]
        errors: list[Outcome] = [half for half in halves if isinstance(half, Exception)]
        return errors[:1] or [torch.cat([half for half in halves if isinstance(half, Tensor)])]

    def _call(self, parts: Sequence[Part]) -> Iterator[Tensor]:
        alike = defaultdict(list)  # rows of one shape become one part, unless they have a cache
        for i, part in enumerate(parts):
            shape = part.input_ids.shape[1], part.positions.shape[1]
            alike[shape if part.cache is None else i].append(i)
        merged = [_merge([parts[i] for i in members]) for members in alike.values()]
        found: dict[int, Tensor] = {}
        for members, logits in zip(alike.values(), self._logits(merged), strict=True):
            pieces = logits.split([len(parts[i].input_ids) for i in members])
            found.update(zip(members, pieces, strict=True))
        return (found[i] for i in range(len(parts)))

    def _logits(self, parts: list[Part]) -> list[Tensor]:
        if hasattr(self._forward, "together"):
            return self._forward.together(parts)
        # A forward of the user's may hand out one buffer again and again.
        return [self._forward(part.input_ids, part.positions).clone() for part in parts]


def _merge(parts: list[Part]) -> Part:
    if len(parts) == 1:
        return parts[0]
    return Part(torch.cat([p.input_ids for p in parts]), torch.cat([p.positions for p in parts]))
