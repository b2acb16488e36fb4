"""ModernBERT in w8a8 against ONNX Runtime with dynamic int8.

ONNX Runtime is in no extra: `pip install onnx onnxruntime`. Both sides run their head on
the masked position alone, on the same threads.
"""

import dataclasses
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

import dllm_fast
from benchmarks.figures import Figure, time_ratio
from benchmarks.labelling import LabelledTexts, Way
from benchmarks.measure import medians
from benchmarks.shapes import MODERNBERT
from dllm_fast import Model
from dllm_fast.models.forward.w8a8 import TOP, activation_top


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


def one_pass(ours: Model, theirs: Model, tokens: int, rounds: int) -> Figure:
    ids, at = torch.arange(tokens)[None], torch.tensor([[tokens - 2]])
    works = {
        f"a pass of {tokens} tokens in w8a8": partial(ours.forward, ids, at),
        "ONNX Runtime's int8": partial(theirs.forward, ids, at),
    }
    return time_ratio(medians(works, "cpu", rounds), *works)


def labelling(ours: Model, theirs: Model, file: Path, queries: int) -> Figure:
    """Time a text at five placements, prefill included, against ONNX Runtime's one placement."""
    news = LabelledTexts.read(file, queries)
    ways = {
        "a text at five placements, with fast": Way(ours, news.texts, dict(fast=True)),
        "ONNX Runtime's int8 at one placement": Way(theirs, news.texts, dict(positions=[-1])),
    }
    return time_ratio(news.seconds_a_text(4, ways), *ways)


def measure(
    device: str, data: Path, runs: Path, tokens: int = 235, queries: int = 96, rounds: int = 31
) -> Iterator[Figure]:
    ours = dllm_fast.load(MODERNBERT, device, quantize="w8a8")
    theirs = on_onnx_runtime(ours, export(MODERNBERT, runs / "onnx"))
    yield one_pass(ours, theirs, tokens, rounds)
    yield labelling(ours, theirs, data / "labels/ag_news.jsonl", queries)
