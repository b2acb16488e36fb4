"""ModernBERT in 16 and 8 bits, on the layers that the diffusion models use."""

import csv
import pickle
from statistics import fmean

import pytest
import torch
import transformers

import dllm_fast
from dllm_fast.formats.records import read_pairs
from dllm_fast.models.forward import onednn
from dllm_fast.models.forward.cpu_blocks import W8A8Block
from tests.support import DATA, MODERNBERT, jsonl, needs_data, tiny

IDS = torch.randint(3, 400, (2, 150), generator=torch.Generator().manual_seed(0))
ROWS = torch.tensor([[0, 1, 70], [147, 148, 149]])


def saved_modernbert(folder, biased):
    """Save a small ModernBERT whose norms and biases all matter, and return its logits at ROWS."""
    torch.manual_seed(0)
    config = transformers.ModernBertConfig(
        **dict(vocab_size=512, hidden_size=64, intermediate_size=96, local_attention=32),
        **dict(num_hidden_layers=4, num_attention_heads=2, pad_token_id=0, mask_token_id=511),
        **dict.fromkeys(("norm_bias", "attention_bias", "mlp_bias", "classifier_bias"), biased),
    )
    net = transformers.ModernBertForMaskedLM(config).eval().requires_grad_(False)
    for weight in net.parameters():
        weight.add_(torch.randn_like(weight) * (0.2 if weight.ndim == 1 else 0.06))
    net.save_pretrained(folder)
    tiny().tokenizer.save_pretrained(folder)
    return net(IDS).logits.gather(1, ROWS[..., None].expand(-1, -1, 512))


@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize(
    ("dtype", "quantize", "least", "most"),
    [
        ("float32", None, 0, 1e-5),
        ("bfloat16", None, 1e-3, 0.03),
        ("float32", "int8", 1e-3, 0.02),
        ("float32", "w8a8", 1e-3, 0.05),
        ("bfloat16", "w8a8", 1e-3, 0.05),
        ("float32", "fp8", 1e-2, 0.1),
    ],
)
def test_the_logits_are_those_of_transformers_up_to_the_rounding(
    dtype, quantize, least, most, biased, tmp_path
):
    wanted = saved_modernbert(tmp_path, biased)
    net = dllm_fast.load(tmp_path, "cpu", dtype, quantize=quantize).forward
    found = net(IDS, ROWS)
    assert least <= (found - wanted).norm() / wanted.norm() < most
    assert pickle.loads(pickle.dumps(net))(IDS, ROWS).equal(found)


def test_in_w8a8_every_block_is_fused_and_the_decoder_is_rounded(tmp_path):
    saved_modernbert(tmp_path, biased=False)
    net = dllm_fast.load(tmp_path, "cpu", quantize="w8a8").forward
    assert {type(block) for block in net.blocks} == {W8A8Block}
    assert type(net.head[-1]) is onednn.PackedW8A8


@needs_data
@pytest.mark.slow
def test_real_weights_label_ag_news_in_w8a8_from_python_and_from_the_command(cli, tmp_path):
    pairs = list(read_pairs(DATA / "labels" / "ag_news.jsonl"))
    examples = [(text, label) for label, text in {y: x for x, y in pairs[:-16]}.items()]
    texts, gold = zip(*pairs[-16:], strict=True)
    labels = [label for _, label in examples]

    model = dllm_fast.load(MODERNBERT, "cpu", quantize="w8a8")
    results = dllm_fast.route_many(model, texts, examples, choices=labels, fast=True)
    found = [result.text for result in results]
    assert fmean(a == b for a, b in zip(found, gold, strict=True)) > 0.5  # chance is a quarter

    cli(
        *("route", "--model", MODERNBERT, "--device=cpu", "--quantize=w8a8", "--fast"),
        *("--choices", ",".join(labels), "--out", tmp_path / "labels.csv"),
        "--examples",
        jsonl(tmp_path / "examples.jsonl", [{"input": x, "output": y} for x, y in examples]),
        "--queries",
        jsonl(tmp_path / "texts.jsonl", [{"input": text} for text in texts[:4]]),
    )
    with (tmp_path / "labels.csv").open(encoding="utf-8-sig", newline="") as file:
        assert [row["answer"] for row in csv.DictReader(file)] == found[:4]
