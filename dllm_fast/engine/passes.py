"""Entries to one call of a forward, and its logits to one launch for each reducer."""

import bisect
import contextlib
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from dllm_fast.decoding.pool import Entry, Pool
from dllm_fast.models.forward.arena import Arena
from dllm_fast.models.forward.flat import Flat, Ints, PackedForward, computed, lay_out, upload
from dllm_fast.models.forward.graphs import rung
from dllm_fast.models.forward.transformer import Transformer
from dllm_fast.models.model import Model
from dllm_fast.ops.step import check_logits


def grouped(entries: Iterable[Entry], key: Callable[[Entry], Hashable]) -> list[list[Entry]]:
    groups = defaultdict(list)
    for entry in entries:
        groups[key(entry)].append(entry)
    return list(groups.values())


def tokens_of(entry: Entry) -> int:
    """The most that a pass computes for it. A shift adds one to a window."""
    ids, _, window, _ = entry.lines[0]
    return len(entry.lines) * (len(ids) if window is None else len(window) + 1)


def _operands(entries: Sequence[Entry]) -> Ints:
    if (reducer := entries[0].reducer) is None:
        return np.empty(0, np.int64)
    return reducer.pack([entry.operands for entry in entries])


def _rung(net: PackedForward, entries: Sequence[Entry]) -> int | None:
    """The rung of the ladder that a pass would be padded to."""
    lines = [line for entry in entries for line in entry.lines]
    return rung(sum(len(computed(line, net.shifted)) for line in lines), len(lines))


def _run_packed(
    net: PackedForward, arena: Arena | None, pool: Pool, entries: Sequence[Entry]
) -> None:
    """Rows of any lengths and kinds, from one copy to the device."""
    groups = grouped(entries, lambda entry: entry.reducer)
    for group in groups:  # rows of one length side by side, which SDPA takes at once
        group.sort(key=lambda entry: len(entry.lines[0].ids))
    lines = [line for group in groups for entry in group for line in entry.lines]
    padded = _rung(net, entries) if arena and arena.ladder else None
    tokens, rows, wanted, stripes = lay_out(lines, net.shifted, padded)
    every = len(wanted) == tokens.shape[1] and not net.shifted
    arrays = tokens, rows, wanted, pool.holes(tokens[0]), *map(_operands, groups)
    sent = upload(arrays, pool.device)
    flat = Flat(sent[0], sent[1], None if every else sent[2], stripes)
    pool.fill(flat.tokens[0], sent[3])

    if arena is None or not isinstance(net, Transformer):
        logits = net.packed(flat)
    elif padded and arena.ladder:
        logits = net.replayed(flat, arena.ladder)
    else:
        logits = net.packed(flat, arena if any(x.lease is not None for x in lines) else None)

    counts = [sum(len(line.wanted) for x in group for line in x.lines) for group in groups]
    for group, own, packed in zip(groups, logits.split_with_sizes(counts), sent[4:], strict=True):
        pool.reduce(group, own, packed)


def shape_of(entry: Entry) -> Hashable:
    """Entries that agree in this make one `Batch`."""
    ids, wanted, window, _ = entry.lines[0]
    return entry.reducer, len(ids), len(wanted), window and len(window)


class Batch:
    """Rows of one shape as plain tensors, for a forward of the user's and for a `Router`."""

    def __init__(self, pool: Pool, entries: Sequence[Entry]) -> None:
        self._pool, self._entries = pool, entries
        lines = [line for entry in entries for line in entry.lines]
        ids, wanted, windows, leases = zip(*lines, strict=True)
        rows = np.array(ids)
        window = np.array(windows if windows[0] else [], np.int64)
        arrays = rows, np.array(wanted), window, pool.holes(rows.ravel()), _operands(entries)
        self.input_ids, self.positions, sent, holes, self._packed = upload(arrays, pool.device)
        pool.fill(self.input_ids.view(-1), holes)
        self.window = sent if windows[0] else None
        self.cache_rows = [i if lease is None else lease for i, lease in enumerate(leases)]

    def reduce(self, logits: Tensor) -> None:
        positions = self.positions
        check_logits(logits)
        if logits.shape[:-1] != positions.shape or logits.device != positions.device:
            raise ValueError(
                f"logits must be {list(positions.shape)} x V on {positions.device}, a row for "
                f"each answer position, got {list(logits.shape)} on {logits.device}"
            )
        self._pool.reduce(self._entries, logits.detach(), self._packed)


class Runner:
    """One driver's side of the device: its pool, and the model's arena while it has borrowed it."""

    def __init__(self, model: Model) -> None:
        self._forward, self.pool = model.forward, Pool(model.mask_id, model.device)
        self._arena: Arena | None = None

    @property
    def capacity(self) -> int:
        return self._arena.capacity if self._arena else 0

    def calls(self, entries: list[Entry], per_pass: int) -> Iterator[list[Entry]]:
        """As few calls as the forward allows, of about equal sizes up to `per_pass`."""
        packs = isinstance(self._forward, PackedForward)
        exact = {entry.lines[0].lease is None for entry in entries}
        if self._arena and len(exact) == 2:  # beside cached rows, exact ones use the spare range
            per_pass = min(per_pass, self._arena.spare)
        for group in [entries] if packs else grouped(entries, shape_of):
            ends = list(accumulate(map(tokens_of, group), initial=0))
            first = 0
            while first < len(group):
                left = ends[-1] - ends[first]
                even = bisect.bisect_left(ends, ends[first] + left // math.ceil(left / per_pass))
                stop = max(first + 1, min(even, bisect.bisect(ends, ends[first] + per_pass) - 1))
                yield group[first:stop]
                first = stop

    def run(self, entries: Sequence[Entry]) -> None:
        net = self._forward
        assert net is not None
        if not isinstance(net, PackedForward):
            batch = Batch(self.pool, entries)
            return batch.reduce(net(batch.input_ids, batch.positions))
        graphed = isinstance(net, Transformer) and net.graphed
        if graphed and self._arena is None and _rung(net, entries):
            self._borrow(0)  # for its graphs
        _run_packed(net, self._arena, self.pool, entries)

    def lease(self, rows: int, length: int, capacity: int) -> list[int] | None:
        """Ranges of an arena of at least `capacity` tokens. None if others must end first."""
        if self._arena is None or self._arena.capacity < max(capacity, rows * length):
            if self._arena and self._arena.ranges.leased:
                return None
            self._borrow(max(capacity, rows * length), budgeted=capacity > 0)
        assert self._arena is not None
        return self._arena.lease(rows, length)

    def give_back(self, lease: int) -> None:
        assert self._arena is not None
        self._arena.ranges.give_back(lease)

    def _borrow(self, capacity: int, budgeted: bool = False) -> None:
        net = self._forward
        assert isinstance(net, Transformer)
        if self._arena is None:
            with contextlib.suppress(IndexError):  # another thread may take the last
                self._arena = net.idle.pop()
        if self._arena is not None and self._arena.capacity >= capacity:
            return
        if self._arena and self._arena.ladder and not budgeted:  # so that captures soon stop
            capacity = max(capacity, self._arena.capacity * 3 // 2)
        self._arena = None
        self._arena = net.new_arena(capacity)

    def free(self) -> None:
        """Drop the arena, of which nothing is leased, and those that the model keeps."""
        self._arena = None
        if isinstance(self._forward, Transformer):
            self._forward.idle.clear()

    def close(self, keep_arena: bool) -> None:
        """The model keeps an arena that is only as large as one request needed, for the next."""
        arena, self._arena, net = self._arena, None, self._forward
        if keep_arena and arena and isinstance(net, Transformer):
            if self.pool.device.type == "cuda":  # the next may be on another stream
                torch.cuda.current_stream(self.pool.device).synchronize()
            arena.ranges.leased.clear()  # Ctrl-C can fall between a lease and its record
            net.idle.append(arena)
