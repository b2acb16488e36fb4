"""Attention for the rows of a flat pass: whole, in an arena, or around a primed set."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from dllm_fast.models.forward.arena import Arena, empty_keys
from dllm_fast.models.forward.caching import CachingForward
from dllm_fast.models.forward.flat import Flat, Stripe

_CHUNK = 128  # queries of a sliding layer that are given one range of keys


class Attention:
    """For one pass: a layer's one scatter into the arena, if there is one, and its attention."""

    def __init__(
        self, flat: Flat, arena: Arena | None, flash: bool, net: CachingForward | None = None
    ) -> None:
        """`net` is needed for rows that read a primed set where it lies."""
        self._stripes, self._arena, self._flash = flat.stripes, arena, flash
        self._splicer = _Splicer(net, flat) if net and flat.primed else None
        if arena is not None:
            self._targets = arena.by_layer(flat.tokens[2]).unbind()
        if flash:
            *self._first_queries, first_keys, counts = flat.rows.int()
            self._key_counts = counts[:-1]
            self._first_keys = (
                first_keys if arena is None else arena.by_layer(flat.rows[2]).int().unbind()
            )
            # A most of 1 would pick the path for decoders, which reads no ranges.
            self._most_queries = max(2, *(max(s.queries, s.wanted) for s in flat.stripes))
            self._most_keys = max(stripe.keys for stripe in flat.stripes)

    def __call__(
        self, layer: int, q: Tensor, kv: Tensor, wanted_only: bool, band: "Band | None" = None
    ) -> Tensor:
        """[N, heads, size] and [N, 2, heads, size] to [N, heads * size].

        `q` may have the wanted tokens alone, unless a `band` limits how far each one sees.
        """
        if (arena := self._arena) is not None:
            kv = arena.write(self._targets[layer], kv)
        if self._flash:
            return self._packed(layer, q, kv, wanted_only).flatten(1)
        return self._by_stripes(layer, q, kv, wanted_only, band).flatten(1)

    def _packed(self, layer: int, q: Tensor, kv: Tensor, wanted_only: bool) -> Tensor:
        # The public `varlen_attn` takes `seqused_k` only from torch 2.13.
        return torch.ops.aten._flash_attention_forward(
            q,
            *kv.unbind(1),
            self._first_queries[wanted_only],
            self._first_keys if self._arena is None else self._first_keys[layer],
            self._most_queries,
            self._most_keys,
            dropout_p=0.0,
            is_causal=False,
            return_debug_mask=False,
            seqused_k=self._key_counts,
        )[0]

    def _by_stripes(
        self, layer: int, q: Tensor, kv: Tensor, wanted_only: bool, band: "Band | None"
    ) -> Tensor:
        arena, grouped, results, first = self._arena, q.shape[1] != kv.shape[2], [], 0
        halves = kv.unbind(1)
        for stripe in self._stripes:
            count, first_key = stripe.wanted if wanted_only else stripe.queries, stripe.first_key
            if arena is not None and first_key >= arena.spare:
                first_key += layer * arena.capacity
            keys = halves
            if self._splicer and stripe.spliced:
                own = kv[first_key : first_key + stripe.queries]
                keys, first_key = self._splicer.row(layer, stripe, own), 0
            k, v = (as_batch(half, first_key, stripe.rows, stripe.keys) for half in keys)
            own_q = as_batch(q, first, stripe.rows, count)
            if band is None:
                result = F.scaled_dot_product_attention(own_q, k, v, enable_gqa=grouped)
            else:
                result = band.attend(own_q, k, v, stripe.starts)
            results.append(result.transpose(1, 2).flatten(0, 1))
            first += stripe.rows * count
        return results[0] if len(results) == 1 else torch.cat(results)


class Band:
    """A sliding window: a token sees the keys that are at most `reach` positions from it."""

    def __init__(self, reach: int, like: Tensor, chunk: int = _CHUNK) -> None:
        self._reach, self._chunk = reach, chunk
        at = torch.arange(chunk + 2 * reach, device=like.device)
        far = (at[reach : reach + chunk, None] - at).abs() > reach
        self._mask = like.new_zeros(far.shape).masked_fill_(far, -torch.inf)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, starts: tuple[int, ...]) -> Tensor:
        """[rows, heads, tokens, size] each. Each row's queries are consecutive, from its start."""
        if len(set(starts)) > 1:
            rows = zip(q.split(1), k.split(1), v.split(1), zip(starts), strict=True)
            return torch.cat([self.attend(*row) for row in rows])
        results, first = [], starts[0]
        for part in q.split(self._chunk, 2):
            edge, count = first - self._reach, part.shape[2]
            low, high = max(edge, 0), min(first + count + self._reach, k.shape[2])
            seen = k[:, :, low:high], v[:, :, low:high]
            mask = self._mask[:count, low - edge : high - edge]
            results.append(F.scaled_dot_product_attention(part, *seen, mask))
            first += count
        return results[0] if len(results) == 1 else torch.cat(results, 2)


class _Splicer:
    """Rows that have no lease take turns in one layer's worth of keys and values.

    Two rows of one set differ only from the earlier window to the later one, so only that is
    rewritten. In the order of their windows, N+1 placements copy the set twice, not N+1 times.
    """

    def __init__(self, net: CachingForward, flat: Flat) -> None:
        self._net, self._sets, self._turns = net, flat.primed, functools.cache(net.turns)
        longest = max(stripe.keys for stripe in flat.stripes if stripe.spliced)
        self._row = empty_keys(net.shape, net.like, 1, longest)
        self._halves = self._row[0].unbind(1)
        # It holds a layer of a set up to one position and, moved by the shift, from another on.
        self._source: tuple[int, object] | None = None
        self._before = self._shift = self._after = 0

    def row(self, layer: int, stripe: Stripe, own: Tensor) -> tuple[Tensor, ...]:
        """Its keys and its values, [tokens, heads, size] each, given those that it computed."""
        assert stripe.spliced and stripe.spliced.primer and stripe.spliced.window  # noqa: PT018
        key, window = stripe.spliced.primer.key, stripe.spliced.window
        kept, row, (start,) = self._sets[key][layer : layer + 1], self._row, stripe.starts
        same, shift = self._source == (layer, key), len(window)
        before = self._before if same else 0
        after = self._after if same and self._shift == shift else stripe.keys
        if before < start:
            row[:, before:start] = kept[:, before:start]
        if window.stop < after:
            turns = self._turns(shift)[layer : layer + 1]
            self._net.move(
                kept[:, window.start : after - shift], turns, row[:, window.stop : after]
            )
        row[0, start : window.stop] = own
        self._source, self._before, self._shift, self._after = (
            (layer, key),
            start,
            shift,
            window.stop,
        )
        return self._halves


def as_batch(x: Tensor, first: int, rows: int, length: int) -> Tensor:
    """[N, heads, size] from token `first` on, as a view [rows, heads, length, size]."""
    (_, heads, size), (token, head, channel) = x.shape, x.stride()
    strides, start = (length * token, head, token, channel), x.storage_offset() + first * token
    return x.as_strided((rows, heads, length, size), strides, start)
