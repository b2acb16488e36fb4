"""For `doctor --model`: checks and times a short decode in each way that a model can run."""

import copy
import dataclasses
import time
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dllm_fast.decoding.sampler import Sampler
from dllm_fast.decoding.token_pool import ScheduledRow, TokenPool
from dllm_fast.engine.model_runner import ModelRunner
from dllm_fast.models.forward.cuda_graphs import CudaGraphRecorder
from dllm_fast.models.forward.experts import capturable
from dllm_fast.models.forward.packed_batch import BatchRow, Ints
from dllm_fast.models.forward.preparing import unpack
from dllm_fast.models.forward.transformer import Transformer
from dllm_fast.models.model import Model
from dllm_fast.prompts.prompt import Prompt, Row
from dllm_fast.routing.api import route

_EXAMPLES = [(f"What is {a} plus {b}?", f"{a} plus {b} is {a + b}.") for a, b in ((2, 3), (14, 9))]
_LENGTH, _BLOCK = 16, 8


class Finding(NamedTuple):
    mode: str
    seconds: float | None = None
    deviation: float | None = None  # of the logits, over the largest
    same_tokens: float | None = None
    fault: str | None = None


def _modes(model: Model) -> Iterator[tuple[str, Model, str | None]]:
    net = model.forward
    if not isinstance(net, Transformer):
        yield "eager", model, None
        return

    on_gpu = torch.device(model.device).type == "cuda"

    def variant(compiled: bool, graphed: bool) -> Model:
        variant_net = copy.copy(net)  # it shares the weights
        if compiled and not on_gpu:
            variant_net = copy.deepcopy(net)
            unpack(variant_net)
        variant_net.compiled, variant_net.graphs = compiled, CudaGraphRecorder if graphed else None
        return dataclasses.replace(model, forward=variant_net)

    yield "eager", variant(False, False), None
    compiles = net.compilable
    graphed = net.flash and capturable(net.shape, net.like)
    if compiles:
        yield "compiled", variant(True, False), None
    if graphed:
        yield "graphed", variant(True, True), None
    for cache in ("examples", "block", "nested"):
        yield f"cache {cache}", variant(on_gpu and compiles, graphed), cache


class _Logits:
    """A `LogitsConsumer` that keeps all the logits."""

    def pack(self, operands: Sequence[Any]) -> Ints:
        return np.empty(0, np.int64)

    def launch(self, pool: TokenPool, logits: Tensor, packed: Tensor) -> Tensor:
        return logits.float()


def _plain_logits(model: Model, rows: list[Row]) -> Tensor:
    """Return the rows' logits, a row at a time, with no packing, KV cache or graph."""
    net, found = model.forward, []
    assert net is not None
    for row in rows:
        ids, at = (torch.tensor([x], device=model.device) for x in (row.ids, row.answer))
        if isinstance(net, Transformer):
            found.append(net.head(net.norm(net.encode(ids)[0, at[0] - int(net.shifted)])))
        else:
            found.append(net(ids, at)[0])
    return torch.cat(found).float().flatten().cpu()


def _engine_logits(model: Model, rows: list[Row], cached: bool) -> Tensor:
    """Return the rows' logits from one packed pass or, if `cached`, from a window pass after it."""
    runner, consumer = ModelRunner(model), _Logits()
    longest = max(len(row.ids) for row in rows)
    try:
        slots = (runner.allocate_slots(len(rows), longest, 0) if cached else None) or []
        for whole in (True, False) if cached else (True,):
            batch_rows = (
                BatchRow(np.array(row.ids), np.array(row.answer), None if whole else row.span, slot)
                for row, slot in zip_longest(rows, slots)
            )
            scheduled = [ScheduledRow((row,), consumer) for row in batch_rows]
            for batch in runner.split(runner.sizes(scheduled), len(rows) * longest):
                runner.run(batch)
        return torch.from_numpy(np.concatenate([runner.pool.read(row) for row in scheduled]))
    finally:
        runner.close(keep_kv_cache=True)


@torch.no_grad()
def check_up(model: Model) -> Iterator[Finding]:
    prompt = Prompt.from_text(model, "What is 7 plus 8?", _EXAMPLES)
    tolerance = 1e-3 if model.dtype == "float32" else 0.1  # half precision drifts with depth
    if getattr(model.forward, "quantization", None) in ("w8a8", "fp8"):
        tolerance = 0.2  # a last bit can tip the rounding of an activation
    rows = [prompt.row(p, length, model.mask_id) for p, length in ((1, _LENGTH), (2, _BLOCK))]
    plain, first = _plain_logits(model, rows), None
    for mode, variant, cache in _modes(model):
        sampler = Sampler(block_length=_BLOCK, cache=cache)
        try:
            logits = _engine_logits(variant, rows, cache is not None)
            for _ in range(2):  # the first compiles
                start = time.perf_counter()
                result = route(variant, prompt, gen_length=_LENGTH, sampler=sampler)
                seconds = time.perf_counter() - start
        except Exception as error:  # whatever a compiler or a driver raises is a finding
            yield Finding(mode, fault=f"{type(error).__name__}: {error}".splitlines()[0][:200])
            continue
        tokens = torch.tensor([placement.tokens for placement in result.placements])
        first = tokens if first is None else first
        deviation = float((logits - plain).abs().max() / plain.abs().max())
        fault = None if deviation <= tolerance else "the logits differ from the plain pass's"
        yield Finding(mode, seconds, deviation, float((tokens == first).float().mean()), fault)
