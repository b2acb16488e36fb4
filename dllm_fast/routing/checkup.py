"""One short decode in each way that a model can run, compared with the plainest and timed."""

import copy
import dataclasses
import time
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dllm_fast.decoding.pool import Entry, Pool
from dllm_fast.decoding.sampler import Sampler
from dllm_fast.engine.passes import Runner
from dllm_fast.models.forward.experts import capturable
from dllm_fast.models.forward.flat import Ints, Line
from dllm_fast.models.forward.graphs import CudaRecorder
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
        twin = copy.copy(net)  # it shares the weights
        if compiled and not on_gpu:
            twin = copy.deepcopy(net)
            unpack(twin)
        twin.compiled, twin.graphs = compiled, CudaRecorder if graphed else None
        return dataclasses.replace(model, forward=twin)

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
    """A reducer that keeps them all."""

    def pack(self, operands: Sequence[Any]) -> Ints:
        return np.empty(0, np.int64)

    def launch(self, pool: Pool, logits: Tensor, packed: Tensor) -> Tensor:
        return logits.float()


def _plain_logits(model: Model, rows: list[Row]) -> Tensor:
    """A row at a time, through SDPA on whole rows: no packing, arena or graph."""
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
    """Of the rows in one pass. A window over unchanged tokens must give the same."""
    runner, reducer, longest = Runner(model), _Logits(), max(len(row.ids) for row in rows)
    try:
        leases = (runner.lease(len(rows), longest, 0) if cached else None) or []
        for whole in (True, False)[: 1 + cached]:
            lines = (
                Line(np.array(row.ids), np.array(row.answer), None if whole else row.span, lease)
                for row, lease in zip_longest(rows, leases)
            )
            entries = [Entry((line,), reducer) for line in lines]
            for call in runner.calls(entries, len(rows) * longest):
                runner.run(call)
        return torch.from_numpy(np.concatenate([runner.pool.read(entry) for entry in entries]))
    finally:
        runner.close(keep_arena=True)


@torch.no_grad()
def check_up(model: Model) -> Iterator[Finding]:
    prompt = Prompt.from_text(model, "What is 7 plus 8?", _EXAMPLES)
    tolerance = 1e-3 if model.dtype == "float32" else 0.1  # half precision drifts with depth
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
