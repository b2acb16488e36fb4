"""`gen_length="auto"`, on models whose answers have a known length."""

import dataclasses
import json
from itertools import groupby
from types import SimpleNamespace

import pytest
import torch

from dllm_fast import (
    Beam,
    Engine,
    Model,
    Prompt,
    Router,
    Sampler,
    calibrate,
    decode,
    load,
    route,
    route_many,
)
from dllm_fast.engine.core import complete
from dllm_fast.evaluation import read_run
from dllm_fast.routing.options import Options
from dllm_fast.routing.programs import routing
from dllm_fast.routing.query import TokenizedQuery
from dllm_fast.routing.resolve import resolve
from tests.support import FIXTURES, jsonl, tiny

EXAMPLES = [("a", "7"), ("b", "7" * 20)]  # a token a digit, so the first length is 25
AT_ONCE = Sampler(threshold=0.1)


def sevens(count, eos=0.99, others=1, **facts):
    """A model that says `count` sevens, and the answer's length in each row that it is shown.

    After them, EOS has the probability `eos`, and `others` tokens share the rest.
    """
    model, seen = tiny(), []
    seven, end = model.tokenizer.convert_tokens_to_ids("7"), model.eos_ids[0]

    def forward(ids, positions):
        seen.extend([positions.shape[1]] * len(ids))
        p = torch.zeros(*positions.shape, 448)
        p[:, :count, seven] = 1
        p[:, count:, 100 : 100 + others] = (1 - eos) / others
        p[:, count:, end] = eos
        return p.log()

    return dataclasses.replace(model, forward=forward, **facts), seen


def tried(seen):
    return list(dict.fromkeys(seen))


@pytest.mark.parametrize(("count", "lengths"), [(24, [25]), (25, [25, 50]), (60, [25, 50, 100])])
def test_it_starts_from_the_longest_output_and_doubles_while_cut_short(count, lengths):
    model, seen = sevens(count)
    result = route(model, "c", EXAMPLES, "auto", sampler=AT_ONCE)
    assert (result.text, tried(seen)) == ("7" * count, lengths)
    assert result.gen_length == result.to_dict()["gen_length"] == lengths[-1]
    assert result.forward_passes == len(seen)


def filling(count):
    """A model that fills masks with text after them, and else says `count` sevens and ends."""
    (ending, seen), (endless, _) = sevens(count), sevens(10**6)

    def forward(ids, positions):
        is_last = positions[:, -1] == ids.shape[1] - 1
        ended = ending.forward(ids, positions).clamp(min=-6)  # less sure, so that it never wins
        return torch.where(is_last[:, None, None], ended, endless.forward(ids, positions))

    return dataclasses.replace(ending, forward=forward), seen


@pytest.mark.parametrize(("count", "lengths"), [(20, [25]), (60, [25, 50, 100])])
@pytest.mark.parametrize("how", [{}, dict(search=Beam(keep=1, after=0.5)), dict(positions=[0])])
def test_only_the_row_that_ends_at_its_masks_makes_the_length_grow(count, lengths, how):
    (model, seen), leaders = filling(count), set()
    result = route(model, "c", EXAMPLES, "auto", 4, on_pass=lambda p, _: leaders.add(p), **how)
    assert (tried(seen), result.winner.finish_reason) == (lengths, "length")
    assert result.forward_passes == len(seen)
    assert 2 not in leaders or "positions" not in how


def test_the_result_is_that_of_the_length_found_through_every_call():
    # A masked LM's last row doesn't end at its masks, so there the winner decides.
    model = dataclasses.replace(tiny(), closing_ids=(3,))
    sampler = Sampler(cache="nested", block_length=4)
    asked = dict(examples=[("2 + 2", "4")], sampler=sampler, stop=list("aeiou0123456789"))
    found = route(model, "3 + 4", gen_length="auto", **asked)
    short, enough = (route(model, "3 + 4", gen_length=n, **asked) for n in (5, 10))
    assert (short.winner.finish_reason, enough.winner.finish_reason) == ("length", "stop")
    assert [p.trace.tolist() for p in found.placements] == [
        p.trace.tolist() for p in enough.placements
    ]
    assert found.forward_passes == short.forward_passes + enough.forward_passes
    assert list(route_many(model, ["3 + 4"], gen_length="auto", **asked)) == [found]
    static = decode(model, "3 + 4", position=short.position, gen_length="auto", **asked)
    assert static.tokens == found.placements[short.position].tokens
    with Engine(model) as engine:
        assert engine.submit("3 + 4", gen_length="auto", **asked).result() == found


@pytest.mark.parametrize(
    ("count", "eos", "others", "lengths"),
    [
        (3, 0.99, 1, [64]),
        (100, 0.99, 1, [64, 128]),  # 28 of 32 positions predict EOS
        (150, 0.99, 1, [64, 128, 256, 150 + 32]),
        (100, 0.55, 2, [64, 128, 256, 100 + 32]),  # 28 x 0.55 is under 16
        (3, 0.4, 2, [64, 128, 256, 512, 64]),  # never sure, and no surer with more room
        (300, 0.4, 2, [64, 128, 256, 512]),
    ],
)
def test_with_no_examples_the_model_is_asked(count, eos, others, lengths):
    model, seen = sevens(count, eos, others)
    shares = []
    result = route(model, Prompt([5]), gen_length="auto", sampler=AT_ONCE, progress=shares.append)
    assert [length for length, _ in groupby(seen)] == lengths
    assert (result.gen_length, result.forward_passes) == (lengths[-1], len(seen))
    assert (shares[0], shares[-1]) == (0, 1)


def test_an_eos_that_is_not_predicted_counts_for_nothing():
    def forward(ids, positions):  # counted, the last 32 positions would give EOS a mean of 0.6
        p = torch.tensor([0, 0.45, 0.55]).repeat(*positions.shape, 1)
        p[:, -10:] = torch.tensor([0.0, 1, 0])
        return p.log()

    model = Model(mask_id=0, forward=forward, eos_ids=(1,), max_length=101)
    assert route(model, Prompt([2]), gen_length="auto", steps=1).forward_passes == 2 + 2


def test_the_probe_stays_within_the_trained_length():
    model, seen = sevens(90, trained_length=101)
    assert route(model, Prompt([5]), gen_length="auto", steps=1).gen_length == 100
    assert tried(seen) == [64, 100]


@pytest.mark.parametrize(("count", "lengths"), [(18, [25]), (40, [25, 64])])
def test_earlier_replies_are_a_first_guess_that_the_model_must_confirm(count, lengths):
    model, seen = sevens(count)
    settings = Options.read(gen_length="auto", sampler=AT_ONCE)
    request = resolve(
        model, TokenizedQuery(Prompt([5]), replies=[y for _, y in EXAMPLES]), (), settings
    )
    assert (complete(model, routing(request)).text, tried(seen)) == ("7" * count, lengths)


def test_one_long_reply_does_not_size_a_short_one():
    model, seen = sevens(3)
    request = resolve(
        model,
        TokenizedQuery(Prompt([5]), replies=["7" * 900]),
        (),
        Options.read(gen_length="auto", steps=1),
    )
    assert (complete(model, routing(request)).gen_length, tried(seen)) == (64, [64])


@pytest.mark.parametrize("text", ["Hello", "BADCAFED"])
def test_a_model_that_is_never_sure_of_an_end_does_not_run_away(text):
    assert route(load("pocket"), text, gen_length="auto", chat=True).forward_passes <= 4 + 65


def test_a_limit_stops_the_doubling_and_a_watcher_knows_which_decode_is_the_last():
    model, watched = sevens(500)[0], {}
    request = resolve(model, "c", EXAMPLES, Options.read(gen_length="auto", steps=1), cap=70)

    def watch(decode_work):
        watched[decode_work.decode_plan.unmasking.width] = decode_work.decode_plan.may_grow

    assert complete(model, routing(request), watch).winner.finish_reason == "length"
    assert watched == {25: True, 50: True, 70: False}
    short = dataclasses.replace(model, max_length=request.prompt.length + 30)
    assert route(short, "c", EXAMPLES, "auto", 1).gen_length == 30


@pytest.mark.parametrize(("steps", "block", "taken"), [(4, None, 4), (90, None, 50), (4, 8, 7)])
def test_steps_are_at_most_one_a_position_and_at_least_one_a_block(steps, block, taken):
    sampler = Sampler(block_length=block)
    placement = decode(sevens(30)[0], "c", EXAMPLES, -1, "auto", steps, sampler=sampler)
    assert placement.trace.shape == (taken + 1, 50)


def test_it_is_refused_where_it_cannot_apply():
    model, auto = tiny(), {"gen_length": "auto"}
    for cause, call in {
        "Router": lambda: Router(model, Prompt([1]), **auto),
        "one length": lambda: calibrate(model, ["a"], EXAMPLES, coverage=0.5, **auto),
        "ranks of a group": lambda: route(model, "a", group=object(), **auto),
        "ban_eos": lambda: route(model, "a", sampler=Sampler(ban_eos=True), **auto),
        "where an answer ends": lambda: route(Model(mask_id=0), Prompt([1]), **auto),
        "integer or": lambda: route(model, "a", gen_length="Auto"),
    }.items():
        with pytest.raises(ValueError, match=cause):
            call()


def test_lm_eval_starts_from_the_outputs_in_its_context():
    from dllm_fast.harness import RoutedLM

    model, seen = sevens(7)
    request = SimpleNamespace(args=("Question: a\nAnswer:7\n\nQuestion: b\nAnswer:", {}))
    lm = RoutedLM(model, gen_length="auto", steps=1)
    assert lm.generate_until([request], disable_tqdm=True) == ["7" * 7]
    assert seen[0] < 8
    assert tried(seen) == [seen[0], 2 * seen[0]]


def test_the_command_finds_lengths_and_a_run_of_them_reads_back(cli, tmp_path, monkeypatch):
    model = sevens(6)[0]
    monkeypatch.setattr("dllm_fast.cli.options.ModelOptions.load", lambda _: model)
    flags = ["--model", FIXTURES / "tiny-llada", "--gen-length", "auto"]
    flags += ["--examples", jsonl(tmp_path / "e.jsonl", [{"input": "a", "output": "7"}])]
    assert json.loads(cli("route", "q", "--json", *flags))["gen_length"] == 10

    data = jsonl(tmp_path / "d.jsonl", [{"input": q, "output": "777777"} for q in "bc"])
    cli("route", "--queries", data, "--out", tmp_path / "out.jsonl", *flags)
    assert json.loads((tmp_path / "out.jsonl").read_text().splitlines()[0])["gen_length"] == 10
    for _ in range(2):  # the second resumes
        cli("eval", "custom", "--data", data, "--out", tmp_path / "run", *flags)
    run = read_run(tmp_path / "run")
    assert [h.total for h in run.histories(run.scored[0]).values()] == [11, 11]
    assert run.like()["gen_length"] == "auto"
    assert json.loads(cli("report", tmp_path / "run", "--json"))["gen_length"] == "auto"
    cli("calibrate", "--run", tmp_path / "run", "--coverage=0.5", error="one length")
