"""ModernBERT in w8a8 against ONNX Runtime with dynamic int8, in time and in accuracy.

Only this benchmark needs ONNX Runtime: `pip install onnx onnxruntime`. Both sides run their head on
the masked position alone, on the same threads.
"""

import argparse
import dataclasses
import random
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

import dllm_fast
from benchmarks.measure import Stopwatch, medians
from benchmarks.real_weights import compare
from dllm_fast import Model, environment
from dllm_fast.formats.records import read_pairs
from dllm_fast.formats.tables import Table, show
from dllm_fast.models.forward.w8a8 import TOP, activation_top

MODERNBERT = "answerdotai/ModernBERT-base"
_TURNS = 8  # in which each side gets through the file, so that drift favours neither


class _AnswerRows(nn.Module):
    def __init__(self, net: Any) -> None:
        super().__init__()
        self.net = net

    def forward(self, input_ids: Tensor, positions: Tensor) -> Tensor:
        hidden = self.net.model(input_ids=input_ids).last_hidden_state
        rows = hidden.gather(1, positions[..., None].expand(-1, -1, hidden.shape[2]))
        return self.net.decoder(self.net.head(rows))


def export(name: str, folder: Path) -> Path:
    """Export the model and quantise it, with a scale for each channel, unless `folder` has it.

    On a CPU without VNNI the weights get seven bits, since its sums would otherwise saturate.
    """
    from onnxruntime.quantization import quantize_dynamic

    plain, quantized = folder / "float32.onnx", folder / "int8.onnx"
    if not quantized.exists():
        folder.mkdir(parents=True, exist_ok=True)
        net = transformers.AutoModelForMaskedLM.from_pretrained(name, attn_implementation="eager")
        sample = torch.ones(2, 200, dtype=torch.int64), torch.ones(2, 3, dtype=torch.int64)
        axes = {"input_ids": {0: "rows", 1: "tokens"}, "positions": {0: "rows", 1: "answer"}}
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                _AnswerRows(net).eval(),
                sample,
                plain,
                input_names=list(axes),
                dynamic_axes=axes,
                dynamo=False,
            )
        quantize_dynamic(
            plain,
            quantized,
            op_types_to_quantize=["MatMul"],
            per_channel=True,
            reduce_range=activation_top(torch.device("cpu")) < TOP,
        )
        plain.unlink()
    return quantized


def on_onnx_runtime(model: Model, file: Path) -> Model:
    """Return `model` with a forward that ONNX Runtime runs.

    Each row has a call of its own, since dynamic int8 takes one scale for all of a call's tokens.
    """
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # once a call has ended
    session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])

    def forward(input_ids: Tensor, positions: Tensor) -> Tensor:
        rows = zip(input_ids[:, None].numpy(), positions[:, None].numpy(), strict=True)
        found = (session.run(None, {"input_ids": ids, "positions": at})[0] for ids, at in rows)
        return torch.cat(list(map(torch.from_numpy, found)))

    return dataclasses.replace(model, forward=forward)


def one_pass(ours: Model, theirs: Model, tokens: int, rounds: int) -> tuple[float, float]:
    """Return each side's seconds for one row."""
    ids = torch.arange(tokens)[None]
    at = torch.tensor([[tokens - 2]])
    works = {"ours": partial(ours.forward, ids, at), "theirs": partial(theirs.forward, ids, at)}
    seconds = medians(works, "cpu", rounds)
    return seconds["ours"], seconds["theirs"]


def labelling(ours: Model, theirs: Model, data: Path, queries: int) -> tuple[float, float]:
    """Return the seconds a text: ours at five placements, prefill included, and theirs at one."""
    pairs = random.Random(0).sample(rows := list(read_pairs(data)), len(rows))
    labels, texts = sorted({y for _, y in pairs}), [x for x, _ in pairs[::-1][:queries]]
    sides = (
        (ours, dict(fast=True), Stopwatch("cpu")),
        (theirs, dict(positions=[-1]), Stopwatch("cpu")),
    )
    for turn in range(min(_TURNS, len(texts))):
        for model, options, watch in sides:
            with watch:
                own = texts[turn::_TURNS]
                for result in dllm_fast.route_many(
                    model, own, pairs[:4], choices=labels, **options
                ):
                    if isinstance(result, Exception):
                        raise result
    return sum(sides[0][2].spans) / len(texts), sum(sides[1][2].spans) / len(texts)


def times(ours: Model, theirs: Model, data: Path, tokens: int, queries: int, rounds: int) -> Table:
    found = {
        f"One pass of {tokens} tokens": one_pass(ours, theirs, tokens, rounds),
        "A text, five placements against one": labelling(ours, theirs, data, queries),
    }
    rows = [
        (work, f"{1e3 * a:.0f}", f"{1e3 * b:.0f}", f"{a / b:.2f}x")
        for work, (a, b) in found.items()
    ]
    columns = "Work", "Ours, ms", "ONNX Runtime, ms", "Our time over its"
    return Table(environment.device_name("cpu"), columns, rows)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("data", type=Path, help="a folder with words/ and labels/")
    add("out", type=Path, help="a folder for the exported model and the grades, which resume")
    add("--accuracy", action="store_true", help="grade the six tasks instead of timing")
    add("--model", default=MODERNBERT)
    add("--tokens", type=int, default=235)
    add("--queries", type=int, default=128)
    add("--rounds", type=int, default=31)
    options = parser.parse_args(arguments)
    ours = dllm_fast.load(options.model, "cpu", quantize="w8a8")
    theirs = on_onnx_runtime(ours, export(options.model, options.out))
    if not options.accuracy:
        news = options.data / "labels" / "ag_news.jsonl"
        return show(times(ours, theirs, news, options.tokens, options.queries, options.rounds))
    sides = {
        "float32": (dllm_fast.load(options.model, "cpu"), {}),
        "w8a8": (ours, {}),
        "w8a8 and fast": (ours, {"fast": True}),
        "ONNX Runtime": (theirs, {}),
    }
    for table in compare(sides, options.data, options.out):
        show(table)


if __name__ == "__main__":
    main()
