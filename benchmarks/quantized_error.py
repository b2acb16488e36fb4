"""How far eight bits move a real model's predictions: a Llama checkpoint on our transformer."""

import argparse
import contextlib
import json
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import torch.nn.functional as F
from huggingface_hub import snapshot_download
from torch import Tensor

import dllm_fast
from dllm_fast.formats.tables import Table, markdown
from dllm_fast.models.forward import transformer, w8a8
from dllm_fast.models.forward.preparing import unpack

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
_FILES = ["model.safetensors", "config.json", "tokenizer.json", "tokenizer_config.json"]


@contextlib.contextmanager
def in_our_layout(name: str) -> Iterator[Path]:
    """Its files, under the name of the bidirectional Llama, which has the same tensors."""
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


def _predictions(model: dllm_fast.Model, ids: Tensor) -> list[Tensor]:
    """Log-probabilities with the causal attention that it was trained with, and with ours."""
    every, attend = torch.arange(ids.shape[1]).expand_as(ids), F.scaled_dot_product_attention
    found = []
    for causal in (True, False):
        with (
            mock.patch.object(transformer, "has_kernel", return_value=not causal),
            mock.patch.object(F, "scaled_dot_product_attention", partial(attend, is_causal=True)),
        ):
            found.append(model.forward(ids, every).log_softmax(-1))
    return found


def _exact_sums(x: Tensor, weight: Tensor) -> Tensor:
    """The integers that VNNI and a GPU give, on any CPU."""
    return (x.double() @ weight.double()).int()


def measure(folder: Path, text: str, tokens: int, rows: int) -> Table:
    load = partial(dllm_fast.load, folder, "cpu", "float32")
    model = load()
    ids = torch.tensor(model.tokenizer(text).input_ids[: rows * tokens]).view(rows, tokens)
    exact = _predictions(model, ids)

    def row(label: str, model: dllm_fast.Model) -> list[str]:
        cells = [label]
        for wanted, found in zip(exact, _predictions(model, ids), strict=True):
            kl = F.kl_div(found, wanted, log_target=True, reduction="sum") / ids.numel()
            same = (found.argmax(-1) == wanted.argmax(-1)).float().mean()
            cells.append(f"{kl:.4f} ({same:.1%})")
        return cells

    found = [row(kind, load(quantize=kind)) for kind in ("int8", "fp8")]
    model = load(quantize="w8a8")
    full = w8a8.activation_top(ids.device) == w8a8.TOP
    found.append(row("w8a8" if full else "w8a8, without VNNI", model))
    if not full:
        with (
            mock.patch.object(w8a8, "activation_top", return_value=w8a8.TOP),
            mock.patch.object(torch, "_int_mm", _exact_sums),
        ):
            unpack(model.forward)
            found.append(row("w8a8, as with VNNI", model))
    title = f"KL from float32 on {ids.numel():,} tokens, and the same best token"
    return Table(title, ("Weights", "Causal", "Bidirectional"), found)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="GSM8K's test.jsonl")
    parser.add_argument("--model", default=SMOLLM)
    parser.add_argument("--rows", type=int, default=2, help="of 512 tokens")
    options = parser.parse_args()
    problems = map(json.loads, options.data.read_text().splitlines()[: 8 * options.rows])
    text = "\n\n".join(f"Question: {x['question']}\nAnswer: {x['answer']}" for x in problems)
    with in_our_layout(options.model) as folder:
        print(markdown(measure(folder, text, 512, options.rows)))


if __name__ == "__main__":
    main()
