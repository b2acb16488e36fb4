"""A pass as flat data. Rows of any lengths lie end to end, and only attention parts them."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dllm_fast.models.forward.primed import Primer

Ints = NDArray[np.int64]

# A padded pass has room for one row to this many tokens. Empty rows cost attention idle blocks.
TOKENS_A_ROW = 16


class SharedKeys(NamedTuple):
    """The primed set that holds the rest of a row's keys and values."""

    kept: Tensor  # [layers, tokens, 2, heads, size]
    window: range  # the positions that the row adds to the set
    own: range  # those whose keys are the row's own: the window, and one more in a shifted model


class Line(NamedTuple):
    """One row of a pass, on the host."""

    ids: Ints  # [L]
    wanted: Ints  # the positions to predict
    window: range | None = None  # the positions to compute, or None for all
    lease: int | None = None  # where its keys and values are kept; an exact row keeps none
    primer: Primer | None = None  # whose set has the keys and values around the window
    shared: SharedKeys | None = None  # that set, once it is found and if it is read in place


class Stripe(NamedTuple):
    """Neighbouring rows of one shape, whose keys are neighbours too. SDPA takes them at once."""

    rows: int
    queries: int  # a row, as are the next two
    wanted: int
    keys: int
    first_key: int  # where the key of position 0 lies, or would lie if it were not shared
    starts: tuple[int, ...] = (0,)  # the position of each row's first query
    shared: SharedKeys | None = None  # such a stripe has one row

    def joined(self, row: "Stripe") -> "Stripe | None":
        """With one more row, if that is its like and its neighbour."""
        alike = (self.queries, self.wanted, self.keys) == (row.queries, row.wanted, row.keys)
        beside = self.first_key + self.rows * self.keys == row.first_key
        if not (alike and beside) or self.shared or row.shared:
            return None
        return self._replace(rows=self.rows + 1, starts=self.starts + row.starts)


class Flat(NamedTuple):
    """N tokens of R rows. An exact row's keys lie at its tokens' own places in the pass."""

    tokens: Tensor  # [3, N]: the id, the position, and where its key and value go
    rows: Tensor  # [4, R + 1]: the first query, the first wanted one, the first key, the key count
    wanted: Tensor | None  # [M] of the N tokens, row by row; None for all
    stripes: Sequence[Stripe]

    @classmethod
    def of_batch(cls, input_ids: Tensor, wanted: Tensor | None) -> Self:
        """Exact rows [B, L] that are on the device already, and [B, G] of their tokens."""
        batch, length = input_ids.shape
        count = length if wanted is None else wanted.shape[1]
        own = torch.arange(batch * length, device=input_ids.device)
        row = torch.arange(batch + 1, device=own.device)
        first = row * length
        return cls(
            torch.stack((input_ids.flatten(), own % length, own)),
            torch.stack((first, row * count, first, torch.full_like(row, length))),
            None if wanted is None else (wanted + first[:-1, None]).flatten(),
            [Stripe(batch, length, count, length, 0, (0,) * batch)],
        )


class PackedForward(ABC):
    """A `Forward` that also takes rows of several lengths, in one read of its weights."""

    shifted = False  # row i - 1 predicts position i

    @abstractmethod
    def packed(self, flat: Flat) -> Tensor:
        """The logits of the wanted tokens, [M, V]."""

    def forward(self, input_ids: Tensor, positions: Tensor) -> Tensor:
        """[B, L] and [B, G] to the logits at `positions`, [B, G, V]. Exact, and KV-free."""
        rows = (positions - 1).clamp(min=0) if self.shifted else positions
        return self.packed(Flat.of_batch(input_ids, rows)).unflatten(0, positions.shape)


def computed(line: Line, shifted: bool) -> range:
    """The positions that go through the layers."""
    if line.window is None:
        return range(len(line.ids))
    return range(max(line.window.start - shifted, 0), line.window.stop)


def lay_out(
    lines: Sequence[Line], shifted: bool, padded: int | None = None
) -> tuple[Ints, Ints, Ints, list[Stripe]]:
    """The fields of a `Flat`, on the host. With `padded`, their shapes depend on nothing else."""
    spans = [computed(line, shifted) for line in lines]
    if padded is not None:  # one more exact row takes up the slack, and empty ones follow it
        slack, none = padded - sum(map(len, spans)), np.empty(0, np.int64)
        empty = padded // TOKENS_A_ROW - len(lines)
        lines = [*lines, Line(np.zeros(slack, np.int64), none), *[Line(none, none)] * empty]
        spans += [range(slack), *[range(0)] * empty]

    table, tokens, wanted = [], 0, 0
    stripes: list[Stripe] = []
    for line, span in zip(lines, spans, strict=True):
        origin = tokens - span.start  # where position 0 would lie among the pass's tokens
        own = Stripe(
            rows=1,
            queries=len(span),
            wanted=len(line.wanted),
            keys=len(line.ids),
            first_key=origin if line.lease is None else line.lease,
            starts=(span.start,),
            shared=line.shared,
        )
        table.append((tokens, wanted, own.first_key, own.keys, origin, own.queries, own.wanted))
        tokens, wanted = tokens + own.queries, wanted + own.wanted
        if stripes and (both := stripes[-1].joined(own)):
            stripes[-1] = both
        else:
            stripes.append(own)
    columns = np.array([*table, (tokens, wanted, 0, 0, 0, 0, 0)]).T
    _, _, first_key, _, origins, counts, wanted_counts = columns

    flat = np.empty((3, tokens), np.int64)
    pieces = [line.ids[span.start : span.stop] for line, span in zip(lines, spans, strict=True)]
    np.concatenate(pieces, out=flat[0])
    flat[1] = np.arange(tokens) - origins.repeat(counts)
    flat[2] = flat[1] + first_key.repeat(counts)
    positions = np.concatenate([line.wanted for line in lines])
    rows = np.maximum(positions - 1, 0) if shifted else positions
    return flat, columns[:4], rows + origins.repeat(wanted_counts), stripes


def upload(arrays: Sequence[Ints], device: torch.device) -> list[Tensor]:
    """The same on `device`, by one copy that waits for nothing."""
    whole = torch.from_numpy(np.concatenate(arrays, axis=None))
    if device.type == "cuda":
        whole = whole.pin_memory()
    pieces = whole.to(device, non_blocking=device.type == "cuda")
    pairs = zip(pieces.split_with_sizes([x.size for x in arrays]), arrays, strict=True)
    return [piece if x.ndim == 1 else piece.view(x.shape) for piece, x in pairs]
