"""`sample`, which picks a token at every position and leaves the commits to the caller.

The public function checks its arguments and calls an op that is registered with `torch.library`.
torch dispatches that op to `_run` below.
"""

from typing import Any

import torch
from torch import Tensor

from dllm_fast.checks import check_bool
from dllm_fast.ops.backends import get_backend
from dllm_fast.ops.settings import SAMPLING_SCHEMA, pack_int, pack_sampling, unpack, unpack_sampling
from dllm_fast.ops.step import Samples, as_rows, check_logits, check_storage, detached


def sample(
    logits: Tensor,
    temperature: float | Tensor = 0.0,
    *,
    top_p: float | Tensor | None = None,
    top_k: int | Tensor | None = None,
    top_k_first: bool = False,
    seed: int | Tensor | None = None,
    step: int | Tensor = 0,
    offset: int | Tensor = 0,
    entropy: bool = False,
    backend: str | None = None,
) -> Samples:
    """Pick a token at every position, and return it with its probability. Nothing is committed.

    Each number below may also be a [B] tensor, with a value for each row of the batch: float32 for
    `temperature` and `top_p`, and int64 for the others. Nothing waits for the device.

    Args:
        logits: [B, G, V] or [B, V], in float32, bfloat16 or float16.
        temperature: Above 0, the token is drawn. A row at 0 ignores the filters, and gets the
            token and probability that `confidence` gives.
        top_p: Keep the fewest best tokens whose probabilities add up to more than this.
        top_k: Keep this many best tokens; in a tensor, 0 keeps them all. Both filters keep a tie
            with their last token.
        top_k_first: Take `top_p` as a share of what `top_k` keeps, as transformers and diffusers
            do, and not of the whole softmax, as Dream and `unmask_step` do.
        seed: A draw is a function of the seed, `step` and the position, and is the one that
            `unmask_step` makes. None takes new seeds from torch's generator at every call.
        step: The step's number. With a fixed seed it must count up, or the draws repeat.
        offset: As for `unmask_step`.
        entropy: Whether to compute each position's entropy too.
        backend: As for `confidence`.

    Returns:
        The named tuple `(token, probability, entropy)`, each shaped like the logits without V. The
        last two are float32, and describe the softmax that the token was drawn from, after the
        temperature and the filters. The entropy is in nats, and is None unless it was asked for.
        A position with no softmax gets token 0 and NaN.

    >>> logits = torch.tensor([[1.0, 3.0, 4.0], [1.0, 3.0, 4.0]]).log()
    >>> token, probability, _ = sample(logits, torch.tensor([0.0, 0.5]), top_k=2, seed=0)
    >>> token, probability
    (tensor([2, 2]), tensor([0.5000, 0.6400]))
    """
    check_logits(logits)
    if logits.ndim not in (2, 3):
        raise ValueError(f"logits must be [B, G, V] or [B, V], got {list(logits.shape)}")
    check_bool("top_k_first", top_k_first)
    check_bool("entropy", entropy)
    token, probability, *rest = torch.ops.dllm_fast.sample.default(
        detached(logits),
        bool(entropy),
        backend,
        bool(top_k_first),
        *pack_int("step", step, logits),
        *pack_sampling(logits, temperature, top_p, top_k, seed, offset),
    )
    return Samples(token, probability, rest[0] if entropy else None)


def _outputs(logits: Tensor, entropy: bool, *settings: Any) -> list[Tensor]:
    dtypes = (torch.int64, torch.float32, torch.float32)[: 3 if entropy else 2]
    return [logits.new_empty(logits.shape[:-1], dtype=dtype) for dtype in dtypes]


def _run(
    logits: Tensor,
    entropy: bool,
    backend: str | None,
    top_k_first: bool,
    steps: Tensor | None,
    step: int,
    *settings: Any,
) -> list[Tensor]:
    implementation = get_backend(backend, logits.device)
    outputs = _outputs(logits, entropy)
    if logits.numel():
        check_storage("logits", logits)
        rows = as_rows(logits if logits.ndim == 3 else logits[:, None])
        sampling = unpack_sampling(*settings, rank_tempered=True, top_k_first=top_k_first)
        out = Samples(*(x.view(*rows.shape[:2]) for x in outputs))
        implementation.sample(rows, sampling, unpack("step", steps, step), out)
    return outputs


torch.library.define(
    "dllm_fast::sample",
    "(Tensor logits, bool entropy, str? backend, bool top_k_first, Tensor? steps, SymInt step,"
    f" {SAMPLING_SCHEMA}) -> Tensor[]",
)
torch.library.impl("dllm_fast::sample", "default", _run)
torch.library.register_fake("dllm_fast::sample", _outputs)
