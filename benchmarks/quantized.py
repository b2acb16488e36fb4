"""A pass and the weights' memory in eight bits, against bfloat16 on the same random weights."""

import argparse
import json
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.measure import medians
from benchmarks.shapes import SHAPES, TASKS, random_model
from dllm_fast.models.forward.onednn import PackedLinear
from dllm_fast.models.forward.shape import Shape


def weight_bytes(net: nn.Module) -> int:
    def size(x: Any) -> int:
        if hasattr(x, "__tensor_flatten__"):  # a quantised tensor's values and scales
            return sum(size(getattr(x, name)) for name in x.__tensor_flatten__()[0])
        return x.nbytes

    packed = (x.weight for x in net.modules() if isinstance(x, PackedLinear))
    return sum(map(size, net.parameters())) + sum(map(size, packed))


def measure(
    shape: Shape, tokens: int, gen_length: int, device: str, rows: int = 5, rounds: int = 10
) -> dict[str, dict[str, float]]:
    """An exact pass of `rows` placements. The three models are resident together."""
    ids = torch.randint(400, (rows, tokens), generator=torch.Generator().manual_seed(0)).to(device)
    positions = torch.arange(tokens - gen_length, tokens, device=device).repeat(rows, 1)
    nets: dict[str, Any] = {
        kind or "bfloat16": random_model(shape, device, torch.bfloat16, kind).forward
        for kind in (None, "int8", "fp8")
    }
    works = {name: partial(net, ids, positions) for name, net in nets.items()}
    logits: dict[str, Tensor] = {}
    for _ in range(5):  # until each is compiled and captured
        logits = {name: work()[0].float() for name, work in works.items()}
    seconds, exact = medians(works, device, rounds), logits["bfloat16"]
    return {
        name: {
            "weights_gib": weight_bytes(net) / 2**30,
            "pass_seconds": seconds[name],
            "speedup": seconds["bfloat16"] / seconds[name],
            "logit_error": float((logits[name] - exact).norm() / exact.norm()),
        }
        for name, net in nets.items()
    }


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=SHAPES, default="llada-8b")
    parser.add_argument("--task", choices=TASKS, default="gsm8k")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--sizes", action="store_true", help="count the weights' bytes, and stop")
    options = parser.parse_args(arguments)
    shape = SHAPES[options.model]
    if options.sizes:
        for kind in (None, "int8", *["fp8"] * (not shape.experts)):
            net: Any = random_model(shape, "meta", torch.bfloat16, kind).forward
            print(f"{kind or 'bfloat16'}: {weight_bytes(net) / 2**30:.2f} GiB")
    else:
        print(json.dumps(measure(shape, *TASKS[options.task], options.device), indent=1))


if __name__ == "__main__":
    main()
