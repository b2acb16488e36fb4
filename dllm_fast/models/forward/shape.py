"""The sizes and options that tell one transformer from another."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Stretch:
    """RoPE scaling for a longer context, which slows the channels' rotation by `factor`.

    With `periods`, as in Llama 3, only some channels are slowed. A channel whose full turn takes
    fewer tokens than the first period keeps its speed. A channel whose turn takes more than the
    second period is slowed in full. The channels in between are blended.
    """

    factor: float
    periods: tuple[float, float] | None = None

    def __call__(self, speeds: Tensor) -> Tensor:
        if self.periods is None:
            return speeds / self.factor
        fast, slow = (2 * math.pi / period for period in self.periods)
        kept = ((speeds - slow) / (fast - slow)).clamp(0, 1)
        return torch.lerp(speeds / self.factor, speeds, kept)


@dataclass(frozen=True)
class SlidingWindow:
    """The layers in which a token sees only the tokens at most `reach` positions away from it."""

    layers: frozenset[int]
    reach: int
    rope_theta: float


@dataclass(frozen=True)
class Shape:
    """A transformer's architecture, as read from its config: its sizes and its options."""

    width: int
    layers: int
    heads: int
    kv_heads: int
    mlp: int  # the MLP's hidden width, or that of one expert if there are experts
    vocab: int
    norm_eps: float
    rope_theta: float
    qkv_bias: bool
    rope_float32: bool  # else RoPE rotates in the model's dtype
    shifted: bool = False  # the logits at position i - 1 predict position i, as in Dream
    head_dim: int | None = None  # by default the heads share out the width
    qk_norm: bool = False  # each head of queries and keys is normalised before RoPE
    out_bias: bool = False
    mlp_bias: bool = False
    tied: bool = False  # the head's weight is the embedding's
    experts: int = 0
    active_experts: int = 0
    rope_stretch: Stretch | None = None
    gelu: bool = False  # otherwise the MLP's gate goes through SiLU
    sliding: SlidingWindow | None = None

    def reach(self, layer: int) -> int | None:
        """Return how far a token sees in this layer, or None if it sees the whole row."""
        return self.sliding.reach if self.sliding and layer in self.sliding.layers else None

    def theta(self, layer: int) -> float:
        """Return the base of this layer's RoPE."""
        if self.sliding and layer in self.sliding.layers:
            return self.sliding.rope_theta
        return self.rope_theta

    @property
    def head_size(self) -> int:
        return self.head_dim or self.width // self.heads

    @property
    def q_width(self) -> int:
        return self.heads * self.head_size

    @property
    def kv_width(self) -> int:
        return self.kv_heads * self.head_size
