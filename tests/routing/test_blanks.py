"""Several blanks, decoded as one answer."""

import csv
import dataclasses
import json
import re
import warnings

import pytest
import torch

from dllm_fast import Engine, Prompt, Router, Sampler, calibrate, decode, load, route, route_many
from dllm_fast.analysis.page import _prompt
from dllm_fast.evaluation import evaluate, read_run
from dllm_fast.models.tokens import encode
from tests.scripted import saying, watched
from tests.support import FIXTURES, jsonl, text_of, tiny

WORDING = {"template": "Q: {input}\nWhy: {why}\nA: {answer}", "blanks": {"why": 5, "answer": 3}}
EXAMPLES = [
    {"input": "1+1", "why": "one more", "answer": "two"},
    {"answer": "four", "why": "twice", "input": "2+2"},
]


def writing(*blanks):
    """A model that writes each (text, length), padded with EOS."""
    model, tokens = tiny(), []
    for text, length in blanks:
        tokens += [*encode(model.tokenizer, text), *model.eos_ids[:1] * length][:length]
    return saying(model, tokens)


def test_the_fixed_text_travels_with_the_query_and_braces_in_users_text_stay():
    model, passes = watched(tiny())
    route(model, "{why}?", EXAMPLES, steps=1, **WORDING)
    asked = "Q: {why}?\nWhy:_____\nA:___"
    shown = ["Q: 1+1\nWhy: one more\nA: two", "Q: 2+2\nWhy: twice\nA: four"]
    opening = text_of(model, model.opening_ids)
    wanted = [opening + "\n\n".join([*shown[:p], asked, *shown[p:]]) for p in range(3)]
    assert [text_of(model, row) for row in passes[0]] == wanted


def test_it_is_the_plain_greedy_decode_of_the_masks_and_scores_nothing_else(family):
    model = dataclasses.replace(tiny(family), family="llada")  # for a token a step
    placement = decode(model, "3+3", EXAMPLES, 1, **WORDING)
    row = torch.tensor([placement.input_ids])
    at, trace = (row[0] == model.mask_id).nonzero().T, []
    for step in range(9):
        p = model.forward(row, at)[0].double().softmax(-1)
        trace.append(p.max(-1).values)
        p[:, model.mask_id] = 0
        if step < 8:
            best = (p.max(-1).values * (row[0, at[0]] == model.mask_id)).argmax()
            row[0, at[0, best]] = p[best].argmax()
    assert placement.tokens == row[0, at[0]].tolist()
    assert placement.average_confidence == pytest.approx(torch.stack(trace).mean().item(), abs=1e-5)


@pytest.mark.parametrize(
    "sampler",
    [
        Sampler(cache="examples"),
        Sampler(cache="block", block_length=3),
        Sampler(cache="nested", block_length=3, guidance=0.5),
    ],
)
def test_a_window_spans_the_fixed_text_between_its_positions(family, sampler):
    """With one layer a key depends on its own token alone, so a cache changes no decode."""
    model = load(FIXTURES / f"tiny-{family}", "cpu")
    net, exact = model.forward, dataclasses.replace(sampler, cache=None)
    net.blocks, net.shape = net.blocks[:1], dataclasses.replace(net.shape, layers=1)
    found = [route(model, "3+3", EXAMPLES, sampler=s, **WORDING) for s in (sampler, exact)]
    cached, plain = ([(p.tokens, p.unmask_step) for p in r.placements] for r in found)
    assert cached == plain


def test_every_call_and_search_gives_the_same_fields():
    model = tiny()
    wanted = route(model, "3+3", EXAMPLES, **WORDING)
    assert list(wanted.fields) == ["why", "answer"]
    backwards = WORDING | {"blanks": {"answer": 3, "why": 5}}
    assert route(model, "3+3", EXAMPLES, search="best_first", **backwards).fields == wanted.fields
    assert list(route_many(model, ["3+3"], iter(EXAMPLES), **WORDING)) == [wanted]
    with Engine(model) as engine:
        assert engine.submit("3+3", EXAMPLES, **WORDING).result() == wanted
    router = Router(model, Prompt.from_text(model, "3+3", EXAMPLES, **WORDING))
    while not router.done:
        router.advance(model.forward(router.input_ids, router.answer_positions))
    assert router.result().fields == wanted.fields
    race = calibrate(model, ["3+3"], EXAMPLES, coverage=0.5, **WORDING)
    assert route(model, "3+3", EXAMPLES, search=race, **WORDING).fields == wanted.fields


@pytest.mark.parametrize(
    ("why", "answer", "stop", "fields", "reason"),
    [
        ("12", "3", None, ("12", "3"), "eos"),
        ("12\nA:4", "3\n\nQ:5", None, ("12", "3"), "stop"),
        ("1" * 9, "3", None, ("1" * 9, "3"), "length"),
        ("", "3", None, ("", "3"), "eos"),
        ("102", "304", "0", ("1", "3"), "stop"),
    ],
)
def test_each_blank_is_cut_at_its_own_end(why, answer, stop, fields, reason):
    wording = WORDING | {"blanks": {"why": 9, "answer": 9}, "stop": stop}
    result = route(writing((why, 9), (answer, 9)), "q", EXAMPLES, steps=1, **wording)
    assert result.fields == result.to_dict()["fields"] == {"why": fields[0], "answer": fields[1]}
    assert result.text == "{}\nA: {}".format(*fields).strip()
    assert result.winner.answer_length == len("".join(fields))
    assert result.winner.finish_reason == reason


def test_the_answers_confidence_counts_each_blanks_own_tokens():
    model = writing(("12", 5), ("3", 3))
    logits = model.forward(torch.zeros(1, 1), None) * torch.linspace(0.5, 1, 8)[:, None]
    model = dataclasses.replace(model, forward=lambda ids, _: logits)
    wanted = logits[0].double().softmax(-1).max(-1).values[[0, 1, 5]].mean().item()
    assert decode(model, "q", **WORDING).scores["answer"] == pytest.approx(wanted)


def test_an_early_stop_waits_for_every_blank_and_a_watcher_sees_them_all():
    texts, sampler = [], Sampler(stop_early=True, order="left")
    model, watch = writing(("12", 5), ("3", 3)), lambda _, text: texts.append(text)
    placement = decode(model, "q", sampler=sampler, on_pass=watch, **WORDING)
    assert placement.unmask_step == [0, 1, 2, 3, 4, 5, 6, -1]
    assert placement.fields == {"why": "12", "answer": "3"}
    assert (texts[0], texts[-1]) == ("1░░░░\nA: ░░░", "12\nA: 3")


def test_a_notebook_shades_the_blanks_and_not_the_text_between():
    page = decode(writing(("1\nA:4", 5), ("3", 3)), "q", **WORDING)._repr_html_()
    assert re.sub("<span[^>]*>(.)</span>", r"[\1]", page).count("\n[1]\nA:[3]</pre>") == 1


def test_a_vote_reads_the_last_blank():
    read = []
    route(writing(("12", 5), ("3", 3)), "q", EXAMPLES, steps=1, vote=read.append, **WORDING)
    assert read == ["3"] * 3


def test_a_form_is_filled_with_no_query_and_no_examples():
    model, passes = watched(writing(("12", 3), ('3"}4', 5)))
    form = '{"a": {a}, "b": "{b}"}'
    assert route(model, "", template=form, blanks={"a": 3, "b": 5}).fields == {"a": "12", "b": "3"}
    assert '{"a":___, "b": "_____"}' in text_of(model, passes[0][0])


def test_one_blank_is_the_usual_answer():
    usual, named = (
        route(tiny(), "q", [("1", "a")], **options).winner
        for options in ({"gen_length": 4}, {"blanks": {"output": 4}})
    )
    assert named == dataclasses.replace(usual, fields={"output": usual.text})


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"blanks": {"why": 2, "answer": 2, "who": 2}}, "{who} once, not 0 times"),
        ({"template": "{input}{why}{answer}{why}"}, "{why} once, not 2 times"),
        ({"examples": [{"input": "a", "answer": "b"}]}, "example 0 lacks the blank 'why'"),
        ({"examples": [("a", "b")]}, r"\(input, why, answer\)"),
        ({"blanks": {"why": 0, "answer": 2}}, "length of the blank 'why'"),
        ({"blanks": {"why": 4096, "answer": 2}}, "length of all blanks"),
        ({"blanks": {"input": 2}}, "other than 'input'"),
        ({"blanks": ["why"]}, "names their lengths"),
        ({"template": "{input}{why}{answer}{output}"}, "'output' a length"),
        ({"template": "{why}{answer}"}, "no {input} to hold the query"),
        ({"gen_length": "auto"}, "blanks set the length, at 8"),
        ({"gen_length": 9}, "blanks set the length, at 8"),
        ({"chat": True}, "chat=True"),
        ({"choices": ["a", "b"]}, "choices"),
    ],
)
def test_what_does_not_fit_is_refused_by_name(changes, cause):
    with pytest.raises(ValueError, match=cause):
        route(tiny(), "q", **{"examples": EXAMPLES} | WORDING | changes)


def test_a_query_that_spells_the_mask_is_text_and_is_told_of_blanks():
    model = tiny()
    with pytest.warns(UserWarning, match="blanks="):
        prompt = Prompt.from_text(model, f"a {model.tokenizer.decode([model.mask_id])} b")
    assert model.mask_id not in prompt.query
    with warnings.catch_warnings(action="error"):
        Prompt.from_text(model, "a mask")


@pytest.fixture
def flags(monkeypatch):
    """Of a command whose model writes why=12 and answer=3."""
    model = writing(("12", 5), ("3", 3))
    monkeypatch.setattr("dllm_fast.cli.options.ModelOptions.load", lambda _: model)
    blanks = ["--blank", "answer=3", "--blank", "why=5", "--template", WORDING["template"]]
    return ["--model", FIXTURES / "tiny-llada", "--steps=1", *blanks]


def test_the_command_reads_a_column_for_each_blank_and_writes_one(cli, flags, tmp_path):
    shown, out = tmp_path / "shown.csv", tmp_path / "out.csv"
    shown.write_text("Answer,input,why\ntwo,1+1,one more\n")
    result = json.loads(cli("route", "q", "--json", "--examples", shown, *flags))
    assert "Why: one more\nA: two" in text_of(tiny(), result["placements"][0]["input_ids"])

    rows = jsonl(tmp_path / "q.jsonl", [{"input": "a"}, {"input": "b", "examples": EXAMPLES}])
    cli("route", "--queries", rows, "--out", out, "--examples", shown, *flags)
    written = csv.DictReader(out.read_text("utf-8-sig").splitlines())
    assert [(r["why"], r["answer"], r["position"]) for r in written] == [
        ("12", "3", "1"),
        ("12", "3", "2"),
    ]
    assert cli("route", *flags, "--template", "{why}+{answer}").startswith("why: 12\nanswer: 3\n")

    shown.write_text("input,answer\n1+1,two\n")
    cli("route", "q", "--examples", shown, *flags, error="'why'")
    cli("route", "q", *flags, "--blank", "why=2", error="'why' twice")
    cli("route", "q", *flags, "--blank", "who", error="such as why=48")


def test_eval_grades_one_field_and_its_run_keeps_them_all(cli, flags, tmp_path):
    rows = [{"input": x, "why": "12", "answer": y} for x, y in ("a3", "b4")]
    data = ["--data", jsonl(tmp_path / "data.jsonl", rows)]
    data += ["--examples", jsonl(tmp_path / "shown.jsonl", EXAMPLES)]
    for name, more, right in (("last", [], [True, False]), ("why", ["--field=why"], [True, True])):
        cli("eval", "custom", "--out", tmp_path / name, *data, *flags, *more)
        run = read_run(tmp_path / name, scores={"mine": lambda p: len(p.fields["why"])})
        assert [record["placements"][0]["correct"] for record in run.scored] == right
        assert run.scored[0]["placements"][0]["fields"] == {"why": "12", "answer": "3"}
    assert cli("route", "q", "--like", tmp_path / "why").startswith("why: 12\nanswer: 3\n")
    cli("eval", "custom", "--out", tmp_path / "why", *data, *flags, error="with field 'why'")
    cli("eval", "custom", "--out", tmp_path / "x", *data, *flags, "--field=who", error="'who'")


def test_only_the_rows_that_are_shown_need_every_blank(tmp_path):
    model, data = writing(("12", 5), ("3", 3)), [{"input": x, "answer": 3} for x in "ab"]
    run = evaluate(model, data=data, pool=EXAMPLES, shots=1, out=tmp_path / "a", **WORDING)
    assert run.manifest["examples"][0] in (["1+1", "one more", "two"], ["2+2", "twice", "four"])
    assert _prompt(run, 0)[0] == (True, "Q: [query]\nWhy: [why]\nA: [answer]\n\n")
    with pytest.raises(ValueError, match="is an example, and lacks 'why'"):
        evaluate(model, data=data, shots=1, out=tmp_path / "b", **WORDING)
