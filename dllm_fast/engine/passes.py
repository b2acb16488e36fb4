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
from dllm_fast.engine.budget import Budget
from dllm_fast.models.forward.arena import Arena
from dllm_fast.models.forward.caching import CachingForward
from dllm_fast.models.forward.flat import (
    Flat,
    Ints,
    Line,
    PackedForward,
    SharedKeys,
    computed,
    lay_out,
    upload,
)
from dllm_fast.models.forward.graphs import rung
from dllm_fast.models.forward.primed import Key, Primer
from dllm_fast.models.model import Model
from dllm_fast.ops.step import check_logits


def grouped(entries: Iterable[Entry], key: Callable[[Entry], Hashable]) -> list[list[Entry]]:
    groups = defaultdict(list)
    for entry in entries:
        groups[key(entry)].append(entry)
    return list(groups.values())


def tokens_of(entry: Entry) -> int:
    """The most that a pass computes for it. A shift adds one to a window."""
    line = entry.lines[0]
    return len(entry.lines) * (len(line.ids) if line.window is None else len(line.window) + 1)


def _primers(entries: Iterable[Entry]) -> list[Primer]:
    return [line.primer for entry in entries for line in entry.lines if line.primer]


def _operands(entries: Sequence[Entry]) -> Ints:
    if (reducer := entries[0].reducer) is None:
        return np.empty(0, np.int64)
    return reducer.pack([entry.operands for entry in entries])


def _rung(net: PackedForward, entries: Sequence[Entry]) -> int | None:
    """The rung of the ladder that a pass would be padded to."""
    lines = [line for entry in entries for line in entry.lines]
    return rung(sum(len(computed(line, net.shifted)) for line in lines), len(lines))


def _run_packed(
    net: PackedForward,
    arena: Arena | None,
    pool: Pool,
    entries: Sequence[Entry],
    share: Callable[[Line], Line],
) -> None:
    """Rows of any lengths and kinds, from one copy to the device."""
    groups = grouped(entries, lambda entry: entry.reducer)
    for group in groups:
        group.sort(key=lambda entry: len(entry.lines[0].ids))  # SDPA takes like rows at once
    lines = [share(line) for group in groups for entry in group for line in entry.lines]
    padded = _rung(net, entries) if arena and arena.ladder else None
    tokens, rows, wanted, stripes = lay_out(lines, net.shifted, padded)
    every = len(wanted) == tokens.shape[1] and not net.shifted
    arrays = tokens, rows, wanted, pool.holes(tokens[0]), *map(_operands, groups)
    sent_tokens, sent_rows, sent_wanted, holes, *operands = upload(arrays, pool.device)
    flat = Flat(sent_tokens, sent_rows, None if every else sent_wanted, stripes)
    pool.fill(flat.tokens[0], holes)

    if arena is None or not isinstance(net, CachingForward):
        logits = net.packed(flat)
    elif padded and arena.ladder:
        logits = net.replayed(flat, arena.ladder)
    else:
        logits = net.packed(flat, arena if any(x.lease is not None for x in lines) else None)

    counts = [sum(len(line.wanted) for x in group for line in x.lines) for group in groups]
    for group, own, packed in zip(groups, logits.split_with_sizes(counts), operands, strict=True):
        pool.reduce(group, own, packed)


def shape_of(entry: Entry) -> Hashable:
    """Entries that agree in this make one `Batch`."""
    line = entry.lines[0]
    return entry.reducer, len(line.ids), len(line.wanted), line.window and len(line.window)


class Batch:
    """Rows of one shape as plain tensors, for a forward of the user's and for a `Router`."""

    def __init__(self, pool: Pool, entries: Sequence[Entry]) -> None:
        self._pool, self._entries = pool, entries
        lines = [line for entry in entries for line in entry.lines]
        rows, wanted = np.array([x.ids for x in lines]), np.array([x.wanted for x in lines])
        window = np.array([line.window for line in lines if line.window], np.int64)
        arrays = rows, wanted, window, pool.holes(rows.ravel()), _operands(entries)
        self.input_ids, self.positions, sent, holes, self._packed = upload(arrays, pool.device)
        pool.fill(self.input_ids.view(-1), holes)
        self.window = sent if window.size else None
        self.cache_rows = [i if x.lease is None else x.lease for i, x in enumerate(lines)]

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
        self._caching = model.forward if isinstance(model.forward, CachingForward) else None
        self._model = model
        self._arena: Arena | None = None
        self._shared: dict[int | None, SharedKeys] = {}  # by lease: the sets read in place
        self.room: int | None = None  # tokens for primed sets; by default, what memory allows

    @property
    def primed(self) -> int:
        """The tokens of the model's primed sets."""
        return self._caching.primed.tokens if self._caching else 0

    def _room(self) -> int:
        if self.room is None:
            self.room = Budget.of(self._model, None).for_primed(0)
        return self.room

    @property
    def capacity(self) -> int:
        return self._arena.capacity if self._arena else 0

    def calls(self, entries: list[Entry], per_pass: int) -> Iterator[list[Entry]]:
        """As few calls as the forward allows, of about equal sizes up to `per_pass`."""
        packs = isinstance(self._forward, PackedForward)
        exact = {entry.lines[0].lease is None for entry in entries}
        if self._arena and len(exact) == 2:  # beside cached rows, exact ones use the spare range
            per_pass = min(per_pass, self._arena.spare)
        for group in self._by_sets(entries) if packs else grouped(entries, shape_of):
            ends = list(accumulate(map(tokens_of, group), initial=0))
            first = 0
            while first < len(group):
                left = ends[-1] - ends[first]
                even = bisect.bisect_left(ends, ends[first] + left // math.ceil(left / per_pass))
                stop = max(first + 1, min(even, bisect.bisect(ends, ends[first] + per_pass) - 1))
                yield group[first:stop]
                first = stop

    def _by_sets(self, entries: list[Entry]) -> list[list[Entry]]:
        """In groups whose primed sets fit their room together."""
        groups: list[list[Entry]] = [[]]
        sizes: dict[Key, int] = {}
        for entry in entries:
            if own := {primer.key: primer.tokens for primer in _primers([entry])}:
                more = sizes and own.keys() - sizes.keys()
                if more and sum((sizes | own).values()) > self._room():
                    groups, sizes = [*groups, []], {}
                sizes |= own
            groups[-1].append(entry)
        return groups

    def run(self, entries: Sequence[Entry]) -> None:
        net = self._forward
        assert net is not None
        if not isinstance(net, PackedForward):
            batch = Batch(self.pool, entries)
            return batch.reduce(net(batch.input_ids, batch.positions))
        if self._caching and self._caching.graphed and not self._arena and _rung(net, entries):
            self._borrow(0)  # for its graphs
        if self._caching and (needed := _primers(entries)):
            self._caching.primed.trim(self._room(), needed)
        _run_packed(net, self._arena, self.pool, entries, self._share)

    def _share(self, line: Line) -> Line:
        """Find or prime the row's set, and return the row with the set if it is read in place.

        Only a row's first pass names its primer. A row with a lease then holds on to the set, so
        that it is never primed again in the middle of a decode, or else gets a copy of it.
        """
        net, lease, window = self._caching, line.lease, line.window
        if window is None:
            self._shared.pop(lease, None)  # a whole pass gives the row all of its own keys
        elif net and line.primer:
            kept = net.primed.get(line.primer, net.prime)
            shared = SharedKeys(kept, window, computed(line, net.shifted))
            if lease is None or self._arena is None:
                return line._replace(shared=shared)
            if net.reads_in_place:
                self._shared[lease] = shared
            else:
                net.place(kept, window, self._arena.row(lease, len(line.ids)))
        return line._replace(shared=self._shared[lease]) if lease in self._shared else line

    def lease(self, rows: int, length: int, capacity: int) -> list[int] | None:
        """Ranges of an arena of about `capacity` tokens or more. None if others must end first."""
        if not self._holds(rows * length, capacity):
            if self._arena and self._arena.ranges.leased:
                return None
            self._borrow(rows * length, capacity)
        assert self._arena is not None
        return self._arena.lease(rows, length)

    def give_back(self, lease: int) -> None:
        assert self._arena is not None
        self._arena.ranges.give_back(lease)
        self._shared.pop(lease, None)

    def _holds(self, needed: int, budgeted: int) -> bool:
        """A budget follows the free memory. Being a little short of it beats capturing anew."""
        if (arena := self._arena) is None:
            return False
        return arena.capacity >= max(needed, budgeted * 7 // 8 if arena.ladder else budgeted)

    def _borrow(self, needed: int, budgeted: int = 0) -> None:
        net = self._caching
        assert net is not None
        if self._arena is None:
            with contextlib.suppress(IndexError):  # another thread may take the last
                self._arena = net.idle.pop().moved_in()
        if self._holds(needed, budgeted):
            return
        capacity = max(needed, budgeted)
        if self._arena and self._arena.ladder and not budgeted:  # so that captures soon stop
            capacity = max(capacity, self._arena.capacity * 3 // 2)
        self._arena = None
        self._arena = net.new_arena(capacity)

    def free(self) -> None:
        """Drop the arena, of which nothing is leased, and the model's idle arenas and sets."""
        self._arena = None
        if self._caching:
            self._caching.idle.clear()
            self._caching.primed.trim(0)

    def close(self, keep_arena: bool) -> None:
        """The model keeps an arena that is only as large as one request needed, for the next.

        Of one that was sized from a budget, it keeps just the graphs.
        """
        arena, self._arena, net = self._arena, None, self._caching
        self._shared.clear()
        if not (arena and net and (keep_arena or arena.ladder)):
            return
        if self.pool.device.type == "cuda":  # the next may be on another stream
            torch.cuda.current_stream(self.pool.device).synchronize()
        arena.ranges.leased.clear()  # Ctrl-C can fall between a lease and its record
        if not keep_arena or arena.vacated_at is not None:
            arena.vacate()
        net.idle.append(arena)
