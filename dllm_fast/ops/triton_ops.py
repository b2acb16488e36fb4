"""Backend "triton": the two launches of each op."""

import torch
import triton
from torch import Tensor

from dllm_fast.ops import triton_kernels as kernels
from dllm_fast.ops.step import ORDERS, Rule, Step

INTERPRETED = not isinstance(kernels.scan_kernel, triton.JITFunction)  # TRITON_INTERPRET=1
_TILE, _POSITIONS = kernels.TILE.value, kernels.POSITIONS.value
_SCAN = {"num_warps": 4, "enable_fp_fusion": True}
_FINISH = _SCAN | {"num_warps": 8}


def _scan(logits: Tensor, rule: Rule) -> Tensor:
    """The summaries of each row's pieces, [splits, fields, rows]."""
    batch, length, vocab = logits.shape
    piece = triton.cdiv(vocab, kernels.MAX_SPLITS.value * _TILE) * _TILE
    rows, splits = batch * length, triton.cdiv(vocab, piece)
    partials = logits.new_empty((splits, kernels.FIELDS.value, rows), dtype=torch.float32)
    kernels.scan_kernel[rows, splits](
        logits,
        partials,
        rows,
        length,
        vocab,
        piece,
        *logits.stride()[:2],
        rule.mask_id,
        *rule.suppressed,
        ORDER=ORDERS.index(rule.order),
        **_SCAN,
    )
    return partials


def _per_row(values: int | Tensor, unused: Tensor) -> tuple[Tensor, int, int]:
    return (values, values.stride(0), -1) if isinstance(values, Tensor) else (unused, 0, values)


def confidence(logits: Tensor, out: Tensor, token: Tensor) -> None:
    with torch.cuda.device_of(logits):
        partials = _scan(logits, Rule())
        splits, _, rows = partials.shape
        grid = (triton.cdiv(rows, _POSITIONS),)
        kernels.confidence_kernel[grid](partials, out, token, rows, splits, **_FINISH)


def unmask_step(logits: Tensor, step: Step) -> None:
    rule, (batch, length, _) = step.rule, logits.shape
    outputs = step.tokens, step.unmask_step, step.trace
    ks, *k = _per_row(step.k, step.tokens)
    steps, *now = _per_row(step.step, step.tokens)
    verdicts = logits.new_empty((batch, length, 2), dtype=torch.int32)
    with torch.cuda.device_of(logits):
        partials = _scan(logits, rule)
        kernels.unmask_kernel[(batch,)](
            logits,
            partials,
            verdicts,
            *outputs,
            ks,
            steps,
            *(stride for x in (logits, *outputs) for stride in x.stride()[:2]),
            *k,
            *now,
            length,
            len(partials),
            rule.block_length,
            rule.threshold,
            rule.mask_id,
            *rule.suppressed,
            len(rule.deferred),
            rule.spare_id,
            ORDER=ORDERS.index(rule.order),
            **_FINISH,
        )
