"""The backend "triton", which launches the kernels in `triton_kernels`.

Each op launches the scan, then a draw if one is needed, and then the finish.
"""

from typing import NamedTuple

import torch
import triton
from torch import Tensor

from dllm_fast.ops.step import MAX_SUPPRESSED, ORDERS, Rule, Samples, Sampling, Step
from dllm_fast.ops.triton_kernels import draw, finish, scan

INTERPRETED = not isinstance(scan.scan_kernel.jitted, triton.JITFunction)  # TRITON_INTERPRET=1
_WARP, _LOADS = 32, scan.LOADS.value
_POSITIONS, _DRAW_WARPS = finish.POSITIONS.value, draw.THREADS.value // _WARP


class ScanSettings(NamedTuple):
    """How the scan divides a position's logits among programs and threads.

    These settings decide the order of the sums, so they never depend on the batch or on a timing.
    """

    warps: int = 2
    splits: int = scan.MAX_SPLITS.value  # the most pieces of a row; the workspace holds no more

    @property
    def lanes(self) -> int:
        return 8 * _WARP * self.warps

    def cut(self, vocab: int) -> tuple[int, int]:
        """Return how many pieces a position's logits are cut into, and the tiles in a piece."""
        tiles = (vocab - 1) // (_LOADS * self.lanes) + 1
        each = (tiles - 1) // self.splits + 1
        return (tiles - 1) // each + 1, each


SCAN = ScanSettings()


def _strided(x: Tensor) -> tuple[Tensor, int, int]:
    strides = x.stride()
    return x, strides[0], strides[1]


def _per_row(values: float | Tensor, unused: Tensor) -> tuple[Tensor, int, float]:
    """Return a number or a [B] tensor as a kernel's `PerRow`.

    `unused` has the setting's dtype, and stands in as the pointer.
    """
    return (values, values.stride(0), -1) if isinstance(values, Tensor) else (unused, 0, values)


def _slots(rule: Rule) -> int:
    """Return how many suppressed ids the kernels are compiled for.

    Rules with many ids have binaries of their own, so that the usual rules pay nothing for them.
    """
    return 3 if len(rule.suppressed) <= 3 else MAX_SUPPRESSED


def _scan(
    logits: Tensor, unconditional: Tensor | None, weight: float, rule: Rule, order: str
) -> tuple[tuple, int]:
    """Launch the scan. Return the arguments that later launches share, and the count of pieces."""
    batch, length, vocab = logits.shape
    splits, tiles = SCAN.cut(vocab)
    workspace = logits.new_empty(scan.PLANES * batch * length, dtype=torch.int32)
    own = _strided(logits)
    rows = *own, *(own if unconditional is None else _strided(unconditional)), weight, length, vocab
    ids = (rule.suppressed + (-1,) * MAX_SUPPRESSED)[:MAX_SUPPRESSED]
    shared = workspace, *rows, rule.mask_id, *ids
    constants = ORDERS.index(order), unconditional is not None, SCAN.lanes, _slots(rule)
    grid = batch * length, splits
    scan.scan_kernel.launch(grid, SCAN.warps, logits, (*shared, tiles), *constants)
    return shared, splits


def _step_arguments(step: Step, splits: int) -> tuple:
    """Return the arguments that follow the scan's in both the draw and the step's finish."""
    rule, sampling = step.rule, step.sampling
    return (
        len(rule.deferred),
        ORDERS.index(rule.order),
        rule.block_length,
        *_per_row(rule.threshold, step.trace),
        int(step.unconditional is not None),
        splits,
        *_strided(step.unmask_step),
        *_per_row(step.step, step.tokens),
        *_per_row(sampling.seed, step.tokens),
        *_per_row(sampling.offset, step.tokens),
    )


def _draw(logits: Tensor, step: Step, shared: tuple, commits: bool) -> None:
    """Launch the draw. It makes its own sums, and needs only the runner-up from the scan."""
    sampling = step.sampling
    arguments = (
        *shared,
        *_per_row(sampling.temperature, step.trace),
        *_per_row(sampling.top_p, step.trace),
        *_per_row(sampling.top_k, step.tokens),
        *map(int, (sampling.rank_tempered, sampling.top_k_first, commits)),
    )
    grid = step.trace.numel(), 1
    draw.draw_kernel.launch(grid, _DRAW_WARPS, logits, arguments, _slots(step.rule))


def sample(logits: Tensor, sampling: Sampling, step: int | Tensor, out: Samples) -> None:
    token, probability, entropy = out
    rule, drawn = Rule("confidence" if entropy is None else "entropy"), sampling.tempered
    with torch.cuda.device_of(logits):
        shared, splits = _scan(logits, None, 0.0, rule, "margin" if drawn else rule.order)
        if drawn:  # as in a step, whose tensors the draw then leaves alone
            as_step = Step(token, token, probability, 0, step, rule, sampling)
            _draw(logits, as_step, shared + _step_arguments(as_step, splits), commits=False)
        workspace, rows = shared[0], token.numel()
        outputs = token, probability, probability if entropy is None else entropy
        arguments = workspace, *outputs, rows, splits, ORDERS.index(rule.order), int(drawn)
        grid = (rows - 1) // _POSITIONS + 1, 1
        finish.sample_kernel.launch(grid, _POSITIONS // _WARP, workspace, arguments)


def log_probability(logits: Tensor, tokens: Tensor, out: Tensor) -> None:
    batch, length, vocab = logits.shape
    with torch.cuda.device_of(logits):
        (workspace, *_), splits = _scan(logits, None, 0.0, Rule(), "confidence")
        grid = (out.numel() - 1) // _POSITIONS + 1, 1
        rows = *_strided(logits), length, vocab, batch * length
        arguments = workspace, *rows, splits, tokens, tokens.shape[2], out
        finish.log_probability_kernel.launch(grid, _POSITIONS // _WARP, logits, arguments)


def unmask_step(logits: Tensor, step: Step) -> None:
    rule, drawn = step.rule, step.sampling.needs_draw
    order = "margin" if drawn else "confidence" if rule.order == "random" else rule.order
    with torch.cuda.device_of(logits):
        shared, splits = _scan(logits, step.unconditional, step.guidance, rule, order)
        shared += _step_arguments(step, splits)
        if drawn:
            _draw(logits, step, shared, commits=True)
        outputs = *_strided(step.tokens), *_strided(step.trace)
        arguments = *shared, *outputs, *_per_row(step.k, step.tokens), rule.fallback_id, int(drawn)
        grid = len(step.tokens), 1
        finish.unmask_kernel.launch(grid, _POSITIONS // _WARP, logits, arguments, _slots(rule))
