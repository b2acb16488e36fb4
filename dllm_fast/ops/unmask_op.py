"""One whole decoding step: confidence, choice of positions, token write and trace."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dllm_fast.checks import check_choice, check_int, check_real
from dllm_fast.ops.backends import get_backend
from dllm_fast.ops.step import (
    MAX_LENGTH,
    MAX_SUPPRESSED,
    NO_THRESHOLD,
    ORDERS,
    Rule,
    Step,
    as_rows,
    check_logits,
)


def unmask_step(
    logits: Tensor,
    tokens: Tensor,
    unmask_step: Tensor,
    k: int | Tensor = 1,
    step: int | Tensor = 0,
    *,
    order: str = "confidence",
    block_length: int | None = None,
    threshold: float | None = None,
    mask_id: int | None = None,
    banned: Sequence[int] = (),
    deferred: Sequence[int] = (),
    trace: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """Commit the best token at the `k` best masked positions of each row, in place.

    Ties go to the lowest token id and the lowest position. Nothing waits for the device.

    Args:
        logits: [B, G, V] in float32, bfloat16 or float16, with G at most 4,096.
        tokens: [B, G] int64, written where a position is committed. It may be a view of the
            answer's columns in a longer sequence.
        unmask_step: [B, G] int64; -1 while a position is masked, and set to `step` on commit.
        k: Positions to commit: an int, or [B] int64. A row with fewer masks commits them all.
        step: The step's number, from 0: an int, or [B] int64. A CUDA graph freezes ints, so
            give it `k` and `step` as tensors.
        order: Highest "confidence" first, widest "margin" or lowest "entropy".
        block_length: Unmask only within the first block of this length that still holds a mask.
        threshold: Also commit every position whose token has at least this probability. Those
            count towards `k`, and a row commits at least one.
        mask_id: Never committed, though it keeps its share of the softmax.
        banned: Ids that are never committed, and are left out of the softmax that ranks.
        deferred: Ids that are left out of it too; a position that predicts one goes last.
            `banned` and `deferred` hold at most three ids together.
        trace: [B, G] float32 to write the result into.
        backend: As for `confidence`.

    Returns:
        The trace, [B, G] float32: the largest probability of the whole softmax at every
        position, masked or not. It is NaN where a row has no softmax, and such a position goes
        last, with a valid but meaningless token. So one check after the last step is enough.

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
    if trace is None:
        trace = logits.new_empty(logits.shape[:2], dtype=torch.float32)
    _check_output("tokens", tokens, logits, torch.int64)
    _check_output("unmask_step", unmask_step, logits, torch.int64)
    _check_output("trace", trace, logits, torch.float32)
    check_choice("order", order, ORDERS)
    if block_length is not None:
        check_int("block_length", block_length, 1)
    if threshold is not None:
        check_real("threshold", threshold, 0, 1)
    _check_ids(mask_id, banned, deferred, logits.shape[2])

    torch.ops.dllm_fast.unmask_step(
        logits.detach(),
        tokens,
        unmask_step,
        trace,
        *_per_row("k", k, logits),
        *_per_row("step", step, logits),
        order,
        min(block_length or MAX_LENGTH, MAX_LENGTH),
        NO_THRESHOLD if threshold is None else threshold,
        -1 if mask_id is None else mask_id,
        list(banned),
        list(deferred),
        backend,
    )
    return trace


def _check_tensor(name: str, x: object, logits: Tensor, ndim: int, dtype: torch.dtype) -> None:
    shape = logits.shape[:ndim]
    if not isinstance(x, Tensor):
        got = type(x).__name__
    elif x.shape != shape or x.dtype != dtype or x.device != logits.device:
        got = f"{list(x.shape)} {x.dtype} on {x.device}"
    else:
        return
    raise ValueError(f"{name} must be a {list(shape)} {dtype} tensor on {logits.device}, got {got}")


def _check_output(name: str, x: Tensor, logits: Tensor, dtype: torch.dtype) -> None:
    _check_tensor(name, x, logits, 2, dtype)
    if any(stride == 0 and size > 1 for size, stride in zip(x.shape, x.stride(), strict=True)):
        raise ValueError(f"{name} is written in place, so it can't be an expanded view; clone it")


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


def _per_row(name: str, value: int | Tensor, logits: Tensor) -> tuple[Tensor | None, int]:
    if isinstance(value, Tensor):
        _check_tensor(name, value, logits, 1, torch.int64)
        return value, 0
    check_int(name, value, 0, 2**31 - 1)
    return None, value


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
    threshold: float,
    mask_id: int,
    banned: list[int],
    deferred: list[int],
    backend: str | None,
) -> None:
    implementation = get_backend(backend, logits.device)
    if trace.numel():
        rule = Rule(order, block_length, threshold, mask_id, tuple(banned), tuple(deferred))
        per_row = (k if ks is None else ks), (step if steps is None else steps)
        implementation.unmask_step(
            as_rows(logits), Step(tokens, unmask_step, trace, *per_row, rule)
        )


torch.library.define(
    "dllm_fast::unmask_step",
    "(Tensor logits, Tensor(a!) tokens, Tensor(b!) unmask_step, Tensor(c!) trace, Tensor? ks,"
    " SymInt k, Tensor? steps, SymInt step, str order, SymInt block_length, float threshold,"
    " SymInt mask_id, SymInt[] banned, SymInt[] deferred, str? backend) -> ()",
)
torch.library.impl("dllm_fast::unmask_step", "default", _run)
torch.library.register_fake("dllm_fast::unmask_step", lambda *arguments: None)
