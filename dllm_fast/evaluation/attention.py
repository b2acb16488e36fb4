"""Attention flow (Eq. 5): how much the query's tokens attend to each example's.

A finished decode is played again, step by step, while a `TorchFunctionMode` watches the model's
attention calls. So the models hold no code for this, and an ordinary decode pays nothing.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor
from torch.overrides import TorchFunctionMode

from dllm_fast.evaluation.schema import StoredFlow
from dllm_fast.models.model import Model
from dllm_fast.prompts.prompt import Prompt
from dllm_fast.routing.results import Placement, RouteResult


class Flow(NamedTuple):
    """Means over the query's tokens, an example's tokens, heads and steps."""

    by_layer: NDArray[np.float64]  # [layers, examples]; its mean over layers is Eq. 5
    rollout: NDArray[np.float64]  # [examples]


def _head_mean(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """[L, L] from the arguments of SDPA on one row, a head at a time."""
    heads, length = query.shape[1:3]
    bias = query.new_zeros((), dtype=torch.float32)
    if attn_mask is not None:
        bias = attn_mask.float().log() if attn_mask.dtype == torch.bool else attn_mask.float()
    bias, scale = bias.expand(1, heads, length, key.shape[2]), scale or query.shape[3] ** -0.5
    total = torch.zeros_like(bias[0, 0])
    for head in range(heads):
        shared = key[0, head * key.shape[1] // heads].float()
        scores = torch.addmm(bias[0, head], query[0, head].float(), shared.T, alpha=scale)
        total += scores.softmax(-1)
    return total / heads


class _Watch(TorchFunctionMode):
    """Calls `seen` with each layer's attention, [L, L], averaged over heads."""

    def __init__(self, length: int, seen: Callable[[Tensor], None]) -> None:
        super().__init__()
        self.square, self.seen = (length, length), seen

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if func is F.scaled_dot_product_attention:
            self.seen(_head_mean(*args, **kwargs or {}))
        elif func in (F.softmax, torch.softmax, Tensor.softmax) and result.shape[2:] == self.square:
            self.seen(result[0].float().mean(0))  # attention written out by hand
        return result


def _one_pass(model: Model, input_ids: Tensor, query: range, members: Tensor) -> Flow:
    """`members` is [L, examples], and each column averages over one example's tokens."""
    layers, carried = [], members

    def seen(weights: Tensor) -> None:
        nonlocal carried
        layers.append(weights[query.start : query.stop].mean(0) @ members)
        # Rollout is the product of (weights + I) / 2, last layer leftmost. Applied to `members`
        # as the layers come, it never becomes an L x L matrix.
        carried = (weights @ carried + carried) / 2

    encode = getattr(model.forward, "encode", None)
    if encode is not None:
        with _Watch(input_ids.shape[1], seen):
            encode(input_ids)
    if not layers:
        raise ValueError(
            "this model's attention can't be seen; "
            "use load(), or adapt() with SDPA or eager attention"
        )
    rollout = carried[query.start : query.stop].mean(0)
    return Flow(torch.stack(layers).cpu().double().numpy(), rollout.cpu().double().numpy())


@torch.no_grad()
def attention_flow(model: Model, prompt: Prompt, placement: Placement) -> Flow:
    """The flow over the steps of a finished `placement` of `prompt`."""
    if placement.average_confidence is None:  # then its trace is short of some steps
        raise ValueError(
            f"attention flow needs a finished and scored decode; placement {placement.position} "
            "was dropped by its search, or decoded with score=None"
        )
    if not all(map(len, (prompt.query, *prompt.examples))):
        raise ValueError(
            "attention flow needs tokens in each example, and in the query before its answer; "
            "put {input} before {output} in the template"
        )
    row = prompt.row(placement.position, len(placement.tokens), model.mask_id)
    members = torch.zeros(len(row.ids), len(row.examples), device=model.device)
    for k, span in enumerate(row.examples):
        members[span.start : span.stop, k] = 1 / len(span)

    # Idle steps see the same input as the next one, so each distinct input is run once.
    unmask_step = np.array(placement.unmask_step)
    steps = len(placement.trace) - (-1 not in unmask_step)  # an early stop has no final pass
    unmask_step[unmask_step < 0] = steps
    inputs = np.searchsorted(np.unique(unmask_step), np.arange(steps))
    _, firsts, counts = np.unique(inputs, return_index=True, return_counts=True)
    by_layer = rollout = np.zeros(())
    for step, count in zip(firsts, counts, strict=True):
        ids = np.array(row.ids)
        ids[row.answer] = np.where(unmask_step < step, placement.tokens, model.mask_id)
        flow = _one_pass(model, torch.tensor(ids[None], device=model.device), row.query, members)
        by_layer, rollout = by_layer + count * flow.by_layer, rollout + count * flow.rollout
    return Flow(by_layer / steps, rollout / steps)


def attention_record(model: Model, prompt: Prompt, result: RouteResult) -> StoredFlow:
    flows = [attention_flow(model, prompt, p) if p.finished else None for p in result.placements]
    return {
        "by_layer": [None if flow is None else flow.by_layer.tolist() for flow in flows],
        "rollout": [None if flow is None else flow.rollout.tolist() for flow in flows],
    }
