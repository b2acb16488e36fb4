"""`unmask_step`, which takes one whole decoding step: it picks tokens and positions to commit.

The public function checks its arguments and calls an op that is registered with `torch.library`, so
that `torch.compile` can trace the call. torch dispatches that op to `_run` below, which hands the
step to a backend.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dllm_fast.checks import check_choice, check_int, check_real
from dllm_fast.ops.backends import get_backend
from dllm_fast.ops.settings import (
    SAMPLING_SCHEMA,
    pack_int,
    pack_real,
    pack_sampling,
    unpack,
    unpack_sampling,
)
from dllm_fast.ops.step import (
    MAX_LENGTH,
    MAX_SUPPRESSED,
    NO_THRESHOLD,
    ORDERS,
    Rule,
    Step,
    as_rows,
    check_logits,
    check_memory,
    check_tensor,
    detached,
)

_MAX_FLOAT = torch.finfo(torch.float32).max


def unmask_step(
    logits: Tensor,
    tokens: Tensor,
    unmask_step: Tensor,
    k: int | Tensor = 1,
    step: int | Tensor = 0,
    *,
    order: str = "confidence",
    block_length: int | None = None,
    threshold: float | Tensor | None = None,
    mask_id: int | None = None,
    banned: Sequence[int] = (),
    deferred: Sequence[int] = (),
    trace: Tensor | None = None,
    backend: str | None = None,
    temperature: float | Tensor = 0.0,
    top_p: float | Tensor | None = None,
    top_k: int | Tensor | None = None,
    rank_tempered: bool = False,
    seed: int | Tensor | None = None,
    offset: int | Tensor = 0,
    unconditional: Tensor | None = None,
    guidance: float = 0.0,
) -> Tensor:
    """Commit a token at the `k` best masked positions of each row, in place.

    Ties go to the lowest token id and the lowest position. Nothing waits for the device.

    `threshold`, `temperature` and `top_p` may each be a [B] float32 tensor, with a value for each
    row, and `top_k` a [B] int64 tensor. A row with a threshold above 1, a `top_p` of 1 or a `top_k`
    of 0 goes without that setting.

    Args:
        logits: [B, G, V] in float32, bfloat16 or float16, with G at most 4,096.
        tokens: [B, G] int64, written where a position is committed. It may be a view of the
            answer's columns in a longer sequence.
        unmask_step: [B, G] int64; -1 while a position is masked, and set to `step` on commit.
        k: Positions to commit: an int, or [B] int64. A row with fewer masks commits them all.
        step: The step's number, from 0: an int, or [B] int64. A CUDA graph freezes ints, so
            give it `k` and `step` as tensors. A negative entry is an error on a CPU; a GPU,
            which can't report it without waiting, takes it for 0.
        order: Highest "confidence" first, widest "margin", lowest "entropy", or "random".
        block_length: Unmask only within the first block of this length that still holds a mask.
        threshold: Also commit every position whose token has at least this probability. Those
            count towards `k`, and a row commits at least one.
        mask_id: Never committed, though it keeps its share of the softmax.
        banned: Ids that are never committed, and are left out of the softmax that ranks.
        deferred: Ids that are left out of that softmax too. A position that predicts one goes last.
            `banned` and `deferred` hold at most eight ids together.
        trace: [B, G] float32 to write the result into.
        backend: As for `confidence`.
        temperature: 0 takes the best token; above 0, the token is drawn.
        top_p: Keep the fewest best tokens whose probabilities add up to more than this.
        top_k: Keep this many best tokens. Both filters keep a tie with their last token.
            Positions are ranked by what is kept, so filters matter at temperature 0 too.
        rank_tempered: Rank positions by the softmax at `temperature`, as Dream does, and not by
            the one at 1, as LLaDA does.
        seed: An int, or [B] int64 to give each row its own wherever it stands in the batch.
            Draws and the random order are a function of the seed, `step` and the position, so
            `step` must count up. None takes new seeds from torch's generator at every call.
        offset: The place of `logits[:, 0]` in the answer, if this is a window of it: an int, or
            [B] int64. A position then draws the same in every window.
        unconditional: Logits like `logits`, from a pass with the prompt masked.
        guidance: A weight w. Tokens and their order come from logits + w (logits - unconditional).

    Returns:
        The trace, [B, G] float32: the largest probability of the whole softmax at every
        position, masked or not, before any guidance, temperature or filter. It is NaN where a row
        has no softmax, or a position that may be committed has none once guided. Such a position
        goes last, with a valid but meaningless token. So one check after the last step is enough.

    >>> logits = torch.tensor([[[1.0, 3.0], [9.0, 1.0]]]).log()
    >>> tokens, when = torch.full((1, 2), 7), torch.full((1, 2), -1)
    >>> unmask_step(logits, tokens, when, k=1, step=0)
    tensor([[0.7500, 0.9000]])
    >>> tokens, when
    (tensor([[7, 0]]), tensor([[-1,  0]]))
    """
    check_logits(logits)
    if logits.ndim != 3 or logits.shape[1] > MAX_LENGTH:
        raise ValueError(
            f"logits must be [B, G, V] with G at most {MAX_LENGTH:,}, got {list(logits.shape)}; "
            "pass the answer's positions only"
        )
    shape, device = logits.shape, logits.device
    if trace is None:
        trace = logits.new_empty(*shape[:2], dtype=torch.float32)
    check_tensor("tokens", tokens, shape[:2], torch.int64, device)
    check_tensor("unmask_step", unmask_step, shape[:2], torch.int64, device)
    check_tensor("trace", trace, shape[:2], torch.float32, device)
    check_choice("order", order, ORDERS)
    if block_length is not None:
        check_int("block_length", block_length, 1)
    _check_ids(mask_id, banned, deferred, shape[2])
    if not isinstance(rank_tempered, bool):
        raise ValueError(f"rank_tempered must be True or False, got {rank_tempered!r}")
    if guidance != 0:
        check_real("guidance", guidance, 0, _MAX_FLOAT)
    if guidance or unconditional is not None:
        check_tensor("unconditional", unconditional, shape, logits.dtype, device)

    torch.ops.dllm_fast.unmask_step.default(  # torch passes these on to `_run`
        detached(logits),
        tokens,
        unmask_step,
        trace,
        *pack_int("k", k, logits),
        *pack_int("step", step, logits),
        order,
        min(block_length or MAX_LENGTH, MAX_LENGTH),
        *(
            (None, NO_THRESHOLD)
            if threshold is None
            else pack_real("threshold", threshold, logits, 1)
        ),
        -1 if mask_id is None else mask_id,
        list(banned),
        list(deferred),
        backend,
        rank_tempered,
        detached(unconditional) if guidance and unconditional is not None else None,
        guidance,
        *pack_sampling(logits, temperature, top_p, top_k, seed, offset, order == "random"),
    )
    return trace


def _check_ids(
    mask_id: int | None, banned: Sequence[int], deferred: Sequence[int], vocab: int
) -> None:
    ids = [*banned, *deferred]
    if len(ids) > MAX_SUPPRESSED:
        raise ValueError(f"banned and deferred hold at most {MAX_SUPPRESSED} ids, got {ids}")
    for token in ids:
        check_int("a banned or deferred id", token, 0, vocab - 1)
    if mask_id is not None:
        check_int("mask_id", mask_id, 0, vocab - 1)
        ids.append(mask_id)
    if len(set(ids)) < len(ids) or len(ids) >= vocab:
        raise ValueError(
            f"mask_id, banned and deferred must differ and leave one of the {vocab} tokens, "
            f"got {ids}"
        )


def _run(
    logits: Tensor,
    tokens: Tensor,
    unmask_step: Tensor,
    trace: Tensor,
    ks: Tensor | None,
    k: int,
    steps: Tensor | None,
    step: int,
    order: str,
    block_length: int,
    thresholds: Tensor | None,
    threshold: float,
    mask_id: int,
    banned: list[int],
    deferred: list[int],
    backend: str | None,
    rank_tempered: bool,
    unconditional: Tensor | None,
    guidance: float,
    *settings: Any,
) -> None:
    """Run the registered op on real tensors, after the checks that need their memory or values."""
    implementation = get_backend(backend, logits.device)
    if not trace.numel():
        return
    sampling = unpack_sampling(*settings, rank_tempered=rank_tempered)
    read = dict(logits=logits, unconditional=unconditional, k=ks, step=steps, threshold=thresholds)
    check_memory(
        dict(tokens=tokens, unmask_step=unmask_step, trace=trace), read | sampling._asdict()
    )

    threshold = unpack("threshold", thresholds, threshold)
    arguments = Step(
        tokens,
        unmask_step,
        trace,
        unpack("k", ks, k),
        unpack("step", steps, step),
        Rule(order, block_length, threshold, mask_id, tuple(banned), tuple(deferred)),
        sampling,
        None if unconditional is None else as_rows(unconditional),
        guidance,
    )
    implementation.unmask_step(as_rows(logits), arguments)
    # The kernels write behind torch's back, and autograd must learn that a saved tensor changed.
    torch.autograd.graph.increment_version((tokens, unmask_step, trace))


torch.library.define(
    "dllm_fast::unmask_step",
    "(Tensor logits, Tensor(a!) tokens, Tensor(b!) unmask_step, Tensor(c!) trace, Tensor? ks,"
    " SymInt k, Tensor? steps, SymInt step, str order, SymInt block_length, Tensor? thresholds,"
    " float threshold, SymInt mask_id, SymInt[] banned, SymInt[] deferred, str? backend,"
    f" bool rank_tempered, Tensor? unconditional, float guidance, {SAMPLING_SCHEMA}) -> ()",
)
torch.library.impl("dllm_fast::unmask_step", "default", _run)
torch.library.register_fake("dllm_fast::unmask_step", lambda *arguments: None)
