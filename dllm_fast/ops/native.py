"""The backends "cpu" and "cuda", which call the compiled extensions.

The extensions know nothing of torch. So each tensor is passed as its address and strides, in tuples
that csrc/arguments.h turns into the structs of kernels.h.
"""

from dataclasses import dataclass
from types import ModuleType

import torch
from torch import Tensor

from dllm_fast.ops.step import DTYPES, ORDERS, Samples, Sampling, Step

ISAS = ("portable", "avx2", "avx512")  # a CPU that runs one runs those before it


def _logits(logits: Tensor) -> tuple[int, ...]:
    return logits.data_ptr(), DTYPES.index(logits.dtype), *logits.shape, *logits.stride()[:2]


def _per_row(values: float | Tensor) -> tuple[float, int, int]:
    if isinstance(values, Tensor):
        return 0, values.data_ptr(), values.stride(0)
    return values, 0, 0


def _sampling(sampling: Sampling) -> tuple[object, ...]:
    return (
        _per_row(sampling.temperature),
        _per_row(sampling.top_p),
        _per_row(sampling.top_k),
        sampling.rank_tempered,
        _per_row(sampling.seed),
        _per_row(sampling.offset),
        sampling.top_k_first,
    )


def _samples(out: Samples) -> tuple[int, int, int]:
    entropy = 0 if out.entropy is None else out.entropy.data_ptr()
    return out.token.data_ptr(), out.probability.data_ptr(), entropy


def _guidance(step: Step) -> tuple[float, ...]:
    if step.unconditional is None:
        return 0, 0, 0, 0.0
    return step.unconditional.data_ptr(), *step.unconditional.stride()[:2], step.guidance


def _step(step: Step) -> tuple[object, ...]:
    """Return the fields of the C++ `Step`, in order, with a tuple for each nested struct."""
    rule = step.rule
    return (
        *((x.data_ptr(), *x.stride()) for x in (step.tokens, step.unmask_step, step.trace)),
        _per_row(step.k),
        _per_row(step.step),
        (
            ORDERS.index(rule.order),
            rule.block_length,
            _per_row(rule.threshold),
            rule.mask_id,
            rule.suppressed,
            2 ** len(rule.deferred) - 1,  # a bit for each deferred id; those ids come first
        ),
        _sampling(step.sampling),
        _guidance(step),
    )


def _workspace(extension: ModuleType, logits: Tensor) -> Tensor:
    return logits.new_empty(extension.workspace_bytes(*logits.shape[:2]), dtype=torch.uint8)


def _stream(logits: Tensor) -> int:
    return torch.cuda.current_stream(logits.device).cuda_stream


@dataclass
class Cpu:
    """The backend that calls `dllm_fast._cpu`, which csrc/cpu.cpp defines, on torch's threads."""

    extension: ModuleType
    isa: int  # the instruction set to use, as an index into ISAS

    def sample(self, logits: Tensor, sampling: Sampling, step: int | Tensor, out: Samples) -> None:
        arguments = _logits(logits), _sampling(sampling), _per_row(step), _samples(out)
        self.extension.sample(*arguments, torch.get_num_threads(), self.isa)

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
    """The backend that calls `dllm_fast._cuda`, which csrc/cuda.cpp defines, on torch's stream.

    torch's allocator is stream-ordered, so a workspace may be dropped as soon as its kernels are
    launched.
    """

    extension: ModuleType

    def sample(self, logits: Tensor, sampling: Sampling, step: int | Tensor, out: Samples) -> None:
        workspace = _workspace(self.extension, logits)
        arguments = _logits(logits), _sampling(sampling), _per_row(step), _samples(out)
        with torch.cuda.device_of(logits):
            self.extension.sample(*arguments, workspace.data_ptr(), _stream(logits))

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
