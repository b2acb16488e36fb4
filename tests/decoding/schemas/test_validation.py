"""The validator checks what the grammar leaves, and an answer that fails it loses."""

import dataclasses
import json
import pickle
import types

import pytest

from dllm_fast import Beam, Race, route
from dllm_fast.decoding import grammar as grammar_module
from dllm_fast.decoding.schemas import validation
from dllm_fast.engine.budget import Budget
from dllm_fast.engine.core import EngineCore
from dllm_fast.evaluation import evaluate, read_run
from dllm_fast.routing.options import Options
from dllm_fast.routing.programs import decode_one, routing
from dllm_fast.routing.resolve import resolve
from dllm_fast.search import get_search
from dllm_fast.search.replay import Replay
from tests.decoding.schemas.support import TEXT, WHOLE, answer, grammar, record
from tests.scripted import wishing
from tests.support import tiny

AB = {"properties": {"a": WHOLE, "b": WHOLE}}
SET = {"type": "array", "uniqueItems": True}
CONDITIONAL = AB | {"if": {"required": ["a"]}, "then": {"required": ["b"]}}
KEY_PATTERNS = {"patternProperties": {"^(?!x)": WHOLE}, "additionalProperties": False}


@pytest.mark.parametrize(
    ("schema", "good", "bad", "cause"),
    [
        (SET, "[1, true]", '[{"a": 1}, {"a": 1.0}]', r"at $: [{'a': 1}, {'a': 1.0}] has an item"),
        (record(a={"not": WHOLE}), '{"a": 1.5}', '{"a": 1}', "at $.a: 1 should not be valid"),
        ({"oneOf": [WHOLE, {"type": "number"}]}, "1.5", "1", "is valid under each of"),
        (CONDITIONAL, '{"b": 1}', '{"a": 1}', "'b' is a required property"),
        (AB | {"dependencies": {"a": ["b"]}}, '{"b": 1}', '{"a": 1}', "'b' is a dependency"),
        ({"contains": TEXT}, '[1, "a"]', "[1]", "does not contain"),
        (TEXT | {"pattern": "^(?!-)[a-z-]+$"}, '"a-"', '"-a"', "does not match"),
        (TEXT | {"pattern": r"^(.)\1$"}, '"aa"', '"ab"', "does not match"),
        (TEXT | {"pattern": r"^\p{Lu}$"}, '"É"', '"é"', "does not match"),
        (KEY_PATTERNS, '{"a": 1}', '{"x": 1}', "'x' does not match any of the regexes"),
        ({"multipleOf": 0.00001}, "19.99", "0.000015", "is not a multiple of"),
        ({"type": "number"}, "1e300", "1e999", "no finite number"),
    ],
    ids=range(12),
)
def test_an_answer_that_fails_the_schema_has_no_parsed_and_says_why(schema, good, bad, cause):
    passed, failed = answer(schema, good), answer(schema, bad)
    assert (passed.parsed, passed.parse_error) == (json.loads(good), None)
    assert (failed.text, failed.finish_reason, failed.parsed) == (bad, "eos", None)
    assert cause in failed.parse_error
    assert failed.to_dict().keys() ^ passed.to_dict().keys() == {"parsed", "parse_error"}


def test_null_is_a_value_and_an_answer_that_is_cut_off_has_none():
    assert answer({"type": "null"}, "null").to_dict()["parsed"] is None
    assert "ran out of masks" in answer(TEXT, '"abcdefgh"', gen_length=4).parse_error


def doubling(levels):
    """Checking a value that fails takes 2^levels steps."""
    steps = {i: {"anyOf": [{"$ref": f"#/$defs/{i + 1}"}] * 2} for i in range(levels)}
    return {"$ref": "#/$defs/0", "$defs": steps | {levels: {"not": TEXT}}}


DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}
RUNAWAY, ALMOST = "^(a|aa)+$", "a" * 80 + "!"


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"pattern": RUNAWAY}, ALMOST),
        ({"patternProperties": {RUNAWAY: {}}, "additionalProperties": False}, {ALMOST: 1}),
        ({"patternProperties": {RUNAWAY: {}}, "unevaluatedProperties": False}, {ALMOST: 1}),
        ({"items": DRAFT_7 | {"pattern": RUNAWAY}}, [ALMOST]),
        (doubling(60), "a"),
    ],
    ids=range(5),
)
def test_a_check_that_would_take_years_is_stopped(schema, value):
    with pytest.raises(ValueError, match="checking it against the schema took over"):
        grammar(schema).shape.parse(json.dumps(value))


@pytest.mark.parametrize("union", ["anyOf", "oneOf"])
def test_a_titled_enum_is_checked_without_a_step_for_each_of_its_texts(union, monkeypatch):
    titled = [{"const": f"c{i}", "title": f"Country {i}"} for i in range(250)]
    parse = grammar({"type": "array", "items": {union: titled}}).shape.parse
    steps = []
    monkeypatch.setattr(validation.Allowance, "spend", lambda *_: steps.append(1))
    assert parse(json.dumps(["c249"] * 80)) == ["c249"] * 80
    assert len(steps) < 80 * 10
    with pytest.raises(ValueError, match=r"at \$\[1\]: 'c250' is not valid"):
        parse('["c1", "c250"]')


def test_a_grammar_that_meets_a_limit_midway_leaves_the_rest_to_the_validator(monkeypatch):
    monkeypatch.setitem(grammar_module.LIMITS, "step_max_items", 60)
    wide = {"properties": {f"k{i}": WHOLE for i in range(200)}}
    schema = record(midway=TEXT, b=wide)
    begun = '{"midway": "", "b": {'  # the ? is refused, and the mask of 200 keys is too much
    assert answer(schema, begun + "?", begun + '"k7": 1}}').parsed["b"] == {"k7": 1}
    failed = answer(schema, begun + "?", begun + '"k8": "x"}}')
    assert "at $.b.k8: 'x' is not of type" in failed.parse_error


EXAMPLES = [("a", "[5]"), ("b", "[6]"), ("c", "[7]")]
SEARCHES = ["exhaustive", "best_first", Beam(1, 1 / 4), Beam(2, 1 / 2), Race(1e-5)]


def valid_only_in_first_place():
    """With the query first it says [1,2], and is less sure than it is of [1,1] elsewhere."""

    def is_first(row):
        return "[5]" in row.partition("?")[2]

    wish = wishing(tiny(), lambda row: ["[1,2]" if is_first(row) else "[1,1]"])

    def forward(ids, positions):
        logits = wish.forward(ids, positions)
        logits[[is_first(tiny().tokenizer.decode(row)) for row in ids]] /= 2
        return logits

    return dataclasses.replace(wish, forward=forward)


@pytest.mark.parametrize("search", SEARCHES, ids=str)
def test_an_invalid_answer_loses_under_every_search_live_and_in_a_replay(search):
    model, settings = valid_only_in_first_place(), dict(gen_length=6, schema=SET)
    result = route(model, "?", EXAMPLES, search=search, **settings)
    assert (result.position, result.parsed, result.parse_error) == (0, [1, 2], None)
    assert result.placements[3].average_confidence > result.winner.average_confidence

    histories = decode_one(resolve(model, "?", EXAMPLES, Options.read(**settings))).histories
    assert Replay(histories, "average").run(get_search(search)) == (0, result.forward_passes)


def test_failing_changes_no_score_and_loses_a_vote_too():
    model = valid_only_in_first_place()
    checked = route(model, "?", EXAMPLES, 6, schema=SET, vote="text")
    unchecked = route(model, "?", EXAMPLES, 6, schema={"type": "array"}, vote="text")
    assert (checked.text, unchecked.text) == ("[1,2]", "[1,1]")
    assert [p.scores for p in checked.placements] == [p.scores for p in unchecked.placements]


def test_a_result_tells_of_its_winners_failure_and_end():
    result = route(wishing(tiny(), "[1,1]"), "?", gen_length=8, schema=SET)
    told = pickle.loads(pickle.dumps(result)).to_dict()
    assert "parsed" not in told
    assert (told["parse_error"], told["finish_reason"]) == (result.parse_error, "eos")
    assert route(wishing(tiny(), "abc"), "?", gen_length=2).to_dict()["finish_reason"] == "length"


def test_a_stored_run_passes_over_an_invalid_answer(tmp_path):
    data, model = [("?", "[1,2]")], valid_only_in_first_place()
    evaluate(model, data=data, examples=EXAMPLES[:1], gen_length=6, schema=SET, out=tmp_path)
    seen = []
    run = read_run(tmp_path, {"Late": lambda p: seen.append(p.parsed) or p.position})
    accuracy = run.summary()["accuracy"]
    assert (accuracy["Vanilla"], accuracy["Auto-ICL"], accuracy["Late"]) == (0, 1, 1)
    assert [1, 1] not in seen
    assert "has an item twice" in run.records[0]["placements"][1]["parse_error"]


def test_a_request_whose_answers_are_slow_to_check_sits_out_its_next_turns(monkeypatch):
    """The engine's clock moves only in a check, by 0.1 s, which is twenty turns."""
    checks, real = [], validation.load_json
    monkeypatch.setattr(validation, "load_json", lambda text: checks.append(text) or real(text))
    clock = types.SimpleNamespace(perf_counter=lambda: 0.1 * len(checks))
    monkeypatch.setattr("dllm_fast.engine.core.time", clock)
    core = EngineCore(tiny(), Budget(4000, 4000))

    def add(*examples, **settings):
        options = Options.read(**settings)
        return core.add(routing(resolve(tiny(), "q", examples, options, check_examples=False)))

    heavy = add(*[("a", "1")] * 7, gen_length=4, schema={"const": 1})
    while not checks:
        core.step()
    short = add(gen_length=8)
    while not short.done:
        core.step()
    assert len(checks) == 1
    while not heavy.done:
        core.step()
    assert (len(checks), heavy.result().parsed) == (8, 1)
