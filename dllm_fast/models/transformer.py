"""The bidirectional Llama-style transformer that every diffusion family runs on."""

import functools
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dllm_fast.models.cache import KeysAndValues, attend
from dllm_fast.models.compiling import compile_rowwise
from dllm_fast.models.experts import Experts
from dllm_fast.models.graphs import Graphs
from dllm_fast.models.shape import Shape

Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]  # layer, q, k, v


def take_rows(x: Tensor, rows: Tensor) -> Tensor:
    """[B, L, D] and [B, G] to [B, G, D]."""
    return x.gather(1, rows[..., None].expand(-1, -1, x.shape[-1]))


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
        return self._launch(None, self._whole_pass, input_ids, positions)

    def with_cache(self, rows: int, length: int) -> Callable[..., Tensor]:
        """A forward for one query, with keys and values for `rows` rows of `length` tokens.

        It also takes a `Router`'s `window` and `cache_rows`.
        """
        shape, name = self.shape, object()  # a graph holds the addresses of this very cache
        sizes = shape.layers, rows, shape.kv_heads, length, shape.head_size
        cache = KeysAndValues(*sizes, like=self.embedding.weight)

        def forward(
            input_ids: Tensor, positions: Tensor, window: Tensor | None, slots: Sequence[int]
        ) -> Tensor:
            if window is None:  # too few of these to repay a graph
                return self._whole_pass(input_ids, positions, cache.attention(slots, None))
            window_pass = functools.partial(self._window_pass, cache, slots)
            return self._launch((name, *slots), window_pass, input_ids, positions, window)

        return forward

    def encode(self, input_ids: Tensor) -> Tensor:
        """Every layer on every row, without the final norm, for those who train or watch."""
        return self._layers(input_ids, _places(input_ids), None, _attend_within, compiled=False)

    def _launch(self, key: object, work: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        if self.compiled and self.graphs is not None and self.graphs.serves(inputs[0].device):
            return self.graphs.run(key, work, inputs)
        return work(*inputs)

    def _whole_pass(
        self, input_ids: Tensor, positions: Tensor, attention: Attend = _attend_within
    ) -> Tensor:
        rows = (positions - 1).clamp(min=0) if self.shape.shifted else positions
        return self._logits(input_ids, _places(input_ids), rows, attention)

    def _window_pass(
        self,
        cache: KeysAndValues,
        slots: Sequence[int],
        input_ids: Tensor,
        positions: Tensor,
        window: Tensor,
    ) -> Tensor:
        rows = positions - window[:, :1]
        if self.shape.shifted:  # at position 0 this repeats the first row, which does no harm
            window = torch.cat(((window[:, :1] - 1).clamp(min=0), window), 1)
        attention = cache.attention(slots, window)
        every = rows.shape == window.shape
        return self._logits(input_ids.gather(1, window), window, None if every else rows, attention)

    def _logits(
        self, input_ids: Tensor, places: Tensor, rows: Tensor | None, attention: Attend
    ) -> Tensor:
        with torch.inference_mode(False), torch.no_grad():  # any other mode would recompile
            x = self._layers(input_ids, places, rows, attention, self.compiled)
            return self.head(self.norm(x))

    def _layers(
        self,
        input_ids: Tensor,
        places: Tensor,
        rows: Tensor | None,
        attention: Attend,
        compiled: bool,
    ) -> Tensor:
        """Tokens [B, W] at `places` to hidden states. The last layer finishes only `rows`."""
        x, batch = self.embedding(input_ids.flatten()), len(input_ids)
        kind = self.shape, self.quantization, x.dtype, x.device
        project, mix = _compiled_halves(*kind) if compiled else _HALVES
        rope = self._rope(places.flatten(), x.dtype)
        for layer, block in enumerate(self.blocks):
            q, k, v = (t.unflatten(0, (batch, -1)) for t in project(block, x, rope))
            if rows is not None and layer == self.shape.layers - 1:
                x = take_rows(x.unflatten(0, (batch, -1)), rows).flatten(0, 1)
                q = take_rows(q.flatten(2), rows).unflatten(2, q.shape[2:])
            x = mix(block, x, attention(layer, q, k, v).reshape(len(x), -1))
        return x.unflatten(0, (batch, -1))

    def _rope(self, places: Tensor, dtype: torch.dtype) -> Tensor:
        size = self.shape.head_size
        channels = torch.arange(0, size, 2, device=places.device, dtype=torch.float32) / size
        speeds, stretch = 1 / self.shape.rope_theta**channels, self.shape.rope_stretch
        angles = places[:, None] * (stretch(speeds) if stretch else speeds)
        rope = torch.cat((angles.cos(), angles.sin()), -1)
        return rope if self.shape.rope_float32 else rope.to(dtype)


def _places(input_ids: Tensor) -> Tensor:
    return torch.arange(input_ids.shape[1], device=input_ids.device).expand_as(input_ids)


@functools.cache
def _compiled_halves(*kind: object) -> tuple[Callable, Callable]:
    """Every layer of every model of one `kind` shares them, and no other kind does."""
    return compile_rowwise(Block.project), compile_rowwise(Block.mix)
