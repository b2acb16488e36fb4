"""Every logit, decode and route of the official code, in tests/fixtures."""

import pytest
import torch
from safetensors.torch import load_file

import dllm_fast
from dllm_fast import Prompt, Sampler
from tests.support import FIXTURES, expected, prompt_of, tiny


def test_logits(family):
    stored = load_file(FIXTURES / f"tiny-{family}" / "expected_logits.safetensors")
    ids = stored["input_ids"]
    logits = tiny(family).forward(ids, torch.arange(ids.shape[1]).expand(ids.shape))
    torch.testing.assert_close(logits, stored["logits"], atol=1e-3, rtol=0)


def test_decodes(family, backend):
    for case in expected(family)["decodes"]:
        placement = dllm_fast.decode(
            tiny(family, backend.device),
            Prompt(case["prompt_ids"]),
            gen_length=case["gen_length"],
            steps=case["steps"],
            sampler=Sampler(order=case["order"], block_length=case.get("block_length")),
            score=None,
            backend=backend.name,
        )
        assert placement.tokens == case["tokens"]


def test_routes(family, backend):
    for case in expected(family)["routes"][: 2 if backend.emulated else None]:
        arguments = prompt_of(family, case), (), case["gen_length"], case["steps"]
        result = dllm_fast.route(tiny(family, backend.device), *arguments, backend=backend.name)
        assert result.position == case["position"]
        for ours, theirs in zip(result.placements, case["placements"], strict=True):
            for key in ("input_ids", "tokens", "unmask_step"):
                assert getattr(ours, key) == theirs[key]
            for key in ("average_confidence", "decoded_confidence"):
                assert getattr(ours, key) == pytest.approx(theirs[key], rel=1e-4)
            assert ours.trace.shape == (case["steps"] + 1, case["gen_length"])
            assert ours.trace.mean() == pytest.approx(theirs["average_confidence"], rel=1e-4)


def test_the_decoded_score_selects_its_own_winner(family):
    for case in expected(family)["routes"]:
        arguments = prompt_of(family, case), (), case["gen_length"], case["steps"]
        scores = [placement["decoded_confidence"] for placement in case["placements"]]
        result = dllm_fast.route(tiny(family), *arguments, score="decoded")
        assert result.position == scores.index(max(scores))
