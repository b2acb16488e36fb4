"""Backends "cpu" and "cuda": tensors as the addresses and strides of csrc/arguments.h."""

from dataclasses import dataclass
from types import ModuleType

import torch
from torch import Tensor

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
