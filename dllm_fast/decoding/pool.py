"""What all decodes under way keep on the device, and the one copy that reads it back."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dllm_fast.models.forward.arena import Ranges
from dllm_fast.models.forward.flat import Ints, Line


class Reducer(Protocol):
    """What becomes of logits. Entries with equal reducers share a launch."""

    def __hash__(self) -> int: ...

    def pack(self, operands: Sequence[Any]) -> Ints:
        """The entries' operands, to go to the device with the pass."""

    def launch(self, pool: "Pool", logits: Tensor, packed: Tensor) -> Tensor:
        """Their logits, [tokens, V] or [rows, n, V], to float32 results, as many for each token.

        If it raises, it has changed nothing.
        """


@dataclass(slots=True, eq=False)
class Sheet:
    """The results of one launch: on the device, until the next readback."""

    values: Tensor | NDArray[np.float32]


@dataclass(slots=True, eq=False)
class Entry:
    """One placement's part in a pass: its row, and under guidance that row's twin.

    An id of ~c stands for the token in cell c of the pool.
    """

    lines: tuple[Line, ...]
    reducer: Reducer | None  # None drops the logits
    operands: Any = None
    # Shown its results and its logits, [lines, n, V], which are gone once the launch is over.
    review: Callable[[NDArray[np.float32], Tensor], None] | None = None
    result: tuple[Sheet, slice] | None = None  # once the pass is launched


class Pool:
    """A cell for each answer position of each placement: its token and its `unmask_step`."""

    def __init__(self, mask_id: int, device: torch.device | str) -> None:
        self.mask_id, self.device = mask_id, torch.device(device)
        self.cells = torch.empty(2, 0, dtype=torch.int64, device=device)
        self._ranges = Ranges(0, sys.maxsize)
        self._unread: list[Sheet] = []
        self._mirror = np.empty((2, 0), np.int64)

    def lease(self, count: int) -> int:
        """The first of `count` cells, all masked."""
        first = self._ranges.take(count)
        assert first is not None
        try:
            with torch.inference_mode(False):
                if (short := first + count - self.cells.shape[1]) > 0:
                    more = self.cells.new_empty(2, max(short, self.cells.shape[1] // 2))
                    self.cells = torch.cat((self.cells, more), 1)
                tokens, unmask_step = self.cells.narrow(1, first, count)
                tokens.fill_(self.mask_id)
                unmask_step.fill_(-1)
        except BaseException:
            self.give_back(first)
            raise
        return first

    def give_back(self, first: int) -> None:
        """The cells can still be read, until the next lease."""
        self._ranges.give_back(first)

    @staticmethod
    def holes(ids: Ints) -> Ints:
        """[2, n]: where flat `ids` stand for cells, and those cells."""
        (places,) = (ids < 0).nonzero()
        return np.array((places, ~ids[places]))

    def fill(self, ids: Tensor, holes: Tensor) -> None:
        ids.index_copy_(0, holes[0], self.cells[0].index_select(0, holes[1]))

    def reduce(self, entries: Sequence[Entry], logits: Tensor, packed: Tensor) -> None:
        """One launch for `entries`, which share their reducer. A review waits for the device."""
        sheet, each = Sheet(np.empty(0, np.float32)), 0.0
        if (reducer := entries[0].reducer) is not None:
            values = reducer.launch(self, logits, packed).flatten()
            sheet, each = Sheet(values), len(values) / logits.shape[:-1].numel()
            self._unread.append(sheet)
        start = 0
        for entry in entries:
            width = len(entry.lines[0].wanted)
            stop = start + len(entry.lines) * width
            part = slice(round(each * start), round(each * stop))
            if entry.review is not None:
                rows = logits.reshape(-1, width, logits.shape[-1])
                entry.review(self._values(sheet)[part], rows[start // width : stop // width])
            entry.result, start = (sheet, part), stop

    def read(self, entry: Entry) -> NDArray[np.float32]:
        """The entry's results. Waits for the device."""
        assert entry.result is not None
        sheet, part = entry.result
        return self._values(sheet)[part]

    def _values(self, sheet: Sheet) -> NDArray[np.float32]:
        if isinstance(sheet.values, Tensor):
            self._read_back()
        assert isinstance(sheet.values, np.ndarray)
        return sheet.values

    def read_cells(self, first: int, count: int) -> Ints:
        """[2, count]: tokens and `unmask_step`, after at least one step. Waits for the device."""
        if self._unread:
            self._read_back()
        return self._mirror[:, first : first + count]

    def _read_back(self) -> None:
        """All that has changed, for everybody, so that a pass waits at most once."""
        sheets = [sheet.values for sheet in self._unread if isinstance(sheet.values, Tensor)]
        bits = torch.cat((self.cells.flatten().view(torch.float32), *sheets)).cpu().numpy()
        start = 2 * self.cells.numel()
        self._mirror = bits[:start].view(np.int64).reshape(2, -1)
        for sheet in self._unread:
            stop = start + len(sheet.values)
            sheet.values, start = bits[start:stop].copy(), stop
        self._unread.clear()
