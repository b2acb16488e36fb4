"""Backend "triton": the launches of each op."""

from typing import NamedTuple

import torch
import triton
from torch import Tensor

from dllm_fast.ops.step import MAX_SUPPRESSED, ORDERS, Rule, Step
from dllm_fast.ops.triton_kernels import draw, finish, scan

INTERPRETED = not isinstance(scan.scan_kernel.jitted, triton.JITFunction)  # TRITON_INTERPRET=1
_WARP, _LOADS = 32, scan.LOADS.value
_POSITIONS, _DRAW_WARPS = finish.POSITIONS.value, draw.THREADS.value // _WARP


class ScanSettings(NamedTuple):
    """They decide the order of a row's sums, so they never depend on the batch or on a timing."""

    warps: int = 2
    splits: int = scan.MAX_SPLITS.value  # the most pieces of a row; the workspace holds no more

    @property
    def lanes(self) -> int:
        return 8 * _WARP * self.warps

    def cut(self, vocab: int) -> tuple[int, int]:
        """The pieces of a row, and the tiles of a piece."""
        tiles = (vocab - 1) // (_LOADS * self.lanes) + 1
        each = (tiles - 1) // self.splits + 1
        return (tiles - 1) // each + 1, each


SCAN = ScanSettings()


def _strided(x: Tensor) -> tuple[Tensor, int, int]:
    strides = x.stride()
    return x, strides[0], strides[1]


def _per_row(values: int | Tensor, unused: Tensor) -> tuple[Tensor, int, int]:
    return (values, values.stride(0), -1) if isinstance(values, Tensor) else (unused, 0, values)


def _slots(rule: Rule) -> int:
    """Rules with many ids have binaries of their own, so that the usual ones pay nothing."""
    return 3 if len(rule.suppressed) <= 3 else MAX_SUPPRESSED


def _scan(
    logits: Tensor, twin: Tensor | None, weight: float, rule: Rule, order: str
) -> tuple[tuple, int]:
    """Returns the arguments that the step's later launches also start with, and the splits."""
    batch, length, vocab = logits.shape
    splits, tiles = SCAN.cut(vocab)
    workspace = logits.new_empty(scan.PLANES * batch * length, dtype=torch.int32)
    own = _strided(logits)
    rows = *own, *(own if twin is None else _strided(twin)), weight, length, vocab
    ids = (rule.suppressed + (-1,) * MAX_SUPPRESSED)[:MAX_SUPPRESSED]
    shared = workspace, *rows, rule.mask_id, *ids
    constants = ORDERS.index(order), twin is not None, SCAN.lanes, _slots(rule)
    grid = batch * length, splits
    scan.scan_kernel.launch(grid, SCAN.warps, logits, (*shared, tiles), *constants)
    return shared, splits


def confidence(logits: Tensor, out: Tensor, token: Tensor) -> None:
    with torch.cuda.device_of(logits):
        (workspace, *_), splits = _scan(logits, None, 0.0, Rule(), "confidence")
        grid = (out.numel() - 1) // _POSITIONS + 1, 1
        arguments = workspace, out, token, out.numel(), splits
        finish.confidence_kernel.launch(grid, _POSITIONS // _WARP, workspace, arguments)


def log_probability(logits: Tensor, tokens: Tensor, out: Tensor) -> None:
    batch, length, vocab = logits.shape
    with torch.cuda.device_of(logits):
        (workspace, *_), splits = _scan(logits, None, 0.0, Rule(), "confidence")
        grid = (out.numel() - 1) // _POSITIONS + 1, 1
        rows = *_strided(logits), length, vocab, batch * length
        arguments = workspace, *rows, splits, tokens, tokens.shape[2], out
        finish.log_probability_kernel.launch(grid, _POSITIONS // _WARP, logits, arguments)


def unmask_step(logits: Tensor, step: Step) -> None:
    rule, sampling, (batch, length, _) = step.rule, step.sampling, logits.shape
    drawn, slots = sampling.needs_draw, _slots(rule)
    # A draw makes its own sums, and needs of the scan only the runner-up.
    order = "margin" if drawn else "confidence" if rule.order == "random" else rule.order
    with torch.cuda.device_of(logits):
        shared, splits = _scan(logits, step.unconditional, step.guidance, rule, order)
        shared += (
            len(rule.deferred),
            ORDERS.index(rule.order),
            rule.block_length,
            rule.threshold,
            int(step.unconditional is not None),
            splits,
            *_strided(step.unmask_step),
            *_per_row(step.step, step.tokens),
            *_per_row(sampling.seed, step.tokens),
            *_per_row(sampling.offset, step.tokens),
        )
        if drawn:
            scales = int(sampling.temperature > 0), sampling.scale, sampling.rank_scale
            arguments = *shared, *scales, sampling.top_p, sampling.top_k
            draw.draw_kernel.launch((batch * length, 1), _DRAW_WARPS, logits, arguments, slots)
        outputs = *_strided(step.tokens), *_strided(step.trace)
        arguments = *shared, *outputs, *_per_row(step.k, step.tokens), rule.spare_id, int(drawn)
        finish.unmask_kernel.launch((batch, 1), _POSITIONS // _WARP, logits, arguments, slots)
