"""The CPU attention kernel against the machine's best product rate, and against torch's SDPA."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F

from benchmarks.figures import Figure, speedup
from benchmarks.measure import Work, medians
from benchmarks.passes.floors import best_products
from benchmarks.shapes import fastest_dtype
from dllm_fast.ops.cpu_layers import AttentionRow, AttentionTables, Segment, attend


class Heads(NamedTuple):
    queries: int
    keys: int
    size: int


MODELS = {
    "Qwen3-0.6B": Heads(16, 8, 128),
    "LLaDA-8B": Heads(32, 32, 128),
    "Dream-7B": Heads(28, 4, 128),
    "ModernBERT-base": Heads(12, 12, 64),
}
_WINDOW = 36  # queries: a block of 32, and the text that ends it


def _repeat(work: Work, times: int) -> None:
    for _ in range(times):
        work()


def _timed(
    heads: Heads, queries: int, keys: int, dtype: torch.dtype, rounds: int, product_size: int
) -> tuple[float, float, float]:
    """Return the seconds of our kernel, of SDPA, and of their arithmetic at the best product rate.

    Both read keys that lie head by head, as the cache keeps them, and that are in one piece.
    """
    q = torch.randn(queries, heads.queries, heads.size).to(dtype)
    by_head = torch.randn(2, 1, heads.keys, keys, heads.size).to(dtype)
    tables = AttentionTables([AttentionRow(queries, 0, [Segment(0, 0, range(keys))])])
    ours = partial(attend, q, [by_head[:, 0].permute(2, 0, 1, 3)], tables)
    grouped = heads.queries != heads.keys
    sdpa = partial(F.scaled_dot_product_attention, enable_gqa=grouped)
    # Without a mask, a group's heads may also be given to SDPA as more queries of one head.
    folded = q.transpose(0, 1).reshape(1, heads.keys, -1, heads.size)
    theirs = {
        "SDPA": partial(sdpa, q.transpose(0, 1)[None], *by_head),
        "SDPA, folded": partial(sdpa, folded, *by_head),
    }
    torch.testing.assert_close(ours(), theirs["SDPA"]()[0].transpose(0, 1), atol=0.03, rtol=0)
    products, product_flops = best_products(dtype, product_size)
    flops = 4 * queries * keys * heads.queries * heads.size
    calls = math.ceil(product_flops / flops)  # so that each timing spans as much arithmetic
    attentions = {
        name: partial(_repeat, work, calls) for name, work in {"ours": ours, **theirs}.items()
    }
    seconds = medians(attentions | products, "cpu", rounds)
    rate = product_flops / min(seconds[name] for name in products)
    return seconds["ours"] / calls, min(seconds[name] for name in theirs) / calls, flops / rate


def measure(
    device: str,
    models: Sequence[str] = tuple(MODELS),
    keys: int = 830,
    rounds: int = 21,
    product_size: int = 1024,
) -> Iterator[Figure]:
    for dtype in dict.fromkeys([torch.float32, fastest_dtype(device)]):
        for model in models:
            for queries in (_WINDOW, keys):
                ours, sdpa, floor = _timed(
                    MODELS[model], queries, keys, dtype, rounds, product_size
                )
                name = f"{model}'s heads, {queries} x {keys}, {dtype}"
                yield speedup({name: ours, "torch's SDPA": sdpa}, name, "torch's SDPA")
                yield Figure(name, 100 * floor / ours, "%", "the best product rate")
