"""The CPU attention kernel against the machine's best product rate, and against torch's SDPA."""

import argparse
import math
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F

from benchmarks.floors import best_products
from benchmarks.measure import Work, medians
from dllm_fast import environment
from dllm_fast.formats.tables import Table, show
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


def _repeat(work: Work, times: int) -> None:
    for _ in range(times):
        work()


def measure(
    heads: Heads, queries: int, keys: int, dtype: torch.dtype, rounds: int
) -> tuple[float, float, float]:
    """Return the kernel's FLOP/s, the best product's, and how many times faster than SDPA it is.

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
    products, product_flops = best_products(dtype)
    flops = 4 * queries * keys * heads.queries * heads.size
    calls = math.ceil(product_flops / flops)  # so that each timing spans as much arithmetic
    attentions = {
        name: partial(_repeat, work, calls) for name, work in {"ours": ours, **theirs}.items()
    }
    seconds = medians(attentions | products, "cpu", rounds)
    return (
        calls * flops / seconds["ours"],
        product_flops / min(seconds[name] for name in products),
        min(seconds[name] for name in theirs) / seconds["ours"],
    )


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--models", nargs="+", choices=MODELS, default=list(MODELS))
    add("--dtypes", nargs="+", choices=("float32", "bfloat16"), default=["float32", "bfloat16"])
    add("--queries", type=int, default=36, help="of a window")
    add("--keys", type=int, default=830)
    add("--rounds", type=int, default=21)
    options = parser.parse_args(arguments)
    rows = []
    for dtype in options.dtypes:
        for model in options.models:
            for queries in (options.queries, options.keys):
                rate, peak, speedup = measure(
                    MODELS[model], queries, options.keys, getattr(torch, dtype), options.rounds
                )
                figures = f"{rate / 1e9:.0f}", f"{rate / peak:.0%}", f"{speedup:.2f}x"
                rows.append((dtype, model, f"{queries} x {options.keys}", *figures))
    columns = "Type", "Heads of", "Queries x keys", "GFLOP/s", "Of the product rate", "Against SDPA"
    show(Table(environment.device_name("cpu"), columns, rows))


if __name__ == "__main__":
    main()
