"""Backends "cpu" and "cuda": tensors as the addresses and strides of csrc/arguments.h."""

from dataclasses import dataclass
from types import ModuleType

import torch
from torch import Tensor

from dllm_fast.ops.rounding import padded_width
from dllm_fast.ops.step import DTYPES, ORDERS, Step

ISAS = ("portable", "avx2", "avx512")  # a CPU that runs one runs those before it


def _logits(logits: Tensor) -> tuple[int, ...]:
    return logits.data_ptr(), DTYPES.index(logits.dtype), *logits.shape, *logits.stride()[:2]


def _per_row(values: int | Tensor) -> tuple[int, int, int]:
    return (
        (0, values.data_ptr(), values.stride(0)) if isinstance(values, Tensor) else (values, 0, 0)
    )


def _guidance(step: Step) -> tuple[float, ...]:
    twin = step.unconditional
    return (0, 0, 0, 0.0) if twin is None else (twin.data_ptr(), *twin.stride()[:2], step.guidance)


def _step(step: Step) -> tuple[object, ...]:
    rule, sampling = step.rule, step.sampling
    return (
        *((x.data_ptr(), *x.stride()) for x in (step.tokens, step.unmask_step, step.trace)),
        _per_row(step.k),
        _per_row(step.step),
        (
            ORDERS.index(rule.order),
            rule.block_length,
            rule.threshold,
            rule.mask_id,
            rule.suppressed,
            2 ** len(rule.deferred) - 1,
        ),
        (
            1 / sampling.scale if sampling.temperature else 0.0,
            sampling.top_p,
            sampling.top_k,
            sampling.rank_tempered,
            _per_row(sampling.seed),
            _per_row(sampling.offset),
        ),
        _guidance(step),
    )


def _operand(x: Tensor | None, size: int, dtype: torch.dtype) -> Tensor | None:
    """As the kernel reads it. One of another size is an error."""
    return None if x is None else x.to(dtype).contiguous().view(size)


def _address(x: Tensor | None) -> int:
    return 0 if x is None else x.data_ptr()


def _workspace(extension: ModuleType, logits: Tensor) -> Tensor:
    return logits.new_empty(extension.workspace_bytes(*logits.shape[:2]), dtype=torch.uint8)


def _stream(logits: Tensor) -> int:
    return torch.cuda.current_stream(logits.device).cuda_stream


@dataclass
class Cpu:
    extension: ModuleType
    isa: int

    def confidence(self, logits: Tensor, out: Tensor, token: Tensor) -> None:
        self.extension.confidence(
            _logits(logits), out.data_ptr(), token.data_ptr(), torch.get_num_threads(), self.isa
        )

    def log_probability(self, logits: Tensor, tokens: Tensor, out: Tensor) -> None:
        arguments = _logits(logits), tokens.data_ptr(), tokens.shape[2], out.data_ptr()
        self.extension.log_probability(*arguments, torch.get_num_threads(), self.isa)

    def unmask_step(self, logits: Tensor, step: Step) -> None:
        workspace = _workspace(self.extension, logits)
        self.extension.unmask_step(
            _logits(logits), _step(step), workspace.data_ptr(), torch.get_num_threads(), self.isa
        )

    def round_rotated(
        self,
        x: Tensor,
        top: int,
        zero: int = 0,
        *,
        spare: int = 0,
        norm: tuple[Tensor, float] | None = None,
        gate_scale: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """`rounding.round_rotated`, with `zero` added and with `spare` more rows, left unwritten.

        Given a `norm`'s weight and epsilon, it rounds the RMS norm of `x`. Given a `gate_scale`
        [N, 1], it rounds silu(gate) * up, where those are the halves of `x * gate_scale`.
        """
        x = x if x.stride(1) == 1 else x.contiguous()
        rows, width = len(x), x.shape[1] // (1 if gate_scale is None else 2)
        gain, epsilon = norm or (None, 0.0)
        gain, gate_scale = _operand(gain, width, x.dtype), _operand(gate_scale, rows, torch.float32)
        threads, padded = torch.get_num_threads(), padded_width(width)
        values = x.new_empty(rows + spare, padded, dtype=torch.int8)
        scale = x.new_empty(rows, 1, dtype=torch.float32)
        workspace = scale.new_empty(threads, padded)
        self.extension.round_rotated(
            *(x.data_ptr(), DTYPES.index(x.dtype), rows, width, x.stride(0)),
            *(_address(gain), epsilon, _address(gate_scale)),
            *(values.data_ptr(), scale.data_ptr(), top, zero),
            *(workspace.data_ptr(), threads, self.isa),
        )
        return values, scale


@dataclass
class Cuda:
    """torch's allocator is stream-ordered, so a workspace may be dropped once it is launched on."""

    extension: ModuleType

    def confidence(self, logits: Tensor, out: Tensor, token: Tensor) -> None:
        workspace = _workspace(self.extension, logits)
        with torch.cuda.device_of(logits):
            addresses = (x.data_ptr() for x in (out, token, workspace))
            self.extension.confidence(_logits(logits), *addresses, _stream(logits))

    def log_probability(self, logits: Tensor, tokens: Tensor, out: Tensor) -> None:
        workspace = _workspace(self.extension, logits)
        arguments = _logits(logits), tokens.data_ptr(), tokens.shape[2], out.data_ptr()
        with torch.cuda.device_of(logits):
            self.extension.log_probability(*arguments, workspace.data_ptr(), _stream(logits))

    def unmask_step(self, logits: Tensor, step: Step) -> None:
        workspace = _workspace(self.extension, logits)
        with torch.cuda.device_of(logits):
            self.extension.unmask_step(
                _logits(logits), _step(step), workspace.data_ptr(), _stream(logits)
            )
