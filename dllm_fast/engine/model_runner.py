"""Runs scheduled rows through the model, and hands their logits to their consumers."""

import bisect
import contextlib
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from dllm_fast.decoding.token_pool import ScheduledRow, TokenPool
from dllm_fast.engine.budget import Budget
from dllm_fast.models.forward.caching import CachingForward
from dllm_fast.models.forward.cuda_graphs import capture_size
from dllm_fast.models.forward.kv_cache import KVCache
from dllm_fast.models.forward.packed_batch import (
    BatchRow,
    Ints,
    PackedBatch,
    PackedForward,
    SharedKeys,
    computed_positions,
    pack_rows,
    upload,
)
from dllm_fast.models.forward.shared_prompts import CacheKey, SharedPrompt
from dllm_fast.models.model import Model
from dllm_fast.ops.step import check_logits


def grouped(
    rows: Iterable[ScheduledRow], key: Callable[[ScheduledRow], Hashable]
) -> list[list[ScheduledRow]]:
    groups = defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return list(groups.values())


def tokens_of(row: ScheduledRow) -> int:
    """Return the most tokens that a pass computes for `row`. A shift adds one to a window."""
    first = row.batch_rows[0]
    return len(row.batch_rows) * (len(first.ids) if first.window is None else len(first.window) + 1)


def shape_of(row: ScheduledRow) -> Hashable:
    """Return what rows must agree in to form one `DenseBatch`."""
    first = row.batch_rows[0]
    return row.consumer, len(first.ids), len(first.wanted), first.window and len(first.window)


def _batch_rows(rows: Iterable[ScheduledRow]) -> list[BatchRow]:
    return [batch_row for row in rows for batch_row in row.batch_rows]


def _shared_prompts(rows: Iterable[ScheduledRow]) -> list[SharedPrompt]:
    return [row.shared_prompt for row in _batch_rows(rows) if row.shared_prompt]


def _packed_operands(rows: Sequence[ScheduledRow]) -> Ints:
    if (consumer := rows[0].consumer) is None:
        return np.empty(0, np.int64)
    return consumer.pack([row.operands for row in rows])


def _capture_size(net: PackedForward, rows: Sequence[BatchRow]) -> int | None:
    tokens = sum(len(computed_positions(row, net.shifted)) for row in rows)
    return capture_size(tokens, len(rows))


class DenseBatch:
    """Rows of one shape as plain [B, L] tensors, for a user's own forward and for a `Router`."""

    def __init__(self, pool: TokenPool, rows: Sequence[ScheduledRow]) -> None:
        self._pool, self._rows = pool, rows
        batch_rows = _batch_rows(rows)
        ids = np.array([row.ids for row in batch_rows])
        wanted = np.array([row.wanted for row in batch_rows])
        windows = np.array([row.window for row in batch_rows if row.window], np.int64)
        arrays = ids, wanted, windows, pool.placeholders(ids.ravel()), _packed_operands(rows)
        sent = upload(arrays, pool.device)
        self.input_ids, self.positions, window, placeholders, self._operands = sent
        pool.fill(self.input_ids.view(-1), placeholders)
        self.window = window if windows.size else None
        self.cache_rows = [
            i if row.first_slot is None else row.first_slot for i, row in enumerate(batch_rows)
        ]

    def consume(self, logits: Tensor) -> None:
        positions = self.positions
        check_logits(logits)
        if logits.shape[:-1] != positions.shape or logits.device != positions.device:
            raise ValueError(
                f"logits must be {list(positions.shape)} x V on {positions.device}, a row for "
                f"each answer position, got {list(logits.shape)} on {logits.device}"
            )
        self._pool.consume(self._rows, logits.detach(), self._operands)


class ModelRunner:
    """Owns what one engine keeps on the device: its token pool, and a KV cache of the model's."""

    def __init__(self, model: Model) -> None:
        self._model, self._forward = model, model.forward
        self._caching = model.forward if isinstance(model.forward, CachingForward) else None
        self.pool = TokenPool(model.mask_id, model.device)
        self._kv_cache: KVCache | None = None
        self._shared_keys: dict[int | None, SharedKeys] = {}  # by the first slot of their reader
        self.shared_prompt_room: int | None = None  # tokens; by default, what memory allows

    @property
    def shared_prompt_tokens(self) -> int:
        return self._caching.shared_prompts.tokens if self._caching else 0

    @property
    def capacity(self) -> int:
        return self._kv_cache.capacity if self._kv_cache else 0

    def _room(self) -> int:
        if self.shared_prompt_room is None:
            self.shared_prompt_room = Budget.of(self._model, None).for_shared_prompts(0)
        return self.shared_prompt_room

    def prefills(self, row: ScheduledRow) -> dict[CacheKey, int]:
        """Return the tokens of each shared prompt that must be prefilled before `row` can run."""
        if self._caching is None:
            return {}
        held = self._caching.shared_prompts
        prompts = (batch_row.shared_prompt for batch_row in row.batch_rows)
        return {prompt.key: len(prompt.ids) for prompt in prompts if prompt and prompt not in held}

    def sizes(self, rows: Iterable[ScheduledRow]) -> dict[ScheduledRow, int]:
        """Return each row's tokens. A prefill counts for the first row that needs it."""
        sizes: dict[ScheduledRow, int] = {}
        counted: set[CacheKey] = set()
        for row in rows:
            new = {key: size for key, size in self.prefills(row).items() if key not in counted}
            sizes[row] = tokens_of(row) + sum(new.values())
            counted.update(new)
        return sizes

    def split(
        self, sizes: Mapping[ScheduledRow, int], per_pass: int
    ) -> Iterator[list[ScheduledRow]]:
        """Split rows into as few batches as possible, of about equal sizes up to `per_pass`."""
        rows = list(sizes)
        mixed = len({row.batch_rows[0].first_slot is None for row in rows}) == 2
        if self._kv_cache and mixed:  # beside cached rows, exact rows use the scratch slots
            per_pass = min(per_pass, self._kv_cache.scratch)
        packs = isinstance(self._forward, PackedForward)
        for group in self._by_shared_prompts(rows) if packs else grouped(rows, shape_of):
            ends = list(accumulate((sizes[row] for row in group), initial=0))
            first = 0
            while first < len(group):
                tokens_left = ends[-1] - ends[first]
                even_size = tokens_left // math.ceil(tokens_left / per_pass)
                even_stop = bisect.bisect_left(ends, ends[first] + even_size)
                latest_stop = bisect.bisect(ends, ends[first] + per_pass) - 1
                stop = max(first + 1, min(even_stop, latest_stop))
                yield group[first:stop]
                first = stop

    def _by_shared_prompts(self, rows: list[ScheduledRow]) -> list[list[ScheduledRow]]:
        """Split `rows` into groups whose shared prompts fit in memory together."""
        groups: list[list[ScheduledRow]] = [[]]
        sizes: dict[CacheKey, int] = {}
        for row in rows:
            if own := {prompt.key: prompt.tokens for prompt in _shared_prompts([row])}:
                adds_more = sizes and own.keys() - sizes.keys()
                if adds_more and sum((sizes | own).values()) > self._room():
                    groups.append([])
                    sizes = {}
                sizes |= own
            groups[-1].append(row)
        return groups

    def run(self, rows: Sequence[ScheduledRow]) -> None:
        """Launch one forward pass on `rows`, and then their consumers."""
        net = self._forward
        assert net is not None
        if not isinstance(net, PackedForward):
            batch = DenseBatch(self.pool, rows)
            return batch.consume(net(batch.input_ids, batch.positions))
        if self._caching:
            lacks_graphs = self._caching.graphed and not self._kv_cache
            if lacks_graphs and _capture_size(net, _batch_rows(rows)):
                self._acquire_kv_cache(0)  # the graphs come with a KV cache
            if needed := _shared_prompts(rows):
                being_read = (keys.kv for keys in self._shared_keys.values())
                self._caching.shared_prompts.trim(self._room(), needed, being_read)
        self._run_packed(net, rows)

    def _run_packed(self, net: PackedForward, rows: Sequence[ScheduledRow]) -> None:
        """Run rows of any lengths and kinds, with one copy to the device."""
        pool, kv_cache = self.pool, self._kv_cache
        groups = grouped(rows, lambda row: row.consumer)
        for group in groups:
            group.sort(key=lambda row: len(row.batch_rows[0].ids))  # SDPA batches equal lengths
        batch_rows = [self._with_shared_keys(row) for group in groups for row in _batch_rows(group)]
        padded = _capture_size(net, batch_rows) if kv_cache and kv_cache.graph_runner else None
        tokens, row_table, wanted, attention_groups = pack_rows(batch_rows, net.shifted, padded)
        wants_all = len(wanted) == tokens.shape[1] and not net.shifted

        arrays = tokens, row_table, wanted, pool.placeholders(tokens[0])
        sent = upload([*arrays, *map(_packed_operands, groups)], pool.device)
        sent_tokens, sent_rows, sent_wanted, placeholders, *operands = sent
        pool.fill(sent_tokens[0], placeholders)
        batch = PackedBatch(
            sent_tokens, sent_rows, None if wants_all else sent_wanted, attention_groups
        )

        if kv_cache is None or not isinstance(net, CachingForward):
            logits = net.packed(batch)
        elif padded and kv_cache.graph_runner:
            logits = net.replayed(batch, kv_cache.graph_runner)
        else:
            uses_cache = any(row.first_slot is not None for row in batch_rows)
            logits = net.packed(batch, kv_cache if uses_cache else None)

        counts = [sum(len(row.wanted) for row in _batch_rows(group)) for group in groups]
        by_group = logits.split_with_sizes(counts)
        for group, own, packed in zip(groups, by_group, operands, strict=True):
            pool.consume(group, own, packed)

    def _with_shared_keys(self, row: BatchRow) -> BatchRow:
        """Find or prefill the row's shared prompt, and attach it if attention reads it in place.

        Only a row's first pass names its shared prompt. A cached row then holds on to the tensor,
        so that it is never prefilled again in the middle of a decode, or else gets a copy of it.
        """
        net, slot, window = self._caching, row.first_slot, row.window
        if window is None:
            self._shared_keys.pop(slot, None)  # a whole pass gives the row all of its own keys
        elif net and row.shared_prompt:
            kv = net.shared_prompts.get(row.shared_prompt, net.prefill)
            shared_keys = SharedKeys(kv, window, computed_positions(row, net.shifted))
            if slot is None or self._kv_cache is None:
                return row._replace(shared_keys=shared_keys)
            if net.reads_in_place:
                self._shared_keys[slot] = shared_keys
            else:
                net.copy_around(kv, window, self._kv_cache.row(slot, len(row.ids)))
        if slot in self._shared_keys:
            return row._replace(shared_keys=self._shared_keys[slot])
        return row

    def allocate_slots(self, rows: int, length: int, capacity: int) -> list[int] | None:
        """Return the first slot of each of `rows` new rows, or None if others must end first.

        If a KV cache has to be made, it gets room for at least `capacity` tokens.
        """
        if not self._is_large_enough(rows * length, capacity):
            if self._kv_cache and self._kv_cache.slots.allocated:
                return None
            self._acquire_kv_cache(rows * length, capacity)
        assert self._kv_cache is not None
        return self._kv_cache.allocate(rows, length)

    def free_slots(self, first_slot: int) -> None:
        assert self._kv_cache is not None
        self._kv_cache.slots.free(first_slot)
        self._shared_keys.pop(first_slot, None)

    def _is_large_enough(self, needed: int, budgeted: int) -> bool:
        if (kv_cache := self._kv_cache) is None:
            return False
        if kv_cache.graph_runner:  # a budget follows free memory, and capturing again is slow
            budgeted = budgeted * 7 // 8
        return kv_cache.capacity >= max(needed, budgeted)

    def _acquire_kv_cache(self, needed: int, budgeted: int = 0) -> None:
        """Take one of the model's idle KV caches, or make one if that is too small."""
        net = self._caching
        assert net is not None
        if self._kv_cache is None:
            with contextlib.suppress(IndexError):  # another thread may take the last
                self._kv_cache = net.idle_kv_caches.pop().reacquired()
        if self._is_large_enough(needed, budgeted):
            return
        capacity = max(needed, budgeted)
        if self._kv_cache and self._kv_cache.graph_runner and not budgeted:
            capacity = max(capacity, self._kv_cache.capacity * 3 // 2)  # so captures soon stop
        self._kv_cache = None  # the old memory is freed before the new is taken
        self._kv_cache = net.new_kv_cache(capacity)

    def free_memory(self) -> None:
        """Drop the KV cache, which must be empty, and the model's idle caches and prompts."""
        self._kv_cache = None
        if self._caching:
            self._caching.idle_kv_caches.clear()
            self._caching.shared_prompts.trim(0)

    def close(self, keep_kv_cache: bool) -> None:
        """Leave the KV cache with the model for the next call.

        Only its CUDA graphs are left unless `keep_kv_cache`, which suits a cache that is no larger
        than one request needed.
        """
        kv_cache, net = self._kv_cache, self._caching
        self._kv_cache = None
        self._shared_keys.clear()
        if not (kv_cache and net and (keep_kv_cache or kv_cache.graph_runner)):
            return
        if self.pool.device.type == "cuda":  # the next call may be on another stream
            torch.cuda.current_stream(self.pool.device).synchronize()
        kv_cache.slots.allocated.clear()  # Ctrl-C can fall between an allocation and its record
        if not keep_kv_cache or kv_cache.released_address is not None:
            kv_cache.release_memory()
        net.idle_kv_caches.append(kv_cache)
