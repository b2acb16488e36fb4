"""Times the parts of a cached pass in w8a8 on a CPU, at LLaDA-8B's width with random weights."""

import argparse
import dataclasses
from statistics import median
from typing import Any

import torch

from benchmarks.floors import PLACEMENTS, Pass, as_works, weight_bytes
from benchmarks.measure import medians
from benchmarks.routes import parts_of
from benchmarks.shapes import LLADA_8B, TASKS, random_model
from dllm_fast import Model, environment


def measure(model: Model, tokens: int, block: int, rounds: int) -> dict[str, float]:
    net: Any = model.forward
    passes = {"five": Pass(PLACEMENTS, tokens, block, block), "one": Pass(1, tokens, block, block)}
    works = as_works(model, passes)
    read = torch.ones((weight_bytes(net.blocks) + weight_bytes(net.head)) // 4).sum
    seconds = medians(works | {"read": read}, "cpu", rounds)
    runs = [parts_of(works["five"], net) for _ in range(rounds)]
    return {
        "five windows, seconds": seconds["five"],
        **{f"  in {part}": median(x[part] / sum(x.values()) for x in runs) for part in runs[0]},
        "one window, seconds": seconds["one"],
        "  over one read of the weights": seconds["one"] / seconds["read"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--layers", type=int, default=2, help="of 32; the head is cut in proportion"
    )
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="bfloat16")
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    vocab = LLADA_8B.vocab * options.layers // LLADA_8B.layers
    shape = dataclasses.replace(LLADA_8B, layers=options.layers, vocab=vocab)
    model = random_model(shape, "cpu", getattr(torch, options.dtype), "w8a8")
    print(environment.device_name("cpu"))
    for name, value in measure(model, TASKS["gsm8k"][0], 32, options.rounds).items():
        print(f"{name}: {value:.3f}")


if __name__ == "__main__":
    main()
