"""What a forward declares in order to keep keys and values, and what follows from that."""

from abc import abstractmethod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dllm_fast.models.forward.arena import Arena, empty_keys
from dllm_fast.models.forward.flat import Flat, Line, PackedForward, lay_out, upload
from dllm_fast.models.forward.graphs import Ladder
from dllm_fast.models.forward.primed import PrimedSets, Primer
from dllm_fast.models.forward.rope import move
from dllm_fast.models.forward.shape import Shape


class CachingForward(PackedForward):
    """A forward whose rows can live in an arena, and whose positions enter only through RoPE.

    RoPE is a rotation, so a key that was computed at one position is moved to another by turning it
    through the distance. That lets every placement use one primed copy of the examples.
    """

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape, self.shifted = shape, shape.shifted
        self.idle: list[Arena] = []  # between calls, with their graphs
        self.primed = PrimedSets()

    def __getstate__(self) -> dict[str, Any]:
        state: Any = super().__getstate__()
        return state | {"idle": [], "primed": PrimedSets()}  # a copy captures and primes anew

    @property
    @abstractmethod
    def like(self) -> Tensor:
        """A tensor with the type and the device of the keys."""

    @abstractmethod
    def packed(self, flat: Flat, arena: Arena | None = None) -> Tensor: ...

    @abstractmethod
    def ropes(self, positions: Tensor) -> list[Tensor]:
        """Return each layer's RoPE for these positions, [N, 2, size]."""

    @property
    def reads_in_place(self) -> bool:
        """Whether attention reads a primed set where it lies, so that no row needs a copy."""
        return False

    @property
    def flash(self) -> bool:
        """Whether one call attends for all rows of a pass, however they differ."""
        return False

    @property
    def graphed(self) -> bool:
        """Whether its arenas come with a ladder."""
        return False

    def replayed(self, flat: Flat, ladder: Ladder) -> Tensor:
        raise NotImplementedError("a graphed forward must say how its ladder is replayed")

    @property
    def bytes_a_token(self) -> int:
        """In an arena, with a layer more for the spare range."""
        return (self.shape.layers + 1) * 2 * self.shape.kv_width * self.like.itemsize

    def new_arena(self, capacity: int) -> Arena:
        return Arena(self.shape, capacity, self.like, self.graphed)

    def prime(self, primer: Primer) -> Tensor:
        """Its set, as if the stand-in had been cut out of the row.

        The pass has no other row, so no bit of a set depends on what else is served.
        """
        ids, cut = primer.ids, primer.stand_in
        arena = Arena(self.shape, len(ids), self.like, graphed=False)
        *arrays, stripes = lay_out([Line(ids, np.zeros(1, np.int64), None, arena.spare)], False)
        tokens, rows, wanted = upload(arrays, self.like.device)
        self.packed(Flat(tokens, rows, wanted, stripes), arena)
        row = arena.row(arena.spare, len(ids))
        kept = empty_keys(self.shape, self.like, self.shape.layers, primer.tokens)
        kept[:, : cut.start] = row[:, : cut.start]
        self._move(row[:, cut.stop :], -len(cut), kept[:, cut.start :])
        if kept.is_cuda:  # its next reader may be on another stream
            torch.cuda.current_stream(kept.device).synchronize()
        return kept

    def place(self, kept: Tensor, window: range, row: Tensor) -> None:
        """Fill a row of an arena around its `window` with a copy of a primed set."""
        row[:, : window.start] = kept[:, : window.start]
        self._move(kept[:, window.start :], len(window), row[:, window.stop :])

    def _move(self, kept: Tensor, distance: int, out: Tensor) -> None:
        """Copy all layers' keys and values to positions that lie `distance` further on."""
        if kept.shape[1]:
            ropes = self.ropes(torch.full((1,), distance, device=kept.device))
            move(kept, torch.cat(ropes), out)
