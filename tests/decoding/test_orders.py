import json
import math
from types import SimpleNamespace

import pytest
import torch

from dllm_fast import Calibration, Prompt, Sampler, calibrate, decode, route, route_many
from tests.scripted import EXAMPLES, fixed
from tests.support import MODEL, tiny

SHOTS = EXAMPLES[:2]


def same(confidence, tokens, masked):
    return confidence


def rightmost(confidence, tokens, masked):
    return torch.arange(masked.shape[1], device=masked.device).expand_as(masked)


def two_way(*chances, **facts):
    """At each position, token 1 has this chance and token 2 the rest."""
    return fixed(torch.tensor([[0, p, 1 - p] for p in chances]).log(), **facts)


def turns(model, length, steps=None, backend=None, **sampler):
    sampler = Sampler(**sampler)
    return decode(
        model, Prompt([1]), (), -1, length, steps, sampler=sampler, backend=backend
    ).unmask_step


@pytest.mark.parametrize(
    ("steps", "sampler", "wanted"),
    [
        (6, dict(order="left"), [0, 1, 2, 3, 4, 5]),
        (4, dict(order="left"), [0, 0, 1, 1, 2, 3]),
        (6, dict(order="left", threshold=0.85), [1, 2, 0, 3, 4, 0]),
        (6, dict(order="left", threshold=0.85, block_length=3), [1, 2, 0, 4, 5, 3]),
        (3, dict(order="left", defer_eos=True), [0, 2, 0, 1, 1, 2]),
        (3, dict(order=rightmost), [2, 2, 1, 1, 0, 0]),
        (6, dict(order=rightmost, block_length=4), [3, 2, 1, 0, 5, 4]),
        (6, dict(order=rightmost, threshold=0.85), [4, 3, 0, 2, 1, 0]),
        (6, dict(order=rightmost, defer_eos=True), [4, 5, 3, 2, 1, 0]),
        (3, dict(order=lambda confidence, tokens, masked: tokens == 2), [2, 0, 1, 2, 1, 0]),
    ],
)
def test_turns_worked_out_on_paper(steps, sampler, wanted):
    model = two_way(0.6, 0.35, 0.9, 0.7, 0.8, 0.95, eos_ids=(2,))
    assert turns(model, 6, steps, **sampler) == wanted


@pytest.mark.parametrize("steps", [5, 2])
def test_the_confidence_keeps_its_order_where_float32_rounds_it_to_one(backend, steps):
    model = fixed([[-math.inf, 0, gap] for gap in (20.0, 60, 30, 50, 40)], backend.device)
    wanted = [4, 0, 3, 1, 2] if steps == 5 else [1, 0, 1, 0, 0]
    assert turns(model, 5, steps, backend.name, order=same) == wanted


@pytest.mark.parametrize(
    "sampler",
    [
        {},
        dict(cache="block", block_length=4),
        dict(cache="nested", block_length=4, threshold=0.6),
        dict(cache="examples", guidance=1.5, ban_eos=True),
        dict(temperature=0.7, seed=1, cache="block", block_length=5, refresh_every=3),
        dict(temperature=1.5, top_p=0.8, top_k=9, seed=2, defer_eos=True, stop_early=True),
    ],
    ids=str,
)
def test_a_function_that_returns_the_confidence_is_the_confidence_order(family, sampler):
    steps = None if "threshold" in sampler else 6
    own, ours = (
        route(tiny(family), "3 + 4", SHOTS, 10, steps, sampler=Sampler(order=order, **sampler))
        for order in (same, "confidence")
    )
    assert own == ours


def test_blanks_are_one_answer_to_an_order():
    form = dict(template="{input}: {a} and {b}.", blanks={"a": 3, "b": 2})
    sampler = Sampler(order=rightmost, cache="block", block_length=4)
    assert route(tiny(), "q", sampler=sampler, **form).winner.unmask_step == [3, 2, 1, 0, 4]


def test_under_a_block_cache_a_function_sees_the_whole_answer():
    seen = []

    def spoiling(confidence, tokens, masked):
        seen.append((confidence[0].clone(), tokens[0].clone(), masked[0].clone()))
        for x in (confidence, tokens, masked):
            x.zero_()
        return rightmost(confidence, tokens, masked)

    sampler = Sampler(order=spoiling, cache="block", block_length=3)
    found = decode(tiny(), "3 + 4", SHOTS, gen_length=7, sampler=sampler)
    assert found.unmask_step == [2, 1, 0, 5, 4, 3, 6]
    assert len(seen) == 7
    when, final = torch.tensor(found.unmask_step), torch.tensor(found.tokens)
    for step, (confidence, tokens, masked) in enumerate(seen):
        assert torch.equal(masked, when >= step)
        assert torch.equal(tokens[when <= step], final[when <= step])
        assert confidence.tolist() == pytest.approx(found.trace[step].tolist())


def test_queries_that_share_a_pass_never_share_a_call():
    def by_batch(confidence, tokens, masked):
        assert len(confidence) == 3
        return confidence.sum(0).expand_as(confidence)

    settings = dict(gen_length=5, sampler=Sampler(order=by_batch))
    together = route_many(tiny(), ["1", "2"], SHOTS, **settings)
    for query, result in zip("12", together, strict=True):
        assert result.winner.tokens == route(tiny(), query, SHOTS, **settings).winner.tokens


@pytest.mark.parametrize(
    ("returned", "cause"),
    [
        (torch.zeros(2), r"must return a tensor \[B, G\], here \[1, 2\]; got \[2\]"),
        (None, "must return .* got NoneType"),
        (torch.tensor([[0, math.nan]]), "returned NaN"),
    ],
)
def test_a_wrong_result_names_the_function(returned, cause):
    def my_rule(confidence, tokens, masked):
        return returned

    with pytest.raises(ValueError, match=rf"the order my_rule\(\) {cause}"):
        turns(two_way(0.6, 0.7), 2, order=my_rule)


def test_a_function_is_not_blamed_for_a_committed_position_or_for_the_models_nan():
    assert turns(two_way(0.6, 0.7), 2, order=lambda c, _, masked: c * masked / masked) == [1, 0]
    with pytest.raises(ValueError, match="logits"):
        turns(two_way(0.6, math.nan), 2, order=same)


def test_a_calibration_holds_for_its_function_alone(tmp_path):
    settings = dict(gen_length=3, sampler=Sampler(order=rightmost))
    made = calibrate(tiny(), ["1"], SHOTS, coverage=0.5, **settings)
    made.save(path := tmp_path / "race.json")
    assert Calibration.load(path) == made
    assert route(tiny(), "2", SHOTS, search=path, **settings).winner.unmask_step == [2, 1, 0]
    with pytest.raises(ValueError, match=r"order 'rightmost\(\)', not 'same\(\)'"):
        route(tiny(), "2", SHOTS, 3, search=path, sampler=Sampler(order=same))
    with pytest.raises(ValueError, match="only the name of a function"):
        route(tiny(), "2", SHOTS, 3, sampler=made.conditions.sampler)


def test_a_run_keeps_a_functions_name_and_asks_for_it_again(tmp_path, cli):
    from dllm_fast.evaluation import evaluate, read_run  # the GPU tests here need no msgspec

    sampler = Sampler(order=rightmost)
    run = evaluate(tiny(), data=EXAMPLES, shots=1, gen_length=3, sampler=sampler, out=tmp_path)
    assert run.like()["sampler"].order is rightmost
    with pytest.raises(ValueError, match=r"rightmost\(\).*like\(order="):
        read_run(tmp_path).like()
    like = "--like", tmp_path, "--order", f"{__file__}:rightmost", "--device", "cpu"
    result = json.loads(cli("route", "q", *like, "--json"))
    assert result["placements"][result["position"]]["unmask_step"] == [2, 1, 0]


@pytest.mark.parametrize(
    ("text", "order"),
    [("left", "left"), (f"{__file__}:rightmost", rightmost)],
    ids=["left", "function"],
)
def test_the_command_and_lm_eval_take_an_order(cli, text, order):
    from dllm_fast.harness import RoutedLM

    wanted = route(tiny(), "q", gen_length=6, sampler=Sampler(order=order))
    assert json.loads(cli("route", "q", *MODEL, "--order", text, "--json"))["text"] == wanted.text
    asked = [SimpleNamespace(args=("Question: 1 + 1?\nAnswer:", {"max_new_tokens": 8}))]
    typed, given, usual = (
        RoutedLM(tiny(), order=x).generate_until(asked, True) for x in (text, order, "confidence")
    )
    assert typed == given != usual
