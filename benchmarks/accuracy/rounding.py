"""How far eight bits move a real model's predictions: a Llama checkpoint on our transformer."""

import contextlib
import json
import tempfile
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import torch.nn.functional as F
from huggingface_hub import snapshot_download
from torch import Tensor

import dllm_fast
from benchmarks.figures import Figure
from dllm_fast.models.forward import transformer, w8a8

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
_FILES = ["model.safetensors", "config.json", "tokenizer.json", "tokenizer_config.json"]


@contextlib.contextmanager
def in_our_layout(name: str) -> Iterator[Path]:
    """Yield a folder that passes the model off as the bidirectional Llama, tensor for tensor."""
    source = Path(snapshot_download(name, allow_patterns=_FILES))
    with tempfile.TemporaryDirectory() as temporary:
        folder, config = Path(temporary), json.loads((source / "config.json").read_text())
        for file in set(_FILES) - {"config.json"}:
            (folder / file).symlink_to(source / file)
        config |= dict(
            architectures=["A2DLlamaLMHeadModel"], model_type="a2d-llama", mask_token_id=0
        )
        (folder / "config.json").write_text(json.dumps(config))
        yield folder


def _predictions(model: dllm_fast.Model, ids: Tensor) -> Tensor:
    """Return the log-probabilities under the causal attention that the model was trained with."""
    causal = partial(F.scaled_dot_product_attention, is_causal=True)
    with (
        mock.patch.object(transformer, "has_kernel", return_value=False),
        mock.patch.object(F, "scaled_dot_product_attention", causal),
    ):
        return model.forward(ids, torch.arange(ids.shape[1]).expand_as(ids)).log_softmax(-1)


def errors(
    folder: Path, text: str, tokens: int, rows: int, kinds: Sequence[str]
) -> Iterator[Figure]:
    load = partial(dllm_fast.load, folder, "cpu", "float32")
    model = load()
    ids = torch.tensor(model.tokenizer(text).input_ids[: rows * tokens]).view(rows, tokens)
    exact, baseline = _predictions(model, ids), f"float32, on {ids.numel():,} tokens"
    for kind in kinds:
        found = _predictions(load(quantize=kind), ids)
        seven_bits = kind == "w8a8" and w8a8.activation_top(ids.device) < w8a8.TOP
        name = f"{kind}, without VNNI" if seven_bits else kind
        divergence = F.kl_div(found, exact, log_target=True, reduction="sum") / ids.numel()
        yield Figure(f"{name}, KL divergence", float(divergence), baseline=baseline)
        same = (found.argmax(-1) == exact.argmax(-1)).float().mean()
        yield Figure(f"{name}, the same best token", 100 * float(same), "%", baseline)


def measure(
    device: str,
    data: Path,
    tokens: int = 512,
    rows: int = 2,
    kinds: Sequence[str] = ("int8", "w8a8", "fp8"),
) -> Iterator[Figure]:
    problems = map(json.loads, (data / "gsm8k/test.jsonl").read_text().splitlines()[: 8 * rows])
    text = "\n\n".join(f"Question: {x['question']}\nAnswer: {x['answer']}" for x in problems)
    with in_our_layout(SMOLLM) as folder:
        yield from errors(folder, text, tokens, rows, kinds)
