"""The input of a forward pass: rows of any lengths, packed end to end with no padding.

Every layer but attention treats each token alone, so only attention needs to know where rows end.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dllm_fast.models.forward.shared_prompts import SharedPrompt

Ints = NDArray[np.int64]

# A batch that is padded for a CUDA graph has room for one row to this many tokens. Each empty row
# still costs attention an idle thread block.
TOKENS_PER_ROW = 16


class SharedKeys(NamedTuple):
    """A prefilled shared prompt, which holds the keys and values around a row's window."""

    kv: Tensor  # [layers, tokens, 2, heads, size]
    window: range  # the positions that the row adds to the shared prompt
    own: range  # those whose keys are the row's own: the window, and one more in a shifted model


class BatchRow(NamedTuple):
    """One row of a forward pass, on the host."""

    ids: Ints  # [L]
    wanted: Ints  # the positions to predict
    window: range | None = None  # the positions to compute, or None for all
    first_slot: int | None = None  # in the KV cache; an exact row has no slots
    shared_prompt: SharedPrompt | None = None  # which has the keys and values around the window
    shared_keys: SharedKeys | None = None  # set by the model runner, if they are read in place


class AttentionGroup(NamedTuple):
    """Neighbouring rows of one shape, whose keys are neighbours too. SDPA takes them as a batch."""

    rows: int
    queries: int  # in each row, as are the next two
    wanted: int
    keys: int
    first_key: int  # where the key of position 0 lies, or would lie if it were not shared
    starts: tuple[int, ...] = (0,)  # the position of each row's first query
    shared_keys: SharedKeys | None = None  # a group that has these has only one row

    def joined(self, row: "AttentionGroup") -> "AttentionGroup | None":
        """Return this group with one more row, or None if the row can't join it."""
        alike = (self.queries, self.wanted, self.keys) == (row.queries, row.wanted, row.keys)
        adjacent = self.first_key + self.rows * self.keys == row.first_key
        if not (alike and adjacent) or self.shared_keys or row.shared_keys:
            return None
        return self._replace(rows=self.rows + 1, starts=self.starts + row.starts)


class PackedBatch(NamedTuple):
    """N tokens of R rows, on the device. An exact row's slots are its tokens' indices among N."""

    tokens: Tensor  # [3, N]: each token's id, its position in its row, and its slot
    rows: Tensor  # [4, R + 1]: each row's first query, first wanted token, first key and key count
    wanted: Tensor | None  # [M]: the tokens whose logits are needed, row by row; None for all
    attention_groups: Sequence[AttentionGroup]

    @classmethod
    def of_dense(cls, input_ids: Tensor, wanted: Tensor | None) -> Self:
        """Pack exact rows, [B, L], that are already on the device. `wanted` is [B, G]."""
        rows, length = input_ids.shape
        count = length if wanted is None else wanted.shape[1]
        token = torch.arange(rows * length, device=input_ids.device)
        row = torch.arange(rows + 1, device=token.device)
        first = row * length
        return cls(
            torch.stack((input_ids.flatten(), token % length, token)),
            torch.stack((first, row * count, first, torch.full_like(row, length))),
            None if wanted is None else (wanted + first[:-1, None]).flatten(),
            [AttentionGroup(rows, length, count, length, 0, (0,) * rows)],
        )


class PackedForward(ABC):
    """A `Forward` that also takes rows of several lengths, in one read of its weights."""

    shifted = False  # whether the output at position i - 1 predicts position i, as in Dream

    @abstractmethod
    def packed(self, batch: PackedBatch) -> Tensor:
        """Return the logits of the wanted tokens, [M, V]."""

    def forward(self, input_ids: Tensor, positions: Tensor) -> Tensor:
        """Return the logits at `positions`, [B, G, V], from an exact pass with no KV cache."""
        wanted = (positions - 1).clamp(min=0) if self.shifted else positions
        return self.packed(PackedBatch.of_dense(input_ids, wanted)).unflatten(0, positions.shape)


def computed_positions(row: BatchRow, shifted: bool) -> range:
    """Return the positions of the row that go through the layers."""
    if row.window is None:
        return range(len(row.ids))
    return range(max(row.window.start - shifted, 0), row.window.stop)


def pack_rows(
    rows: Sequence[BatchRow], shifted: bool, padded: int | None = None
) -> tuple[Ints, Ints, Ints, list[AttentionGroup]]:
    """Return the fields of a `PackedBatch`, on the host.

    A CUDA graph needs fixed shapes. For one, `padded` gives the number of tokens to pad to.
    """
    spans = [computed_positions(row, shifted) for row in rows]
    if padded is not None:  # one more exact row takes up the slack, and empty rows follow it
        slack = padded - sum(map(len, spans))
        empty_rows = padded // TOKENS_PER_ROW - len(rows)
        none = np.empty(0, np.int64)
        filler = BatchRow(np.zeros(slack, np.int64), none)
        rows = [*rows, filler, *[BatchRow(none, none)] * empty_rows]
        spans += [range(slack), *[range(0)] * empty_rows]

    table, tokens, wanted = [], 0, 0
    groups: list[AttentionGroup] = []
    for row, span in zip(rows, spans, strict=True):
        origin = tokens - span.start  # where position 0 would lie among the batch's tokens
        own = AttentionGroup(
            rows=1,
            queries=len(span),
            wanted=len(row.wanted),
            keys=len(row.ids),
            first_key=origin if row.first_slot is None else row.first_slot,
            starts=(span.start,),
            shared_keys=row.shared_keys,
        )
        table.append((tokens, wanted, own.first_key, own.keys, origin, own.queries, own.wanted))
        tokens += own.queries
        wanted += own.wanted
        if groups and (both := groups[-1].joined(own)):
            groups[-1] = both
        else:
            groups.append(own)
    columns = np.array([*table, (tokens, wanted, 0, 0, 0, 0, 0)]).T
    _, _, first_key, _, origins, counts, wanted_counts = columns

    token_table = np.empty((3, tokens), np.int64)
    pieces = [row.ids[span.start : span.stop] for row, span in zip(rows, spans, strict=True)]
    np.concatenate(pieces, out=token_table[0])
    token_table[1] = np.arange(tokens) - origins.repeat(counts)
    token_table[2] = token_table[1] + first_key.repeat(counts)
    positions = np.concatenate([row.wanted for row in rows])
    if shifted:
        positions = np.maximum(positions - 1, 0)
    return token_table, columns[:4], positions + origins.repeat(wanted_counts), groups


def upload(arrays: Sequence[Ints], device: torch.device) -> list[Tensor]:
    """Send `arrays` to `device` in one copy, without waiting for the device."""
    whole = torch.from_numpy(np.concatenate(arrays, axis=None))
    if device.type == "cuda":
        whole = whole.pin_memory()
    sent = whole.to(device, non_blocking=device.type == "cuda")
    pairs = zip(sent.split_with_sizes([x.size for x in arrays]), arrays, strict=True)
    return [piece if x.ndim == 1 else piece.view(x.shape) for piece, x in pairs]
