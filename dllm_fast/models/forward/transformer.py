"""The bidirectional Llama-style transformer that every diffusion family runs on."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dllm_fast.models.forward.cache import KeysAndValues, attend
from dllm_fast.models.forward.compiling import compile_rowwise
from dllm_fast.models.forward.experts import Experts
from dllm_fast.models.forward.graphs import Graphs
from dllm_fast.models.forward.parts import Part, join, split, take_rows
from dllm_fast.models.forward.shape import Shape

# Tokens. A larger pass keeps the GPU busier than the host, so a graph would only cost memory.
_GRAPHED = 2048

Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]  # layer, q, k, v


def rotate(x: Tensor, rope: Tensor) -> Tensor:
    """RoPE on [N, heads, head_size]; `rope` is [N, head_size], cosines then sines."""
    cos, sin = rope[:, None].chunk(2, -1)
    low, high = x.to(rope.dtype).chunk(2, -1)
    return torch.cat((low * cos - high * sin, high * cos + low * sin), -1).to(x.dtype)


class RMSNorm(nn.Module):
    def __init__(self, shape: Shape, size: int | None = None) -> None:
        super().__init__()
        self.eps = shape.norm_eps
        self.weight = nn.Parameter(torch.ones(size or shape.width))

    def forward(self, x: Tensor) -> Tensor:
        # The weight comes after the cast back, as in the official models.
        return F.rms_norm(x.float(), x.shape[-1:], eps=self.eps).to(x.dtype) * self.weight


class Block(nn.Module):
    """A layer, as its halves before and after attention. Both treat each of N tokens alone."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.heads, self.kv_heads, self.head_size = shape.heads, shape.kv_heads, shape.head_size
        self.attention_norm, self.mlp_norm = RMSNorm(shape), RMSNorm(shape)
        self.qkv = nn.Linear(shape.width, shape.q_width + 2 * shape.kv_width, bias=shape.qkv_bias)
        self.q_norm = RMSNorm(shape, shape.head_size) if shape.qk_norm else None
        self.k_norm = RMSNorm(shape, shape.head_size) if shape.qk_norm else None
        self.out = nn.Linear(shape.q_width, shape.width, bias=shape.out_bias)
        self.experts = Experts(shape) if shape.experts else None
        if self.experts is None:
            self.gate_up = nn.Linear(shape.width, 2 * shape.mlp, bias=shape.mlp_bias)
            self.down = nn.Linear(shape.mlp, shape.width, bias=shape.mlp_bias)

    def project(self, x: Tensor, rope: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """[N, width] to rotated queries and keys, and values, [N, heads, head_size] each."""
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (-1, self.head_size))
        if self.q_norm is not None and self.k_norm is not None:
            q, k, v = qkv.split([self.heads, self.kv_heads, self.kv_heads], 1)
            return rotate(self.q_norm(q), rope), rotate(self.k_norm(k), rope), v
        qk, v = qkv.split([self.heads + self.kv_heads, self.kv_heads], 1)
        q, k = rotate(qk, rope).split([self.heads, self.kv_heads], 1)
        return q, k, v

    def mix(self, x: Tensor, attended: Tensor) -> Tensor:
        """Add attention's result and the MLP to `x`, all [N, width]."""
        x = x + self.out(attended)
        if self.experts is not None:
            return x + self.experts(self.mlp_norm(x))
        gate, up = self.gate_up(self.mlp_norm(x)).chunk(2, -1)
        return x + self.down(F.silu(gate) * up)


_HALVES: tuple[Callable, Callable] = Block.project, Block.mix


def _attend_within(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return attend(q, k.transpose(1, 2), v.transpose(1, 2))


class _Segment(NamedTuple):
    """What the layers compute of one `Part`."""

    tokens: Tensor  # [B, W]
    rope: Tensor  # [B, W, head_size]
    rows: Tensor | None  # [B, G] of those W, which the last layer finishes; None for all
    attention: Attend


@dataclass(frozen=True, eq=False)
class Cached:
    """A forward for one query. It also takes a `Router`'s `window` and `cache_rows`."""

    net: "Transformer"
    kept: KeysAndValues
    rope: Tensor  # [L, head_size]
    name: object = field(default_factory=object)  # its graphs hold this very cache's addresses

    def __call__(
        self, input_ids: Tensor, positions: Tensor, window: Tensor | None, slots: Sequence[int]
    ) -> Tensor:
        return self.net.together([Part(input_ids, positions, window, slots, self)])[0]


class Transformer(nn.Module):
    """A `Forward`. `compiled` fuses each half of a block and, on a GPU, turns on CUDA graphs."""

    def __init__(self, shape: Shape, compiled: bool = False) -> None:
        super().__init__()
        self.shape, self.compiled = shape, compiled
        self.quantization: str | None = None
        self.embedding = nn.Embedding(shape.vocab, shape.width)
        self.blocks = nn.ModuleList(Block(shape) for _ in range(shape.layers))
        self.norm = RMSNorm(shape)
        self.head = nn.Linear(shape.width, shape.vocab, bias=False)
        if shape.tied:
            self.head.weight = self.embedding.weight
        self.graphs: Graphs | None = Graphs()
        self.requires_grad_(False)

    def forward(self, input_ids: Tensor, positions: Tensor) -> Tensor:
        """[B, L] and [B, G] to the logits at `positions`, [B, G, V]. Exact, and KV-free."""
        return self.together([Part(input_ids, positions)])[0]

    def with_cache(self, rows: int, length: int) -> Cached:
        """Keys and values for `rows` rows of `length` tokens."""
        sizes = self.shape.layers, rows, self.shape.kv_heads, length, self.shape.head_size
        return Cached(self, KeysAndValues(*sizes, like=self.embedding.weight), self._rope(length))

    def together(self, parts: Sequence[Part]) -> list[Tensor]:
        """Each part's logits, from one read of the weights."""
        first, graphs = parts[0], self.graphs
        # Several parts seldom recur in one shape, and a cache's whole passes are too few.
        recurs = len(parts) == 1 and (first.cache is None or first.window is not None)
        recurs &= (first.input_ids if first.window is None else first.window).numel() <= _GRAPHED
        if not (recurs and self.compiled and graphs and graphs.serves(first.input_ids.device)):
            return self._logits(parts)

        def work(input_ids: Tensor, positions: Tensor, window: Tensor | None = None) -> Tensor:
            return self._logits([Part(input_ids, positions, window, first.slots, first.cache)])[0]

        key = first.cache and (first.cache.name, *first.slots)
        return [graphs.run(key, work, [x for x in first[:3] if isinstance(x, Tensor)])]

    def encode(self, input_ids: Tensor) -> Tensor:
        """Every layer on every row, without the final norm, for those who train or watch."""
        rope = self._rope(input_ids.shape[1]).expand(*input_ids.shape, -1)
        whole = _Segment(input_ids, rope, None, _attend_within)
        return self._layers([whole], compiled=False).unflatten(0, input_ids.shape)

    def _segment(self, part: Part) -> _Segment:
        input_ids, positions, window, slots, cache = part
        if window is None:
            rows = (positions - 1).clamp(min=0) if self.shape.shifted else positions
            attention = _attend_within if cache is None else cache.kept.attention(slots, None)
            rope = self._rope(input_ids.shape[1]) if cache is None else cache.rope
            return _Segment(input_ids, rope.expand(*input_ids.shape, -1), rows, attention)
        rows = positions - window[:, :1]
        if self.shape.shifted:  # at position 0 this repeats the first row, which does no harm
            window = torch.cat(((window[:, :1] - 1).clamp(min=0), window), 1)
        attention, every = cache.kept.attention(slots, window), rows.shape == window.shape
        tokens, rope = input_ids.gather(1, window), F.embedding(window, cache.rope)
        return _Segment(tokens, rope, None if every else rows, attention)

    def _logits(self, parts: Sequence[Part]) -> list[Tensor]:
        with torch.inference_mode(False), torch.no_grad():  # any other mode would recompile
            x = self._layers([self._segment(one) for one in parts], self.compiled)
            return split(self.head(self.norm(x)), [one.positions for one in parts])

    def _layers(self, segments: Sequence[_Segment], compiled: bool) -> Tensor:
        """The hidden states of the segments' rows, end to end."""
        tokens = [segment.tokens for segment in segments]
        x = self.embedding(join(tokens))
        kind = self.shape, self.quantization, x.dtype, x.device
        project, mix = _compiled_halves(*kind) if compiled else _HALVES
        rope = join([segment.rope for segment in segments])

        def wanted(rows: Tensor) -> list[Tensor]:
            pairs = zip(split(rows, tokens), segments, strict=True)
            return [own if s.rows is None else take_rows(own, s.rows) for own, s in pairs]

        for layer, block in enumerate(self.blocks):
            q, k, v = project(block, x, rope)
            last = layer == self.shape.layers - 1  # every position is still a key and a value
            x, queries = (join(wanted(x)), wanted(q)) if last else (x, split(q, tokens))
            each = zip(segments, queries, split(k, tokens), split(v, tokens), strict=True)
            x = mix(block, x, join([s.attention(layer, *qkv) for s, *qkv in each]).flatten(1))
        return x

    def _rope(self, length: int) -> Tensor:
        size, dtype = self.shape.head_size, self.embedding.weight.dtype
        places = torch.arange(length, device=self.embedding.weight.device)
        channels = torch.arange(0, size, 2, device=places.device, dtype=torch.float32) / size
        speeds, stretch = 1 / self.shape.rope_theta**channels, self.shape.rope_stretch
        angles = places[:, None] * (stretch(speeds) if stretch else speeds)
        rope = torch.cat((angles.cos(), angles.sin()), -1)
        return rope if self.shape.rope_float32 else rope.to(dtype)


@functools.cache
def _compiled_halves(*kind: object) -> tuple[Callable, Callable]:
    """Every layer of every model of one `kind` shares them, and no other kind does."""
    return compile_rowwise(Block.project), compile_rowwise(Block.mix)
