"""Faults that users of other diffusion decoders have reported, a test each."""

import dataclasses
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

import dllm_fast
from dllm_fast import Prompt, Sampler, decode, route
from tests.scripted import EXAMPLES, fixed, saying, watched
from tests.support import FIXTURES, Largest, tiny


@pytest.mark.parametrize(
    "sampler",
    [Sampler(), Sampler(threshold=0.3), Sampler(temperature=1, seed=1), Sampler(guidance=1)],
    ids=["greedy", "threshold", "sampled", "guided"],
)
def test_a_row_of_a_batch_equals_that_row_alone(backend, sampler):
    model = tiny("llada", backend.device)
    options = dict(gen_length=3 if backend.emulated else 4, sampler=sampler, backend=backend.name)
    for placement in route(model, "3 + 4", EXAMPLES[:2], **options).placements:
        alone = decode(model, "3 + 4", EXAMPLES[:2], placement.position, **options)
        assert (alone.tokens, alone.unmask_step) == (placement.tokens, placement.unmask_step)
        assert alone.average_confidence == pytest.approx(placement.average_confidence, rel=1e-4)


def test_the_last_block_may_be_shorter(family, backend):
    block, length = (8, 13) if backend.emulated else (32, 50)
    options = dict(gen_length=length, sampler=Sampler(block_length=block), backend=backend.name)
    when = decode(tiny(family, backend.device), "x", steps=5, **options).unmask_step
    assert (set(when[:block]), set(when[block:])) == ({0, 1, 2}, {3, 4})


def test_fewer_steps_than_blocks_is_an_error_that_names_both():
    with pytest.raises(ValueError, match="3 steps can't fill 8 blocks"):
        route(tiny(), "x", gen_length=32, steps=3, sampler=Sampler(block_length=4))


def test_more_steps_than_tokens_waste_no_pass(family, backend):
    model, passes = watched(tiny(family, backend.device))
    few = decode(model, "3 + 4", gen_length=4, steps=4, backend=backend.name)
    passes.clear()
    many = decode(model, "3 + 4", gen_length=4, steps=19, backend=backend.name)
    assert len(passes) == many.forward_passes == len(set(many.unmask_step)) + 1
    assert family == "dream" or many.tokens == few.tokens  # Dream groups them otherwise

    # Eq. 6 the long way: a pass for every step, idle or not.
    start, total = many.input_ids.index(model.mask_id), 0
    for step in range(20):
        ids = torch.tensor([many.input_ids], device=backend.device)
        for i in range(4):
            ids[0, start + i] = many.tokens[i] if many.unmask_step[i] < step else model.mask_id
        logits = model.forward(ids, torch.arange(start, start + 4, device=backend.device)[None])
        total += logits.double().softmax(-1).amax(-1).mean().item()
    assert many.average_confidence == pytest.approx(total / 20, rel=1e-5)


def test_a_threshold_that_nothing_passes_commits_one_a_step(backend):
    model, sampler = fixed(torch.zeros(4, 9), backend.device), Sampler(threshold=0.99)
    placement = decode(model, Prompt([1]), gen_length=4, sampler=sampler, backend=backend.name)
    assert placement.unmask_step == [0, 1, 2, 3]


@pytest.mark.parametrize(
    "sampler", [Sampler(), Sampler(top_k=1), Sampler(top_p=0.1, temperature=1)]
)
def test_the_mask_on_top_gives_the_best_other_token(backend, sampler):
    model = fixed(torch.tensor([[9.0, 1, 4], [9, 5, 1]]), backend.device)
    placement = decode(model, Prompt([1]), gen_length=2, sampler=sampler, backend=backend.name)
    assert placement.tokens == [2, 1]
    assert placement.trace.min() > 0.98  # the mask's own probability


@pytest.mark.parametrize("temperature", [0, 1e-3])
def test_confident_rows_keep_their_order(family, backend, temperature):
    logits = torch.zeros(4, 9, dtype=torch.bfloat16)
    logits[:, 3] = torch.tensor([24, 30, 21, 27])
    model, sampler = fixed(logits, backend.device, family=family), Sampler(temperature=temperature)
    options = dict(gen_length=4, steps=40, sampler=sampler, backend=backend.name)
    when = decode(model, Prompt([1]), **options).unmask_step
    assert sorted(range(4), key=when.__getitem__) == [1, 3, 0, 2]


def test_text_and_throughput_end_at_eos_or_a_stop_string(family):
    model = tiny(family)
    a, b, bang = (model.tokenizer.convert_tokens_to_ids(c) for c in "ab!")
    for tokens in ([a, b, model.eos_ids[0], a, bang], [a, b, bang, a, model.eos_ids[0]]):
        placement = decode(saying(model, tokens), "x", gen_length=5, stop="!")
        assert (placement.text, placement.answer_length, placement.tokens) == ("ab", 2, tokens)


@pytest.mark.parametrize("others", [{}, {"top_k": 4}], ids=["fused", "filtered"])
def test_eos_suppression_changes_the_order(backend, others):
    logits = torch.tensor([[0.1, 95, 3, 2], [0.1, 20, 70, 10]]).log()
    model = fixed(logits, backend.device, eos_ids=(1,))

    def outcome(**flags):
        options = dict(gen_length=2, sampler=Sampler(**others, **flags), backend=backend.name)
        placement = decode(model, Prompt([2]), **options)
        return placement.tokens, placement.unmask_step

    assert outcome() == ([1, 2], [0, 1])
    assert outcome(defer_eos=True) == ([1, 2], [1, 0])
    assert outcome(ban_eos=True) == ([2, 2], [1, 0])


def test_dream_shifts_infills_and_position_zero():
    stored = load_file(FIXTURES / "tiny-dream" / "expected_logits.safetensors")
    positions = torch.tensor([[0, 1, 2], [5, 6, 7]])
    logits = tiny("dream").forward(stored["input_ids"], positions)
    wanted = torch.stack([stored["logits"][0, :3], stored["logits"][1, 5:8]])
    torch.testing.assert_close(logits, wanted, atol=1e-3, rtol=0)


def test_sampling_memory_follows_the_answer_rows():
    table = torch.randn(8, 126464, generator=torch.Generator().manual_seed(0))
    model = dllm_fast.Model(mask_id=0, forward=lambda ids, at: table[ids.gather(1, at) % 8])
    sampler = Sampler(temperature=1, top_p=0.9, seed=0)
    with Largest() as largest:
        route(model, Prompt([1] * 500, [[2] * 500]), gen_length=4, steps=1, sampler=sampler)
    assert largest.elements == 2 * 4 * 126464


def test_no_remote_code_is_run(family, tmp_path):
    folder = shutil.copytree(FIXTURES / f"tiny-{family}", tmp_path / "model")
    assert "auto_map" in json.loads((folder / "config.json").read_text())
    for stem in ("configuration", "modeling", "tokenization"):
        (folder / f"{stem}_{family}.py").write_text("raise SystemExit('remote code ran')")
    answers = [route(m, "x", gen_length=3) for m in (dllm_fast.load(folder, "cpu"), tiny(family))]
    assert answers[0] == answers[1]


def test_results_own_their_memory(backend):
    model, buffer = tiny("llada", backend.device), torch.empty(1, 3, 448, device=backend.device)
    static = dataclasses.replace(model, forward=lambda *a: buffer.copy_(model.forward(*a)))
    first = route(static, "3 + 4", gen_length=3, backend=backend.name)
    before = first.to_dict()
    assert route(static, "Spell it.", gen_length=3, backend=backend.name).to_dict() != before
    assert first.to_dict() == before


def test_bfloat16_is_close_to_float32(family):
    narrow = dllm_fast.load(FIXTURES / f"tiny-{family}", "cpu", "bfloat16")
    first_pass = [decode(m, "3 + 4", gen_length=8).trace[0] for m in (narrow, tiny(family))]
    assert 0 < abs(first_pass[0] - first_pass[1]).mean() < 0.05
