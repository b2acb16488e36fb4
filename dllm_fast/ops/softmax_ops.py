"""`confidence` and `log_probability`, which read the logits once and never store a softmax.

Each public function calls an op that is registered with `torch.library` at the end of this file.
torch dispatches the op to the private function of the same name.
"""

import torch
from torch import Tensor

from dllm_fast.checks import check_int
from dllm_fast.ops.backends import get_backend
from dllm_fast.ops.step import (
    Samples,
    Sampling,
    as_rows,
    check_logits,
    check_storage,
    check_tensor,
    detached,
)


def confidence(logits: Tensor, backend: str | None = None) -> tuple[Tensor, Tensor]:
    """Return `logits.float().softmax(-1).max(-1)`, computed in one read of the logits.

    Args:
        logits: [..., V] in float32, bfloat16 or float16.
        backend: "torch", "cpu", "triton" or "cuda". None is "cpu" for CPU tensors, "triton" for
            CUDA tensors and "torch" for any other.

    Returns:
        The confidence, [...] float32, and the first argmax, [...] int64. A row with a NaN, a
        +inf or nothing but -inf has no softmax: its confidence is NaN and its token 0.

    >>> confidence(torch.tensor([[1.0, 3.0, 4.0]]).log())
    (tensor([0.5000]), tensor([2]))
    """
    check_logits(logits)
    return torch.ops.dllm_fast.confidence.default(detached(logits), backend)


def log_probability(logits: Tensor, tokens: Tensor, backend: str | None = None) -> Tensor:
    """Return `logits.float().log_softmax(-1)` at `tokens`, computed in one read of the logits.

    The result keeps its digits where p rounds to 1, and where p underflows. It has no gradient.

    Args:
        logits: [..., V] in float32, bfloat16 or float16.
        tokens: [...] int64, or [..., K] for several tokens of each row. An id outside the
            vocabulary is an error on a CPU; a GPU, which can't report it without waiting, gives
            it NaN.
        backend: As for `confidence`.

    Returns:
        log p in float32, shaped like `tokens`. It is NaN where a row has no softmax.

    >>> logits = torch.tensor([[1.0, 3.0, 4.0]]).log()
    >>> log_probability(logits, torch.tensor([2])).exp()
    tensor([0.5000])
    >>> log_probability(logits, torch.tensor([[0, 1]])).exp()
    tensor([[0.1250, 0.3750]])
    """
    check_logits(logits)
    rows = logits.shape[:-1]
    several = isinstance(tokens, Tensor) and tokens.ndim == logits.ndim
    shape = (*rows, tokens.shape[-1]) if several else rows
    check_tensor("tokens", tokens, shape, torch.int64, logits.device)
    return torch.ops.dllm_fast.log_probability.default(detached(logits), tokens, backend)


def _confidence_outputs(logits: Tensor, backend: str | None = None) -> tuple[Tensor, Tensor]:
    shape = logits.shape[:-1]
    return logits.new_empty(shape, dtype=torch.float32), logits.new_empty(shape, dtype=torch.int64)


def _confidence(logits: Tensor, backend: str | None) -> tuple[Tensor, Tensor]:
    implementation = get_backend(backend, logits.device)
    out, token = _confidence_outputs(logits)
    if out.numel():
        check_storage("logits", logits)
        rows = as_rows(logits)
        batch, length, _ = rows.shape
        greedy = Samples(token.view(batch, length), out.view(batch, length))
        implementation.sample(rows, Sampling(), 0, greedy)
    return out, token


def _log_probability_output(logits: Tensor, tokens: Tensor, backend: str | None = None) -> Tensor:
    return logits.new_empty(tokens.shape, dtype=torch.float32)


def _log_probability(logits: Tensor, tokens: Tensor, backend: str | None) -> Tensor:
    implementation = get_backend(backend, logits.device)
    out = _log_probability_output(logits, tokens)
    if out.numel():
        check_storage("logits", logits)
        check_storage("tokens", tokens)
        if tokens.is_cpu:  # reading a GPU's tokens would wait for the device
            for token in tokens.aminmax():
                check_int("an id in tokens", int(token), 0, logits.shape[-1] - 1)
        rows = as_rows(logits)
        shape = *rows.shape[:2], -1
        implementation.log_probability(rows, tokens.contiguous().view(shape), out.view(shape))
    return out


torch.library.define("dllm_fast::confidence", "(Tensor logits, str? backend) -> (Tensor, Tensor)")
torch.library.impl("dllm_fast::confidence", "default", _confidence)
torch.library.register_fake("dllm_fast::confidence", _confidence_outputs)

torch.library.define(
    "dllm_fast::log_probability", "(Tensor logits, Tensor tokens, str? backend) -> Tensor"
)
torch.library.impl("dllm_fast::log_probability", "default", _log_probability)
torch.library.register_fake("dllm_fast::log_probability", _log_probability_output)
