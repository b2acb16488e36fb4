"""One short decode in each way that a model can run, compared with the plainest and timed."""

import copy
import dataclasses
import time
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from dllm_fast.decoding.sampler import Sampler
from dllm_fast.models.forward.experts import capturable, compilable
from dllm_fast.models.forward.graphs import Graphs
from dllm_fast.models.forward.onednn import unpack_linears
from dllm_fast.models.forward.transformer import Transformer
from dllm_fast.models.model import Model
from dllm_fast.prompts.prompt import Prompt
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

    def variant(compiled: bool, graphs: Graphs | None) -> Model:
        twin = copy.copy(net)  # it shares the weights
        if compiled and not on_gpu:
            twin = copy.deepcopy(net)
            unpack_linears(twin)
        twin.compiled, twin.graphs = compiled, graphs
        return dataclasses.replace(model, forward=twin)

    yield "eager", variant(False, None), None
    compiles = compilable(net.shape, net.embedding.weight)
    graphed = on_gpu and capturable(net.shape, net.embedding.weight)
    if compiles:
        yield "compiled", variant(True, None), None
    if graphed:
        yield "graphed", variant(True, Graphs()), None
    for cache in ("examples", "block"):
        yield f"cache {cache}", variant(on_gpu and compiles, Graphs() if graphed else None), cache


def _logits(model: Model, prompt: Prompt, cache: str | None) -> Tensor:
    """Of a first pass. A window over unchanged tokens must give them too, as must a replay."""
    row = prompt.row(1, _LENGTH, model.mask_id)
    ids, positions = (torch.tensor([x], device=model.device) for x in (row.ids, row.answer))
    net = model.forward
    assert net is not None
    if cache is None or not isinstance(net, Transformer):
        return [net(ids, positions) for _ in range(5)][-1].float()
    cached = net.with_cache(1, len(row.ids))
    return [cached(ids, positions, window, [0]) for window in (None, *[positions] * 5)][-1].float()


@torch.no_grad()
def check_up(model: Model) -> Iterator[Finding]:
    prompt = Prompt.from_text(model, "What is 7 plus 8?", _EXAMPLES)
    tolerance = 1e-3 if model.dtype == "float32" else 0.1  # half precision drifts with depth
    plain = None
    for mode, variant, cache in _modes(model):
        sampler = Sampler(block_length=_BLOCK, cache=cache)
        try:
            logits = _logits(variant, prompt, cache)
            for _ in range(2):  # the first compiles
                start = time.perf_counter()
                result = route(variant, prompt, gen_length=_LENGTH, sampler=sampler)
                seconds = time.perf_counter() - start
        except Exception as error:  # whatever a compiler or a driver raises is a finding
            yield Finding(mode, fault=f"{type(error).__name__}: {error}".splitlines()[0][:200])
            continue
        tokens = torch.tensor([placement.tokens for placement in result.placements])
        plain = plain or (logits, tokens)
        deviation = float((logits - plain[0]).abs().max() / plain[0].abs().max())
        fault = None if deviation <= tolerance else "the logits differ from the eager ones"
        yield Finding(mode, seconds, deviation, float((tokens == plain[1]).float().mean()), fault)
