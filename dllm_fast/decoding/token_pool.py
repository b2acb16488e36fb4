"""The answer tokens of all running sequences, which stay on the device between passes.

The fused step writes tokens into the pool, and the next pass reads them from there. So the host can
queue pass after pass without waiting. When it does need values, one copy brings back everybody's.
"""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dllm_fast.models.forward.kv_cache import SlotAllocator
from dllm_fast.models.forward.packed_batch import BatchRow, Ints


class LogitsConsumer(Protocol):
    """What is done with a row's logits. Rows whose consumers are equal share one kernel launch."""

    def __hash__(self) -> int: ...

    def pack(self, operands: Sequence[Any]) -> Ints:
        """Return the rows' operands as one array, which goes to the device with the batch."""

    def launch(self, pool: "TokenPool", logits: Tensor, packed: Tensor) -> Tensor:
        """Turn logits, [tokens, V] or [rows, n, V], into float32 values, equally many a token.

        A launch that raises must have changed nothing, since the engine may try it again.
        """


@dataclass(slots=True, eq=False)
class PendingOutput:
    """The values of one launch. They are a tensor on the device until the next readback."""

    values: Tensor | NDArray[np.float32]


@dataclass(slots=True, eq=False)
class ScheduledRow:
    """One placement's part in a forward pass, and what is to be done with its logits.

    Attributes:
        batch_rows: The row and, under guidance, its unconditional row. An id of ~c in them is a
            placeholder for the token in cell c of the `TokenPool`.
        consumer: None drops the logits, for a pass that only fills the KV cache.
        operands: This row's arguments for the consumer.
        on_logits: Called with the consumer's values and the logits, [rows, n, V], while the logits
            still exist. It makes the pass wait for the device.
        output: Where the consumer's values are, once the pass has been launched.
    """

    batch_rows: tuple[BatchRow, ...]
    consumer: LogitsConsumer | None
    operands: Any = None
    on_logits: Callable[[NDArray[np.float32], Tensor], None] | None = None
    output: tuple[PendingOutput, slice] | None = None


class TokenPool:
    """A cell for each answer position of each sequence, with its token and its `unmask_step`."""

    def __init__(self, mask_id: int, device: torch.device | str) -> None:
        self.mask_id, self.device = mask_id, torch.device(device)
        self.cells = torch.empty(2, 0, dtype=torch.int64, device=device)
        self._allocator = SlotAllocator(0, sys.maxsize)
        self._unread: list[PendingOutput] = []
        self._host_cells = np.empty((2, 0), np.int64)  # as of the last readback

    def allocate(self, count: int) -> int:
        """Return the first of `count` new cells, which are all masked."""
        first = self._allocator.allocate(count)
        assert first is not None
        try:
            with torch.inference_mode(False):
                if (lacking := first + count - self.cells.shape[1]) > 0:
                    more = self.cells.new_empty(2, max(lacking, self.cells.shape[1] // 2))
                    self.cells = torch.cat((self.cells, more), 1)
                tokens, unmask_step = self.cells.narrow(1, first, count)
                tokens.fill_(self.mask_id)
                unmask_step.fill_(-1)
        except BaseException:
            self.free(first)
            raise
        return first

    def free(self, first: int) -> None:
        """Free the cells that begin at `first`. They can be read until the next allocation."""
        self._allocator.free(first)

    @staticmethod
    def placeholders(ids: Ints) -> Ints:
        """Return the indices of the placeholders among `ids`, and their cells, as [2, n]."""
        (indices,) = (ids < 0).nonzero()
        return np.array((indices, ~ids[indices]))

    def fill(self, ids: Tensor, placeholders: Tensor) -> None:
        """Replace the placeholders among `ids` with their cells' tokens, on the device."""
        ids.index_copy_(0, placeholders[0], self.cells[0].index_select(0, placeholders[1]))

    def consume(self, rows: Sequence[ScheduledRow], logits: Tensor, packed: Tensor) -> None:
        """Launch the consumer that `rows` share, and give each row its part of the output."""
        output, values_per_token = PendingOutput(np.empty(0, np.float32)), 0.0
        if (consumer := rows[0].consumer) is not None:
            output = PendingOutput(consumer.launch(self, logits, packed).flatten())
            values_per_token = len(output.values) / logits.shape[:-1].numel()
            self._unread.append(output)
        start = 0
        for row in rows:
            width = len(row.batch_rows[0].wanted)
            stop = start + len(row.batch_rows) * width
            part = slice(round(values_per_token * start), round(values_per_token * stop))
            if row.on_logits is not None:
                by_row = logits.reshape(-1, width, logits.shape[-1])
                row.on_logits(self._values(output)[part], by_row[start // width : stop // width])
            row.output = output, part
            start = stop

    def read(self, row: ScheduledRow) -> NDArray[np.float32]:
        """Return the consumer's values for `row`. This waits for the device."""
        assert row.output is not None
        output, part = row.output
        return self._values(output)[part]

    def _values(self, output: PendingOutput) -> NDArray[np.float32]:
        if isinstance(output.values, Tensor):
            self._read_back()
        assert isinstance(output.values, np.ndarray)
        return output.values

    def read_cells(self, first: int, count: int) -> Ints:
        """Return tokens and `unmask_step`, [2, count], of cells that have had at least one step.

        This waits for the device.
        """
        if self._unread:
            self._read_back()
        return self._host_cells[:, first : first + count]

    def _read_back(self) -> None:
        """Copy all cells and all pending outputs to the host, so that a pass waits at most once."""
        pending = [output.values for output in self._unread if isinstance(output.values, Tensor)]
        bits = torch.cat((self.cells.flatten().view(torch.float32), *pending)).cpu().numpy()
        start = 2 * self.cells.numel()
        self._host_cells = bits[:start].view(np.int64).reshape(2, -1)
        for output in self._unread:
            stop = start + len(output.values)
            output.values = bits[start:stop].copy()
            start = stop
        self._unread.clear()
