"""Memory in eight bits, and a CPU's pass in each of its forms, with random weights."""

import argparse
import copy
from functools import partial
from typing import Any

import torch

from benchmarks.floors import weight_bytes
from benchmarks.measure import medians
from benchmarks.shapes import SHAPES, TWO_LAYERS, random_model
from dllm_fast.models.forward.preparing import pack_for_cpu, unpack
from dllm_fast.models.forward.quantizing import QUANTIZATIONS
from dllm_fast.models.forward.shape import Shape


def cpu_pass(shape: Shape, tokens: int, rounds: int) -> dict[str, float]:
    """Seconds for every layer on one row of `tokens`, in each of a CPU's forms."""
    nets: dict[str, Any] = {
        "float32": random_model(shape, "cpu", torch.float32).forward,
        "bfloat16": random_model(shape, "cpu", torch.bfloat16).forward,
        "w8a8": random_model(shape, "cpu", torch.bfloat16, "w8a8").forward,
    }
    unpack(nets["bfloat16"])
    nets["bfloat16, packed"] = copy.deepcopy(nets["bfloat16"])
    pack_for_cpu(nets["bfloat16, packed"], even_for_amx=True)
    ids, every = torch.zeros(1, tokens, dtype=torch.int64), torch.arange(tokens)[None]
    return medians({name: partial(net, ids, every) for name, net in nets.items()}, "cpu", rounds)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=SHAPES, default="llada-8b")
    work = parser.add_mutually_exclusive_group(required=True)
    work.add_argument("--sizes", action="store_true", help="count the weights' bytes")
    work.add_argument("--two-layers", type=int, metavar="TOKENS", help="of LLaDA, on a CPU")
    options = parser.parse_args(arguments)
    shape = SHAPES[options.model]
    if options.sizes:
        for kind in (None, *QUANTIZATIONS):
            net: Any = random_model(shape, "meta", torch.bfloat16, kind).forward
            print(f"{kind or 'bfloat16'}: {weight_bytes(net) / 2**30:.2f} GiB")
    else:
        seconds = cpu_pass(TWO_LAYERS, options.two_layers, rounds=5)
        for name, own in seconds.items():
            print(f"{name}: {own:.3f} s, {seconds['float32'] / own:.2f}x as fast as float32")


if __name__ == "__main__":
    main()
