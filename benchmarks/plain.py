"""The baselines: the work of the official models and samplers, and Algorithm 1 as it is printed.

Eager and unfused, with full logits and a loop over rows. The tests check them on the
fixtures. They share weights with our model, so that a comparison needs the memory of one.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dllm_fast.models.checkpoints.layouts import Layout
from dllm_fast.models.forward.transformer import Shape
from dllm_fast.prompts.prompt import Row

FullForward = Callable[[Tensor], Tensor]  # [B, L] to [B, L, V]
Kept = dict[int, tuple[Tensor, Tensor]]  # keys and values, by layer


class PlainTransformer:
    """Any family, on tensors that have the checkpoint's names."""

    def __init__(self, layout: Layout, shape: Shape, weights: Mapping[str, Tensor]) -> None:
        self.layout, self.shape, self.weights = layout, shape, weights

    def linear(self, name: str, x: Tensor) -> Tensor:
        return F.linear(x, self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias"))

    def norm(self, name: str, x: Tensor) -> Tensor:
        wide = x.float()
        wide = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + self.shape.norm_eps)
        return self.weights[f"{name}.weight"] * wide.to(x.dtype)

    def mlp(self, at: str, x: Tensor, expert: int | None = None) -> Tensor:
        names = self.layout.names
        gate, up, down = (at + name.format(expert) for name in (names.gate, names.up, names.down))
        return self.linear(down, F.silu(self.linear(gate, x)) * self.linear(up, x))

    def mixture(self, at: str, x: Tensor) -> Tensor:
        """One expert after another, each on the tokens that chose it."""
        scores = self.linear(at + self.layout.names.router, x).softmax(-1, dtype=torch.float32)
        (shares, chosen), total = scores.topk(self.shape.active_experts), torch.zeros_like(x)
        for expert in range(self.shape.experts):
            row, place, rank = (chosen == expert).nonzero(as_tuple=True)
            share = shares[row, place, rank, None].to(x.dtype)
            total[row, place] += self.mlp(at, x[row, place], expert) * share
        return total

    def __call__(
        self, input_ids: Tensor, kept: Kept | None = None, window: slice | None = None
    ) -> Tensor:
        """Logits of every row, or of `window` against the keys and values in `kept`."""
        shape, names, part = self.shape, self.layout.names, window or slice(None)
        x = F.embedding(input_ids[:, part], self.weights[f"{names.embedding}.weight"])
        channels = torch.arange(0, shape.head_size, 2, device=x.device) / shape.head_size
        places = torch.arange(input_ids.shape[1], device=x.device).float()[part]
        speeds = shape.rope_theta**-channels
        speeds = shape.rope_stretch(speeds) if shape.rope_stretch else speeds
        angles = torch.outer(places, speeds).repeat(1, 2)
        precision = torch.float32 if shape.rope_float32 else x.dtype
        cos, sin = angles.cos().to(precision), angles.sin().to(precision)

        def rope(t: Tensor) -> Tensor:
            t = t.to(precision)
            low, high = t.chunk(2, -1)
            return (t * cos + torch.cat((-high, low), -1) * sin).to(x.dtype)

        for layer in range(shape.layers):
            at = f"{names.layer}.{layer}."
            h = self.norm(at + names.attention_norm, x)
            q, k, v = (
                self.linear(at + name, h).unflatten(-1, (-1, shape.head_size)).transpose(1, 2)
                for name in (names.q, names.k, names.v)
            )
            if shape.qk_norm:
                q, k = self.norm(at + names.q_norm, q), self.norm(at + names.k_norm, k)
            q, k = rope(q), rope(k)
            if kept is not None and window is None:
                kept[layer] = k, v
            elif kept is not None:
                kept[layer][0][:, :, window], kept[layer][1][:, :, window] = k, v
                k, v = kept[layer]
            if shape.kv_heads != shape.heads:
                k, v = (t.repeat_interleave(shape.heads // shape.kv_heads, 1) for t in (k, v))
            attended = F.scaled_dot_product_attention(q, k, v)
            x = x + self.linear(at + names.out, attended.transpose(1, 2).flatten(2))
            h = self.norm(at + names.mlp_norm, x)
            x = x + (self.mixture(at, h) if shape.experts else self.mlp(at, h))
        head = names.embedding if shape.tied else names.head
        logits = self.linear(head, self.norm(names.final_norm, x))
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


@torch.no_grad()
def plain_cached_decode(
    net: PlainTransformer,
    row: Row,
    counts: Sequence[int],
    device: torch.device | str,
    cache: str,
    block_length: int,
    *,
    scored: bool = False,
) -> Decoded:
    """Each cache from its definition; "block" is Fast-dLLM's dual cache. Idle steps are skipped.

    Unless `scored`, the softmax covers the current block alone.
    """
    x, answer = torch.tensor([row.ids], device=device), row.answer
    mask_id, kept, trace, done, refreshed = row.ids[answer.start], {}, [], 0, None
    latest, idle = torch.zeros(len(row.ids), device=device), 0
    for k in [*counts, *[None] * scored]:
        if k == 0:
            idle += 1
            continue
        start = answer.start + done // block_length * block_length
        block = slice(start, min(start + block_length, answer.stop))
        opens = start != refreshed or k is None  # a new block, or the final pass
        whole = refreshed is None or (cache == "block" and opens)
        wide = cache == "examples" or opens
        first, stop = (row.query.start, answer.stop) if wide else (start, block.stop)
        first = 0 if whole else max(0, first - net.shape.shifted)
        logits = net(x, kept, None if whole else slice(first, stop))
        refreshed = start
        if scored:
            seen = slice(answer.start, answer.stop) if wide else block
            latest[seen] = logits[0, seen.start - first : seen.stop - first].softmax(-1).amax(-1)
            trace += [latest[answer.start : answer.stop].clone()] * (idle + 1)
        if k is not None:
            own = logits[:, block.start - first : block.stop - first]
            plain_step(own, x[:, block], x[:, block] == mask_id, k)
            done, idle = done + k, 0
    score = torch.stack(trace).double().mean().item() if scored else None
    return Decoded(x[0, answer.start : answer.stop].tolist(), score)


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
