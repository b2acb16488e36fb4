"""`fast=True`: what it chooses, what wins over it, and what keeps its choices."""

import dataclasses
import json
import pickle
import re
from types import SimpleNamespace

import pytest

import dllm_fast
from dllm_fast import Beam, Engine, Prompt, Sampler, decode, log_likelihood, route, route_many
from dllm_fast.declare import values_of
from dllm_fast.diagnostics.speedups import EXACT, STATIC, Speedup, advised
from dllm_fast.evaluation import evaluate, read_run
from dllm_fast.formats.answers import AnswerFile
from dllm_fast.routing import fast
from dllm_fast.routing.options import Options
from dllm_fast.routing.resolve import resolve
from dllm_fast.search.searches import Exhaustive
from tests.scripted import watched
from tests.support import MODEL, ROOT, tiny

CIPHER = [("DECADEBF", "EBADEBFC"), ("FACEBEAD", "CDABFBDE"), ("CAFEFADE", "ADCBCDEB")]
WORDING = dict(instruction="Replace each letter as the examples do.", chat=True)
SHORT, LONG = [("a", "7")] * 2, [("a", "7" * 80)] * 2
PUBLISHED = dict(block_length=32, threshold=0.9, stop_early=True, cache="nested")
EARLY, LATE = Beam(1, 1 / 16), Beam(1, 1 / 2)


def test_the_readmes_cipher_takes_few_rows_and_its_settings_give_it_again():
    model = dllm_fast.load("pocket")
    result = route(model, "BADCAFED", CIPHER, fast=True, **WORDING)
    assert result.text == "FDEADCBE"
    assert result.forward_passes <= 30
    again = route(model, "BADCAFED", CIPHER, **result.settings, **WORDING)
    assert [p.trace.tolist() for p in again.placements] == [
        p.trace.tolist() for p in result.placements
    ]
    assert (again.settings, "settings" in again.to_dict()) == ({}, False)
    assert json.loads(json.dumps(result.to_dict()))["settings"]["search"]["name"] == "beam"
    assert list(route_many(model, ["BADCAFED"], CIPHER, fast=True, **WORDING)) == [again]
    with Engine(model) as engine:
        assert engine.submit("BADCAFED", CIPHER, fast=True, **WORDING).result() == again
    static = decode(model, "BADCAFED", CIPHER, fast=True, **WORDING)
    assert decode(model, "BADCAFED", CIPHER, **static.settings, **WORDING) == static


def masked_lm():
    return dataclasses.replace(tiny(), closing_ids=(3,))


def with_(**fields):
    return dict(sampler=Sampler(**fields))


def adapted():
    return watched(tiny())[0]


SHARED, EVERY = dict(share_examples=True, cache="examples"), Exhaustive()
BRIEF, LENGTHY = SHARED | dict(threshold=0.99), SHARED | PUBLISHED
UNSCHEDULED = dict(threshold=None, block_length=None, ban_eos=True)


@pytest.mark.parametrize(
    ("model", "examples", "given", "sampler", "search", "limit"),
    [
        (tiny, SHORT, {}, BRIEF, LATE, 256),
        (tiny, LONG, {}, LENGTHY, EARLY, 256),
        (tiny, LONG, dict(gen_length=40), BRIEF, LATE, 40),
        (tiny, [], dict(gen_length=3000), PUBLISHED, EVERY, 3000),
        (tiny, [], dict(instruction="7" * 70), LENGTHY, EVERY, 256),
        # What can't apply is left out.
        (adapted, LONG, {}, PUBLISHED | dict(cache=None), EARLY, 256),
        (masked_lm, LONG, {}, BRIEF, LATE, None),
        (tiny, SHORT, dict(choices=["7", "8"]), SHARED, EVERY, None),
        (adapted, SHORT, dict(choices=["7", "8"]), {}, EVERY, None),
        (tiny, SHORT, dict(template="{input}{x}", blanks={"x": 99}), BRIEF, LATE, None),
        (tiny, SHORT, dict(vote="text"), BRIEF, EVERY, 256),
        # What the user gives wins, even a default.
        (tiny, SHORT, dict(search="exhaustive", steps=4), SHARED, EVERY, 256),
        (tiny, LONG, with_(cache="block"), PUBLISHED | dict(cache="block"), EARLY, 256),
        (tiny, LONG, with_(share_examples=True), LENGTHY, EARLY, 256),
        (tiny, SHORT, with_(cache=None, threshold=None), {}, LATE, 256),
        (
            tiny,
            SHORT,
            with_(share_examples=False),
            dict(cache="examples", threshold=0.99),
            LATE,
            256,
        ),
        (tiny, LONG, with_(ban_eos=True) | dict(steps=2), LENGTHY | UNSCHEDULED, EARLY, None),
    ],
)
def test_what_it_chooses(model, examples, given, sampler, search, limit):
    """`limit` is that of an automatic length, or None for a fixed one."""
    plan = resolve(model(), "q", examples, Options.read(fast=True, **given))
    assert values_of(plan.sampler, Sampler) == values_of(Sampler(**sampler), Sampler)
    assert plan.search == search
    assert (plan.automatic and plan.automatic.limit) == limit


@pytest.mark.parametrize(("positions", "blocks"), [(64, None), (65, 32)])
def test_an_answer_is_long_from_65_positions_on(positions, blocks):
    """Either the cap or the examples can keep an answer short."""
    capped = resolve(tiny(), "q", LONG, Options(fast=True, gen_length=positions))
    shown = resolve(tiny(), Prompt([1], [[2] * positions]), (), Options(fast=True))
    assert capped.sampler.block_length == shown.sampler.block_length == blocks


def test_a_prompts_examples_say_whether_its_answer_is_long():
    def blocks(prompt):
        return resolve(tiny(), prompt, (), Options.read(fast=True)).sampler.block_length

    worded = (Prompt.from_text(tiny(), "q", [("7" * 99, y)]) for y in ("7", "7" * 80))
    bare = (Prompt([1], [[2] * length]) for length in (9, 80))
    assert [blocks(prompt) for prompt in (*worded, *bare)] == [None, 32, None, 32]
    with pytest.raises(ValueError, match="positions must be a non-empty list"):
        route(tiny(), "q", fast=True, positions=-1)


def test_a_run_with_no_answer_yet_hands_nothing_on_and_a_fixed_length_stays_fixed(tmp_path):
    options = dict(limit=1, shots=1, gen_length=2, fast=True, out=tmp_path)
    evaluate(tiny(), "cipher", sampler=Sampler(threshold=0.1), **options)
    for path in tmp_path.glob("records*"):
        path.write_text("")
    run = evaluate(tiny(), "cipher", sampler=Sampler(ban_eos=True), **options)
    assert run.settings["sampler"]["threshold"] == 0.99
    assert (run.like()["gen_length"], run.like()["fast"]) == (2, False)


def test_an_answer_file_resumes_only_under_the_same_choices(cli, tmp_path, monkeypatch):
    (tmp_path / "q.txt").write_text("a\nb\n")
    flags = [
        "route",
        "--queries",
        tmp_path / "q.txt",
        "--out",
        tmp_path / "a.csv",
        "--fast",
        *MODEL,
    ]
    write, rows = AnswerFile.write, []

    def once(*arguments):
        if rows:
            raise OSError("the disk is full")
        rows.append(write(*arguments))

    with monkeypatch.context() as patch:
        patch.setattr(AnswerFile, "write", once)
        cli(*flags, error="the disk is full")
    with monkeypatch.context() as patch:
        patch.setattr(fast, "RULE", [])
        cli(*flags, error="differs in its")
    cli(*flags, "--no-stop-early")
    assert len((tmp_path / "a.csv").read_text().splitlines()) >= 3


def test_a_given_default_survives_a_copy_and_a_change_of_another_field():
    sampler = pickle.loads(pickle.dumps(dataclasses.replace(Sampler(threshold=None), seed=1)))
    resolved = resolve(tiny(), "q", SHORT, Options(fast=True, sampler=sampler)).sampler
    assert (resolved.threshold, resolved.share_examples, resolved.seed) == (None, True, 1)


def test_likelihoods_share_where_the_model_can():
    from dllm_fast.harness import RoutedLM

    def found(model, **options):
        return log_likelihood(model, "q", "7", SHORT, 1, **options)

    exact, shared = found(tiny()), found(tiny(), share_examples=True)
    assert found(tiny(), fast=True) == shared != exact
    assert found(tiny(), fast=True, share_examples=False) == exact
    assert found(adapted(), fast=True) == pytest.approx(exact)

    context = "Question: a\nAnswer: 7\n\nQuestion: b\nAnswer:"
    asked = [SimpleNamespace(args=(context, text)) for text in (" 7", " 8")]
    exact, shared, chosen = (
        RoutedLM(tiny(), **options).loglikelihood(asked, disable_tqdm=True)
        for options in ({}, dict(share_examples=True), dict(fast=True))
    )
    assert chosen == shared != exact


def test_a_calibration_made_with_it_routes_with_it():
    options = dict(gen_length=4, fast=True)
    calibration = dllm_fast.calibrate(tiny(), ["a", "b"], SHORT, coverage=0.5, **options)
    result = route(tiny(), Prompt.from_text(tiny(), "c", SHORT), search=calibration, **options)
    assert result.settings["sampler"] == calibration.conditions.sampler != Sampler()


def test_a_run_keeps_its_choices_when_the_rule_changes(cli, tmp_path, monkeypatch):
    model = dllm_fast.load("pocket")
    cli("eval", "cipher", "--model=pocket", "--fast", "--limit=2", "--out", tmp_path)
    first = read_run(tmp_path)
    assert first.settings["sampler"]["threshold"] == 0.99
    monkeypatch.setattr(fast, "RULE", [(lambda case: True, dict(threshold=0.5, block_length=2))])
    run = evaluate(model, "cipher", limit=3, fast=True, sampler=Sampler(seed=0), out=tmp_path)
    assert (len(run.scored), run.settings) == (3, first.settings | {"limit": 3})
    record = run.records[0]
    result = route(model, record["input"], **run.like() | {"positions": None})
    assert (result.position, result.settings["sampler"].threshold) == (record["position"], 0.99)
    with pytest.raises(ValueError, match="holds a run with threshold"):
        evaluate(
            model, "cipher", limit=3, fast=True, sampler=Sampler(seed=0, threshold=1), out=tmp_path
        )


def test_the_advice_is_the_fastest_setting_that_agrees_often_enough():
    rows = {EXACT: (5, 1), STATIC: (1, 0.6), "--a": (0.5, 0.8), "--b": (2, 0.95), "--c": (6, 1)}
    timed = [Speedup(name, seconds, seconds, same) for name, (seconds, same) in rows.items()]
    assert [advised(timed, share).setting for share in (0.5, 0.9)] == ["--a", "--b"]
    assert advised(timed, 0.99) is None
    assert advised(timed[:2], 0.5).setting == "--positions=-1"


def test_the_commands_advice_is_flags_that_it_takes(cli, tmp_path):
    (tmp_path / "q.txt").write_text("BADCAFED\n")
    flags = ["--model=pocket", "--examples", ROOT / "examples/cipher.csv", "--gen-length=12"]
    flags += ["--shots=2", "--chat", "--instruction", WORDING["instruction"]]
    out = cli(
        "calibrate", "--queries", tmp_path / "q.txt", "--coverage=0.5", "--speedups=1", *flags
    )
    advice = re.search(r"Advice: (--.*)\n.* 100% of 1 queries \(95% interval 21% to 100%\)", out)
    texts = (cli("route", "BADCAFED", *flags, *more).split()[0] for more in ([], advice[1].split()))
    assert len(set(texts)) == 1
    assert "--fast" in out
    assert "--search race" in out


@pytest.mark.parametrize("command", ["route", "eval", "chat", "serve"])
def test_help_opens_with_about_a_dozen_flags(cli, command):
    first = cli(command, "--help").split("\nOptions:\n")[1].split("\n\n")[0]
    flags = re.findall(r"^  (--[\w-]+)", first, re.MULTILINE)
    assert "--fast" in flags
    assert len(flags) <= 13
