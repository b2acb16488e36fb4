"""The baselines: the work of the official models and samplers, and Algorithm 1 as it is printed.

Eager and unfused, with full logits and a loop over rows. The tests check them on the
fixtures. They share weights with our model, so that a comparison needs the memory of one.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dllm_fast.models.checkpoint import Layout
from dllm_fast.models.transformer import Shape
from dllm_fast.prompts.prompt import Row

FullForward = Callable[[Tensor], Tensor]  # [B, L] to [B, L, V]


class PlainTransformer:
    """LLaDA or Dream, on tensors that have the checkpoint's names."""

    def __init__(self, layout: Layout, shape: Shape, weights: Mapping[str, Tensor]) -> None:
        self.layout, self.shape, self.weights = layout, shape, weights

    def linear(self, name: str, x: Tensor) -> Tensor:
        return F.linear(x, self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias"))

    def norm(self, name: str, x: Tensor) -> Tensor:
        wide = x.float()
        wide = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + self.shape.norm_eps)
        return self.weights[f"{name}.weight"] * wide.to(x.dtype)

    def __call__(self, input_ids: Tensor) -> Tensor:
        shape, (embedding, final_norm, head) = self.shape, self.layout.outer
        x = F.embedding(input_ids, self.weights[f"{embedding}.weight"])
        channels = torch.arange(0, shape.head_size, 2, device=x.device) / shape.head_size
        places = torch.arange(x.shape[1], device=x.device).float()
        angles = torch.outer(places, shape.rope_theta**-channels).repeat(1, 2)
        precision = torch.float32 if shape.rope_float32 else x.dtype
        cos, sin = angles.cos().to(precision), angles.sin().to(precision)

        def rope(t: Tensor) -> Tensor:
            t = t.to(precision)
            low, high = t.chunk(2, -1)
            return (t * cos + torch.cat((-high, low), -1) * sin).to(x.dtype)

        for layer in range(shape.layers):
            first, second, *qkv, out, gate, up, down = (
                f"{self.layout.layer}.{layer}.{name}" for name in self.layout.inner
            )
            h = self.norm(first, x)
            q, k, v = (
                self.linear(name, h).unflatten(-1, (-1, shape.head_size)).transpose(1, 2)
                for name in qkv
            )
            q, k = rope(q), rope(k)
            if shape.kv_heads != shape.heads:
                k, v = (t.repeat_interleave(shape.heads // shape.kv_heads, 1) for t in (k, v))
            attended = F.scaled_dot_product_attention(q, k, v)
            x = x + self.linear(out, attended.transpose(1, 2).flatten(2))
            h = self.norm(second, x)
            x = x + self.linear(down, F.silu(self.linear(gate, h)) * self.linear(up, h))
        logits = self.linear(head, self.norm(final_norm, x))
        return torch.cat((logits[:, :1], logits[:, :-1]), 1) if shape.shifted else logits


def plain_step(
    logits: Tensor, tokens: Tensor, masked: Tensor, k: int, precision: torch.dtype | None = None
) -> Tensor:
    """Softmax, max, and a topk and scatter for each row. Returns the confidences, [B, L]."""
    confidence, best = logits.softmax(-1, dtype=precision).max(-1)
    open_confidence = confidence.masked_fill(~masked, -torch.inf)
    for row in range(len(tokens)):
        chosen = open_confidence[row].topk(k).indices
        tokens[row, chosen] = best[row, chosen]
    return confidence


class Decoded(NamedTuple):
    tokens: list[int]
    average_confidence: float | None


@torch.no_grad()
def plain_decode(
    forward: FullForward,
    row: Row,
    counts: Sequence[int],
    device: torch.device | str,
    *,
    scored: bool = False,
    precision: torch.dtype | None = None,
) -> Decoded:
    """A pass for each of `counts` and, if `scored`, one more. The softmax is in `precision`."""
    x, answer = torch.tensor([row.ids], device=device), slice(row.answer.start, row.answer.stop)
    mask_id, trace = row.ids[answer.start], []
    for k in [*counts, *[0] * scored]:
        trace.append(plain_step(forward(x), x, x == mask_id, k, precision)[0, answer])
    return Decoded(
        x[0, answer].tolist(), torch.stack(trace).double().mean().item() if scored else None
    )


def plain_route(
    forward: FullForward,
    rows: Sequence[Row],
    counts: Sequence[int],
    device: torch.device | str,
    precision: torch.dtype | None = None,
) -> tuple[int, list[Decoded]]:
    """One placement at a time. The winner's decode is kept, not run again."""
    decodes = [
        plain_decode(forward, row, counts, device, scored=True, precision=precision) for row in rows
    ]
    return max(range(len(rows)), key=lambda p: (decodes[p].average_confidence, p)), decodes
