import re
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import dllm_fast
from tests.support import ROOT


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "output"),
    [
        ("your_model", "Rome\nRome\n"),
        ("your_loop", "FDEADCBE\n"),
        ("your_sampler", "Rome.\n"),
        ("your_order", "FDEADCBE\n"),
    ],
)
def test_python(name, output, capsys):
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
    assert capsys.readouterr().out == output


def test_routing_around_a_sampler_gives_the_scores_and_the_winner_of_route(capsys):
    ours = SimpleNamespace(**runpy.run_path(str(ROOT / "examples/your_routing.py")))
    assert capsys.readouterr().out == "FDEADCBE\n"
    result = dllm_fast.route(ours.model, ours.prompt, gen_length=12)
    assert ours.x[ours.answer].tolist() == [placement.tokens for placement in result.placements]
    wanted = [placement.scores["average"] for placement in result.placements]
    assert ours.scores == pytest.approx(wanted, abs=1e-6)
    assert ours.winner == result.position


def run_block(page, word, **given):
    """Run the page's one block of code that holds `word`, and return its variables."""
    blocks = re.findall(r"^```\w*\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)
    (code,) = (block for block in blocks if word in block)
    exec(code, given)
    return given


def test_the_readmes_loop_fills_the_masks_and_keeps_the_fixed_tokens_among_them():
    mask_id, x = 9, torch.tensor([[5, 9, 6, 9, 9, 7, 8], [5, 6, 9, 9, 7, 9, 8]])
    logits = torch.zeros(2, 7, 10)
    logits[..., 1] = torch.where(x == mask_id, 2.0, 5.0)  # it is surest where it must not write

    def model(x):
        return SimpleNamespace(logits=logits)

    given = dict(x=x, span=slice(1, 6), mask_id=mask_id, net=model, steps=3, k=1)
    run_block("README.md", "ops.unmask_step", torch=torch, dllm_fast=dllm_fast, **given)
    assert x.tolist() == [[5, 1, 6, 1, 1, 7, 8], [5, 6, 1, 1, 7, 1, 8]]


def recipe(monkeypatch, module, base, **others):
    """Run a recipe of the manual, with a bare namespace in place of the class that it extends."""
    monkeypatch.setitem(sys.modules, module, SimpleNamespace(**{base: SimpleNamespace}, **others))
    return run_block("docs/stacks.md", f"from {module} import {base}")


def logits_for_token_1(probabilities):
    """Token 0 has the rest of the probability, and the mask, 3, has none."""
    p = torch.tensor(probabilities)
    return torch.stack([1 - p, p, 0 * p, 0 * p], -1).log()


def test_the_sglang_recipe_follows_each_requests_settings(monkeypatch):
    names = recipe(monkeypatch, "sglang.srt.dllm.algorithm.low_confidence", "LowConfidence")
    algorithm = names["Algorithm"](block_size=4, mask_id=3, threshold=0.9)
    requests = SimpleNamespace(  # greedy; so cold that a p of 0.7 passes; greedy and finished
        temperatures=torch.tensor([[1.0], [0.05], [1.0]]),
        top_ps=torch.tensor([0.5, 1, 1]),
        top_ks=torch.tensor([1, 2**30, 1], dtype=torch.int32),
    )
    batch = SimpleNamespace(
        input_ids=torch.tensor([3, 2, 3, 3] * 2 + [3, 2, 2, 2]),
        dllm_prompt_mask=torch.arange(4).expand(3, 4) < 1,
        sampling_info=requests,
    )
    done = algorithm.step(batch, logits_for_token_1([0.99, 0.99, 0.7, 0.8] * 3), None)
    assert done == [False, False, True]
    assert batch.input_ids.view(3, 4).tolist() == [[3, 2, 3, 1], [3, 2, 1, 1], [3, 2, 2, 2]]


def test_the_dinfer_recipe_writes_only_the_masks_of_its_block_and_tells_the_other_ranks(
    monkeypatch,
):
    sent = []
    names = recipe(
        monkeypatch,
        "dinfer.decoding.parallel_strategy",
        "ThresholdParallelDecoder",
        broadcast_if_needed=lambda tokens: sent.append(tokens.tolist()),
    )
    decoder = names["FusedDecoder"](mask_id=3, threshold=0.9, temperature=0)
    x, logits = torch.tensor([[3, 2, 3, 3, 3, 3]]), logits_for_token_1([[0.99, 0.7, 0.8, 0.75]])
    decoder.decode(logits, 1, 5, x)
    assert x.tolist() == [[3, 2, 3, 1, 3, 3]]
    decoder.decode(logits, 1, 5, x, iter_threshold=0.6)
    assert x.tolist() == [[3, 2, 1, 1, 1, 3]]
    assert sent == [[[3, 2, 3, 1, 3, 3]], x.tolist()]


@pytest.mark.slow
def test_cpp_builds_against_the_installed_cmake_package(tmp_path):
    """Unoptimised, which is much quicker to build. The ops tests run the optimised kernels."""
    kernels, prefix, example = (tmp_path / name for name in ("kernels", "prefix", "example"))
    for arguments in (
        ["-S", ROOT, "-B", kernels, "-DDLLM_FAST_CUDA=OFF", "-DCMAKE_BUILD_TYPE=None"],
        ["--build", kernels, "--parallel"],
        ["--install", kernels, "--prefix", prefix],
        ["-S", ROOT / "examples/cpp", "-B", example, f"-DCMAKE_PREFIX_PATH={prefix}"],
        ["--build", example],
    ):
        subprocess.run([Path(sys.executable).with_name("cmake"), *arguments], check=True)
    assert subprocess.check_output(example / "unmask", text=True).splitlines() == [
        "token 0 at step 2, p = 0.475",  # e / (e + 3)
        "token 2 at step 0, p = 0.980",
        "token 1 at step 1, p = 0.870",
    ]
    assert subprocess.check_output(example / "sample", text=True).splitlines() == [
        "best: token 2, p = 0.500",
        "row 0: token 2, p = 0.500",
        "row 1: token 2, p = 0.640",  # 4^2 / (3^2 + 4^2)
    ]
