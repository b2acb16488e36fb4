"""A pass and the weights' memory in eight bits, against bfloat16 on the same random weights."""

import argparse
import copy
import json
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.measure import medians
from benchmarks.shapes import SHAPES, TASKS, TWO_LAYERS, random_model, random_prompt
from dllm_fast import Model, Sampler, route
from dllm_fast.models.forward.onednn import PackedLinear, pack_linears, unpack_linears
from dllm_fast.models.forward.quantizing import QUANTIZATIONS
from dllm_fast.models.forward.shape import Shape


def weight_bytes(net: nn.Module) -> int:
    def size(x: Any) -> int:
        if hasattr(x, "__tensor_flatten__"):  # a quantised tensor's values and scales
            return sum(size(getattr(x, name)) for name in x.__tensor_flatten__()[0])
        return x.nbytes

    packed = (x.weight for x in net.modules() if isinstance(x, PackedLinear))
    return sum(map(size, net.parameters())) + sum(map(size, packed))


def _models(shape: Shape, device: str, kinds: Sequence[str]) -> dict[str, Model]:
    """They are resident together."""
    each = {"bfloat16": None} | {kind: kind for kind in kinds}
    return {name: random_model(shape, device, torch.bfloat16, kind) for name, kind in each.items()}


def window_pass(
    shape: Shape, tokens: int, gen_length: int, device: str, block: int = 32, rounds: int = 3
) -> dict[str, float]:
    """Seconds for one block's window of five placements, with its step.

    A route of one step a block has whole passes only. One of a step a token has those same
    passes, and windows for the rest.
    """
    prompt, block = random_prompt(tokens, gen_length), min(block, gen_length)
    few, sampler = gen_length // block, Sampler(block_length=block, cache="block")
    models = _models(shape, device, ("w8a8", "fp8"))
    works = {
        f"{name} {steps}": partial(
            route, model, prompt, gen_length=gen_length, steps=steps, sampler=sampler
        )
        for name, model in models.items()
        for steps in (few, gen_length)
    }
    seconds = medians(works, device, rounds)
    return {
        name: (seconds[f"{name} {gen_length}"] - seconds[f"{name} {few}"]) / (gen_length - few)
        for name in models
    }


def cpu_pass(shape: Shape, tokens: int, rounds: int) -> dict[str, float]:
    """Seconds for every layer on one row of `tokens`, in each of a CPU's forms."""
    nets: dict[str, Any] = {
        "float32": random_model(shape, "cpu", torch.float32).forward,
        "bfloat16": random_model(shape, "cpu", torch.bfloat16).forward,
        "w8a8": random_model(shape, "cpu", torch.bfloat16, "w8a8").forward,
    }
    unpack_linears(nets["bfloat16"])
    nets["bfloat16, packed"] = copy.deepcopy(nets["bfloat16"])
    pack_linears(nets["bfloat16, packed"], even_for_amx=True)
    ids, every = torch.zeros(1, tokens, dtype=torch.int64), torch.arange(tokens)[None]
    return medians({name: partial(net, ids, every) for name, net in nets.items()}, "cpu", rounds)


def measure(
    shape: Shape, tokens: int, gen_length: int, device: str, rows: int = 5, rounds: int = 10
) -> dict[str, dict[str, float]]:
    """An exact pass of `rows` placements."""
    ids = torch.randint(400, (rows, tokens), generator=torch.Generator().manual_seed(0)).to(device)
    positions = torch.arange(tokens - gen_length, tokens, device=device).repeat(rows, 1)
    nets: dict[str, Any] = {
        name: model.forward for name, model in _models(shape, device, QUANTIZATIONS).items()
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
    parser.add_argument("--two-layers", type=int, metavar="TOKENS", help="of LLaDA, on a CPU")
    options = parser.parse_args(arguments)
    shape = SHAPES[options.model]
    if options.sizes:
        for kind in (None, *QUANTIZATIONS):
            net: Any = random_model(shape, "meta", torch.bfloat16, kind).forward
            print(f"{kind or 'bfloat16'}: {weight_bytes(net) / 2**30:.2f} GiB")
    elif options.two_layers:
        seconds = cpu_pass(TWO_LAYERS, options.two_layers, rounds=5)
        for name, own in seconds.items():
            print(f"{name}: {own:.3f} s, {seconds['float32'] / own:.2f}x as fast as float32")
    else:
        print(json.dumps(measure(shape, *TASKS[options.task], options.device), indent=1))


if __name__ == "__main__":
    main()
