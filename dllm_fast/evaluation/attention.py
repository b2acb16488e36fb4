"""Measures attention flow (Eq. 5): how much the query's tokens attend to each example's.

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
    """The query's attention to each example, averaged over their tokens, heads and steps."""

    by_layer: NDArray[np.float64]  # [layers, examples]; its mean over layers is Eq. 5
    rollout: NDArray[np.float64]  # [examples]


def _head_mean(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, *_: Any, **more: Any
) -> Tensor:
    """Return one row's attention weights, [L, L], averaged over heads.

    The parameters are those of `F.scaled_dot_product_attention`. Heads are computed one at a time,
    which bounds the memory.
    """
    heads, length = query.shape[1:3]
    bias = query.new_zeros((), dtype=torch.float32)
    if attn_mask is not None:
        bias = attn_mask.float().log() if attn_mask.dtype == torch.bool else attn_mask.float()
    bias = bias.expand(1, heads, length, key.shape[2])
    scale = more.get("scale") or query.shape[3] ** -0.5
    total = torch.zeros_like(bias[0, 0])
    for head in range(heads):
        keys = key[0, head * key.shape[1] // heads].float()
        scores = torch.addmm(bias[0, head], query[0, head].float(), keys.T, alpha=scale)
        total += scores.softmax(-1)
    return total / heads


class _AttentionHook(TorchFunctionMode):
    """Calls `on_layer` with each layer's attention weights, [L, L], averaged over heads."""

    def __init__(self, length: int, on_layer: Callable[[Tensor], None]) -> None:
        super().__init__()
        self.square, self.on_layer = (length, length), on_layer

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if func is F.scaled_dot_product_attention:
            self.on_layer(_head_mean(*args, **kwargs or {}))
        elif func in (F.softmax, torch.softmax, Tensor.softmax) and result.shape[2:] == self.square:
            self.on_layer(result[0].float().mean(0))  # attention written out by hand
        return result


def _one_pass(model: Model, input_ids: Tensor, query: range, members: Tensor) -> Flow:
    """Return the flow of a single forward pass.

    `members` is [L, examples], and each of its columns averages over one example's tokens.
    """
    layers, carried = [], members

    def on_layer(weights: Tensor) -> None:
        nonlocal carried
        layers.append(weights[query.start : query.stop].mean(0) @ members)
        # Rollout is the product of (weights + I) / 2, last layer leftmost. Applied to `members`
        # as the layers come, it never becomes an L x L matrix.
        carried = (weights @ carried + carried) / 2

    encode = getattr(model.forward, "encode", None)
    if encode is not None:
        with _AttentionHook(input_ids.shape[1], on_layer):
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
    """Return the flow of a finished `placement` of `prompt`, averaged over its steps."""
    if placement.average_confidence is None:  # such a placement's trace lacks some steps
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

    # A step that unmasks nothing has the same input as the next step. Each distinct input is run
    # once, and weighted by its number of steps.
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
        by_layer = by_layer + count * flow.by_layer
        rollout = rollout + count * flow.rollout
    return Flow(by_layer / steps, rollout / steps)


def attention_record(model: Model, prompt: Prompt, result: RouteResult) -> StoredFlow:
    """Return the flow of each placement in the form in which a run stores it."""
    flows = [attention_flow(model, prompt, p) if p.finished else None for p in result.placements]
    return {
        "by_layer": [None if flow is None else flow.by_layer.tolist() for flow in flows],
        "rollout": [None if flow is None else flow.rollout.tolist() for flow in flows],
    }
