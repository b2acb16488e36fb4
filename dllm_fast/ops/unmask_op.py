"""`unmask_step`, which takes one whole decoding step: it picks tokens and positions to commit.

The public function checks its arguments and calls an op that is registered with `torch.library`, so
that `torch.compile` can trace the call. torch dispatches that op to `_run` below, which hands the
step to a backend.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from dllm_fast.checks import check_choice, check_int, check_real
from dllm_fast.ops.backends import get_backend
from dllm_fast.ops.step import (
    MAX_LENGTH,
    MAX_SEED,
    MAX_SUPPRESSED,
    NO_THRESHOLD,
    ORDERS,
    Rule,
    Sampling,
    Step,
    as_rows,
    check_logits,
    check_memory,
    check_tensor,
)

_MAX_COUNT = 2**31 - 1
_MAX_OFFSET = 2**30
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
    threshold: float | None = None,
    mask_id: int | None = None,
    banned: Sequence[int] = (),
    deferred: Sequence[int] = (),
    trace: Tensor | None = None,
    backend: str | None = None,
    temperature: float = 0.0,
    top_p: float | None = None,
    top_k: int | None = None,
    rank_tempered: bool = False,
    seed: int | Tensor | None = None,
    offset: int | Tensor = 0,
    unconditional: Tensor | None = None,
    guidance: float = 0.0,
) -> Tensor:
    """Commit a token at the `k` best masked positions of each row, in place.

    Ties go to the lowest token id and the lowest position. Nothing waits for the device.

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
        trace = logits.new_empty(shape[:2], dtype=torch.float32)
    check_tensor("tokens", tokens, shape[:2], torch.int64, device)
    check_tensor("unmask_step", unmask_step, shape[:2], torch.int64, device)
    check_tensor("trace", trace, shape[:2], torch.float32, device)
    check_choice("order", order, ORDERS)
    if block_length is not None:
        check_int("block_length", block_length, 1)
    if threshold is not None:
        check_real("threshold", threshold, 0, 1)
    _check_ids(mask_id, banned, deferred, shape[2])
    _check_sampling(temperature, top_p, top_k, rank_tempered)
    if guidance != 0:
        check_real("guidance", guidance, 0, _MAX_FLOAT)
    if guidance or unconditional is not None:
        check_tensor("unconditional", unconditional, shape, logits.dtype, device)
    if seed is None and (temperature or order == "random"):
        seed = torch.randint(MAX_SEED, shape[:1], device=device)

    torch.ops.dllm_fast.unmask_step.default(  # torch passes these on to `_run`
        _detached(logits),
        tokens,
        unmask_step,
        trace,
        *_per_row("k", k, _MAX_COUNT, logits),
        *_per_row("step", step, _MAX_COUNT, logits),
        order,
        min(block_length or MAX_LENGTH, MAX_LENGTH),
        NO_THRESHOLD if threshold is None else threshold,
        -1 if mask_id is None else mask_id,
        list(banned),
        list(deferred),
        backend,
        temperature,
        1.0 if top_p is None else top_p,
        0 if top_k is None or top_k >= shape[2] else top_k,
        rank_tempered,
        *((None, 0) if seed is None else _per_row("seed", seed, MAX_SEED, logits)),
        *_per_row("offset", offset, _MAX_OFFSET, logits),
        _detached(unconditional) if guidance and unconditional is not None else None,
        guidance,
    )
    return trace


def _detached(x: Tensor) -> Tensor:
    return x.detach() if x.requires_grad else x


def _check_sampling(
    temperature: float, top_p: float | None, top_k: int | None, rank_tempered: bool
) -> None:
    """Check the sampling settings. Defaults are skipped, since a check costs a microsecond."""
    if temperature != 0:
        check_real("temperature", temperature, 0)
    if top_p is not None:
        check_real("top_p", top_p, 0, 1, open_low=True)
    if top_k is not None:
        check_int("top_k", top_k, 1)
    if not isinstance(rank_tempered, bool):
        raise ValueError(f"rank_tempered must be True or False, got {rank_tempered!r}")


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


def _per_row(
    name: str, value: int | Tensor, high: int, logits: Tensor
) -> tuple[Tensor | None, int]:
    """Check a value that is an int or a [B] tensor, and return it as the op's two arguments."""
    if isinstance(value, Tensor):
        check_tensor(name, value, logits.shape[:1], torch.int64, logits.device)
        return value, 0
    check_int(name, value, 0, high)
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
    temperature: float,
    top_p: float,
    top_k: int,
    rank_tempered: bool,
    seeds: Tensor | None,
    seed: int,
    offsets: Tensor | None,
    offset: int,
    unconditional: Tensor | None,
    guidance: float,
) -> None:
    """Run the registered op on real tensors, after the checks that need their memory or values.

    An op's schema has no unions. So a value that may differ by row arrives as two arguments, such
    as `ks` and `k`, and the int counts only if the tensor is None.
    """
    implementation = get_backend(backend, logits.device)
    if not trace.numel():
        return
    check_memory(
        written=dict(tokens=tokens, unmask_step=unmask_step, trace=trace),
        read=dict(
            logits=logits, unconditional=unconditional, k=ks, step=steps, seed=seeds, offset=offsets
        ),
    )
    if steps is not None and steps.is_cpu and int(steps.min()) < 0:
        raise ValueError(f"step must be at least 0, since -1 marks a mask; got {int(steps.min())}")
    if offsets is not None and offsets.is_cpu and int(offsets.min()) < 0:
        raise ValueError(f"offset must be at least 0, got {int(offsets.min())}")

    arguments = Step(
        tokens,
        unmask_step,
        trace,
        k if ks is None else ks,
        step if steps is None else steps,
        Rule(order, block_length, threshold, mask_id, tuple(banned), tuple(deferred)),
        Sampling(
            temperature,
            top_p,
            top_k,
            rank_tempered,
            seed if seeds is None else seeds,
            offset if offsets is None else offsets,
        ),
        None if unconditional is None else as_rows(unconditional),
        guidance,
    )
    implementation.unmask_step(as_rows(logits), arguments)
    # The kernels write behind torch's back, and autograd must learn that a saved tensor changed.
    torch.autograd.graph.increment_version((tokens, unmask_step, trace))


torch.library.define(
    "dllm_fast::unmask_step",
    "(Tensor logits, Tensor(a!) tokens, Tensor(b!) unmask_step, Tensor(c!) trace, Tensor? ks,"
    " SymInt k, Tensor? steps, SymInt step, str order, SymInt block_length, float threshold,"
    " SymInt mask_id, SymInt[] banned, SymInt[] deferred, str? backend, float temperature,"
    " float top_p, SymInt top_k, bool rank_tempered, Tensor? seeds, SymInt seed, Tensor? offsets,"
    " SymInt offset, Tensor? unconditional, float guidance) -> ()",
)
torch.library.impl("dllm_fast::unmask_step", "default", _run)
torch.library.register_fake("dllm_fast::unmask_step", lambda *arguments: None)
