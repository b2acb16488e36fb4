"""`--schema` and `--regex`, on the commands and in stored runs."""

import io
import json
import re

import pytest

from dllm_fast import route
from dllm_fast.decoding.scores import SCORES
from dllm_fast.evaluation import read_run
from dllm_fast.evaluation.metrics import routed
from dllm_fast.formats.answers import AnswerFile
from tests.support import MODEL, jsonl, tiny

pytestmark = pytest.mark.filterwarnings("ignore::dllm_fast.decoding.shapes.Mismatch")

SCHEMA = {"type": "integer", "minimum": 10, "maximum": 99}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_route_prints_the_parsed_value(cli, tmp_path, encoding):
    (schema := tmp_path / "schema.json").write_text(json.dumps(SCHEMA), encoding)
    result = json.loads(cli("route", "q", *MODEL, "--schema", schema, "--json"))
    assert result["parsed"] == int(result["text"]) in range(10, 100)


def test_a_rows_own_column_does_not_hide_the_parsed_value(cli, tmp_path):
    queries = jsonl(tmp_path / "queries.jsonl", [{"input": "q", "parsed": "mine"}])
    schema = jsonl(tmp_path / "schema.json", [SCHEMA])
    line = json.loads(cli("route", "--queries", queries, *MODEL, "--schema", schema))
    assert line["parsed"] == int(line["text"])
    assert "mine" in line.values()


@pytest.mark.parametrize(
    ("content", "error"),
    [
        ("{'type': 1}", "schema.json is not JSON"),
        ("null", "must be a JSON object"),
        ('{"type": "str"}', "schema at #/type is not valid"),
        (None, "schema.json"),
    ],
)
def test_a_bad_schema_is_refused_before_the_model_is_loaded(cli, tmp_path, content, error):
    if content:
        (tmp_path / "schema.json").write_text(content)
    cli("route", "q", "--model", tmp_path, "--schema", tmp_path / "schema.json", error=error)


def test_route_tells_of_an_answer_that_fails_the_schema(cli, tmp_path):
    """The grammar forces 7, which only the validator knows to be wrong."""
    schema = {"const": 7, "not": {"type": "integer"}}
    flags = [*MODEL, "--schema", jsonl(tmp_path / "schema.json", [schema])]
    cause = "doesn't match the schema: at $: 7 should not be valid under {'type': 'integer'}"
    printed = cli("route", "q", *flags)
    assert ("[invalid]" in printed, cause in printed) == (True, True)

    flags += ["--queries", jsonl(tmp_path / "queries.jsonl", [{"input": "q", "parse_error": 0}])]
    line = json.loads(cli("route", *flags))
    assert (line["parse_error"] in cause, "parsed" in line) == (True, False)
    cli("route", *flags, "--out", tmp_path / "out.jsonl", error="1 of the queries failed")
    row = json.loads((tmp_path / "out.jsonl").read_text())
    assert (row["answer"], cause in row["error"]) == ("7", True)


def test_each_reply_of_a_chat_matches(cli, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("one\ntwo\n"))
    assert re.fullmatch("([a-f]{3}\n){2}", cli("chat", *MODEL, "--regex", "[a-f]{3}"))


def test_a_run_scores_and_picks_as_route_does(cli, tmp_path):
    schema = {"enum": ["a", "bcdfgq", "cdfgqx", "d", "f", "gqxzjk"]}
    flags = ["--schema", jsonl(tmp_path / "schema.json", [schema]), "--steps=3", *MODEL]
    flags += ["--limit=6", "--shots=2", "--out", tmp_path / "run"]
    cli("eval", "cipher", *flags)
    cli("eval", "cipher", *flags[2:], error="schema")

    run = read_run(tmp_path / "run", {"Shortest": lambda p: -len(p.parsed or "")})
    reasons = [[p["finish_reason"] for p in record["placements"]] for record in run.records]
    assert any(len(set(own)) > 1 for own in reasons)
    for record, own in zip(run.records, reasons, strict=True):
        for position in (record["position"], run.added_scores["Shortest"].picks[record["id"]]):
            assert own[position] == "eos" or "eos" not in own
        for name, score in SCORES.items():
            stored = [placement[f"{name}_confidence"] for placement in record["placements"]]
            replayed = [1 - score.shortfall(h) for h in run.histories(record).values()]
            assert replayed == pytest.approx(stored)
    picks = routed(run)["Auto-ICL"].picks
    assert picks == [record["position"] for record in run.records]
    like = run.like() | {"positions": None, "score": "average", "vote": None}
    assert route(tiny(), run.records[0]["input"], **like).position == picks[0]


@pytest.mark.parametrize("command", ["eval", "route"])
def test_a_schema_with_its_keys_in_another_order_is_not_resumed(
    cli, tmp_path, monkeypatch, command
):
    data = jsonl(tmp_path / "d.jsonl", [{"input": x, "output": "{}"} for x in "ab"])
    flags = ["custom", "--data", data, "--shots=0", "--out", tmp_path / "run"]
    if command == "route":  # the journal stays, as if the command had been killed
        flags = ["--queries", data, "--out", tmp_path / "out.csv"]
        monkeypatch.setattr(AnswerFile, "_remove_spent_journal", lambda self: None)
    for keys, error in (("ab", None), ("ab", None), ("ba", "schema")):
        schema = {"type": "object", "properties": dict.fromkeys(keys, SCHEMA), "required": ["a"]}
        path = jsonl(tmp_path / "s.json", [schema])
        cli(command, *flags, *MODEL, "--schema", path, error=error)
