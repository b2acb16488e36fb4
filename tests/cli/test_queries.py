"""`route --queries`, `--choices` and the live answer."""

import csv
import io
import json
import sys

import pytest

import dllm_fast
from dllm_fast import route
from dllm_fast.cli import progress, queries
from dllm_fast.cli.examples import check_examples_fit
from dllm_fast.evaluation import read_run
from dllm_fast.formats.rows import Record
from tests.commands import stop_after
from tests.formats.chats import chat
from tests.scripted import EXAMPLES, saying
from tests.support import MODEL, jsonl, text_of, tiny

OWN = [list(EXAMPLES[0]), {"Input": 1, "output": 2}]
ROWS = [
    {"ID": 7, "input": "a", "text": "mine", "examples": OWN},
    {"ID": 8, "input": ["no text"]},
    {"ID": 9, "input": "b", "price": 1.5, "answer": "=gold", "examples": None},
]


def test_rows_keep_their_columns_and_bring_their_examples(cli, tmp_path):
    out = cli("route", "--queries", jsonl(tmp_path / "q.jsonl", ROWS), *MODEL, error="1 of the")
    first, second, third = map(json.loads, out.splitlines())
    wanted = route(tiny(), "a", [EXAMPLES[0], ("1", "2")], 6)
    assert (first["ID"], first["row_text"], first["text"]) == (7, "mine", wanted.text)
    assert (len(first["placements"]), len(third["placements"]), third["price"]) == (3, 1, 1.5)
    assert second["ID"] == 8
    assert "q.jsonl, line 2: 'input' is a list" in second["error"]


@pytest.mark.parametrize(
    ("flags", "name"),
    [
        (["--gen-length", 1], "fields"),
        (["--template", "{input}{a}", "--blank", "a=1"], "row_fields"),
    ],
)
def test_a_column_is_renamed_only_for_a_key_of_ours_that_is_in_use(cli, tmp_path, flags, name):
    rows = [{"input": text, "fields": "mine", "gen_length": 99} for text in ("a", ["no text"])]
    file = jsonl(tmp_path / "q.jsonl", rows)
    out = cli("route", "--queries", file, *MODEL[:2], *flags, error="1 of the")
    lines = [json.loads(line) for line in out.splitlines()]
    assert [(line[name], line["gen_length"]) for line in lines] == [("mine", 99)] * 2


def test_a_table_holds_examples_as_json(cli, tmp_path):
    with (tmp_path / "q.csv").open("w", newline="") as file:
        csv.writer(file).writerows(
            [["input", "examples"], ["a", json.dumps(OWN)], ["b", ""], ["c", "x"]]
        )
    out = cli("route", "--queries", tmp_path / "q.csv", *MODEL, error="1 of the")
    lines = [json.loads(line) for line in out.splitlines()]
    assert [len(line.get("placements", ())) for line in lines] == [3, 1, 0]


@pytest.mark.parametrize("name", ["out.csv", "out.jsonl"])
def test_plain_answers_go_to_a_file_and_never_over_one(cli, tmp_path, name):
    command = ["route", "--queries", jsonl(tmp_path / "q.jsonl", ROWS), "--out", tmp_path / name]
    command += [*MODEL, "--choices", 'yes, "no, sir"']
    assert cli(*command, error="1 of the") == ""
    cli(*command, error="exists; remove it")
    with (tmp_path / name).open(encoding="utf-8-sig", newline="") as file:
        first, second, third = csv.DictReader(file) if "csv" in name else map(json.loads, file)
    wanted = route(tiny(), "b", choices=["yes", "no, sir"]).winner
    assert (third["routed_answer"], str(third["ID"])) == (wanted.text, "9")
    assert third["answer"] == "'" * ("csv" in name) + "=gold"  # no formula in a spreadsheet
    assert float(third["p(yes)"]) == pytest.approx(wanted.probabilities["yes"], abs=1e-4)
    assert (first["text"], first["finish_reason"], bool(second["error"])) == (
        "mine",
        "choice",
        True,
    )


def prompts(cli, *arguments, error=None):
    """Each row's error, or its prompt with the query last, as far as the masks."""
    lines = map(json.loads, cli("route", "--json", *MODEL, *arguments, error=error).splitlines())
    return [
        line.get("error") or text_of(tiny(), line["placements"][-1]["input_ids"]).split("_")[0]
        for line in lines
    ]


def test_a_templates_columns_come_from_each_row_and_its_examples(cli, tmp_path):
    (examples := tmp_path / "e.csv").write_text("input,Context,output\na,1,b\n")
    own = [{"input": "c", "context": 3, "output": "d"}]
    rows = [
        {"input": "p"},
        {"input": "q", "context": 2},
        {"input": "", "context": 4, "examples": own},
    ]
    flags = ["--template", "{context} {x} {input}={output}", "--examples", examples]
    queries = ["--queries", jsonl(tmp_path / "q.jsonl", rows)]
    lacking, *others = prompts(cli, *queries, *flags, error="1 of the")
    assert "line 1: no 'context' key" in lacking
    assert others == ["1 {x} a=b\n\n2 {x} q=", "3 {x} c=d\n\n4 {x} ="]
    assert prompts(cli, *queries, *flags[:2], error="1 of the")[:2] == [lacking, "2 {x} q="]
    cli("route", "q", *MODEL, *flags, error="{context} is a column of the examples")
    queries = ["--queries", jsonl(tmp_path / "c.jsonl", rows[1:]), "--coverage=0.5", "--json"]
    assert json.loads(cli("calibrate", *queries, *MODEL, *flags))["queries"] == 2


def test_system_messages_follow_the_instruction_once_each(cli, tmp_path):
    flags = ["--queries", jsonl(tmp_path / "q.jsonl", [chat("Add.", "p"), chat("Halve.", "q")])]
    flags += ["--examples", jsonl(tmp_path / "e.jsonl", [chat("Add.", "a", "b")]), "--template"]
    assert prompts(cli, *flags, "{input}={output}", "--instruction", "Go.") == [
        "Go.\n\nAdd.\n\na=b\n\np=",
        "Go.\n\nAdd.\n\nHalve.\n\na=b\n\nq=",
    ]
    assert prompts(cli, *flags, "{system}{input}={output}")[1] == "Add.a=b\n\nHalve.q="


def test_a_cut_or_empty_query_fails_its_own_row(cli, tmp_path):
    (file := tmp_path / "q.csv").write_text("id,input,\n1,a, b\n2,,\n3,c,\n")
    cut, empty, whole = prompts(cli, "--queries", file, error="2 of the")
    assert "line 2: 'input' may be cut" in cut
    assert "line 3: 'input' is empty" in empty
    assert whole == "Q: c\nA:"


def test_a_row_brings_its_own_choices_and_settings(cli, tmp_path):
    rows = [
        {"input": "a", "choices": [1, "no, sir"]},
        {"input": "a", "settings": '{"choices": null, "gen_length": 2, "temperature": 0.50}'},
        {"input": "a", "choices": "yes or no"},
    ]
    command = ["route", "--queries", jsonl(tmp_path / "q.jsonl", rows), *MODEL, "--choices=x,y"]
    cli(*command, "--out", out := tmp_path / "out.jsonl", error="1 of the")
    first, second, third = map(json.loads, out.read_text().splitlines())
    wanted = route(tiny(), "a", choices=["1", "no, sir"]).text
    assert (first["answer"], first["p(x)"]) == (wanted, None)
    sampler = dllm_fast.Sampler(temperature=0.5, seed=0)
    assert second["answer"] == route(tiny(), "a", gen_length=2, sampler=sampler).text
    assert "line 3: 'choices' is text, and no JSON" in third["error"]


@pytest.mark.parametrize("too_long", [False, True])
def test_a_row_is_checked_against_its_own_examples_alone(cli, tmp_path, too_long):
    common = jsonl(tmp_path / "e.jsonl", [{"input": "z " * 9000 if too_long else "z", "output": 1}])
    command = ["route", *MODEL, "--examples", common, "--positions", 1 if too_long else 2]
    cause = "no query can fit" if too_long else "with 1 examples"
    assert cli(*command, "--queries", jsonl(tmp_path / "a.jsonl", ROWS[2:]), error=cause) == ""
    command += ["--queries", jsonl(tmp_path / "b.jsonl", [ROWS[2], ROWS[0]])]
    cli(*command, "--out", out := tmp_path / "out.jsonl", error="1 of the")
    rows = [json.loads(line) for line in out.read_text().splitlines()]
    assert [row["position"] for row in rows] == [None, 1 if too_long else 2]


def test_the_same_command_resumes_and_no_other(cli, monkeypatch, tmp_path):
    data = jsonl(tmp_path / "q.jsonl", [{"input": x, "output": y} for x, y in EXAMPLES[:2]])
    command = ["route", "--queries", data, *MODEL, "--temperature=1", "--token-budget=1", "--out"]
    cli(*command, whole := tmp_path / "whole.csv")
    command.append(out := tmp_path / "out.csv")
    stop_after(1, cli, monkeypatch, *command)
    for flag, cause in {
        "--seed=1": "sampler",
        "--steps=2": "steps",
        f"--examples={data}": "examples",
        "--input-key=output": "column names",
        "--dtype=bfloat16": "dtype",
        f"--model={MODEL[1].with_name('tiny-dream')}": "model",
    }.items():
        cli(*command, flag, error=f"this command differs in its {cause}")
    cli(*command)
    assert out.read_bytes() == whole.read_bytes()


def test_a_file_is_not_resumed_under_an_order_that_has_changed(cli, monkeypatch, tmp_path):
    rule, source = tmp_path / "rule.py", "def rule(confidence, tokens, masked): return {}confidence"
    rule.write_text(source.format(""))
    command = ["route", "--queries", jsonl(tmp_path / "q.jsonl", [{"input": x} for x in "ab"])]
    command += [*MODEL, f"--order={rule}:rule", "--out", tmp_path / "out.csv"]
    stop_after(1, cli, monkeypatch, *command)
    rule.write_text(source.format("-"))
    cli(*command, error="this command differs in its order function")


def test_answers_to_a_pipe_resume_if_it_brings_the_same_rows(cli, monkeypatch, tmp_path):
    def pipe(*inputs):
        lines = "".join(json.dumps({"input": x}) + "\n" for x in inputs)
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(lines.encode())))

    command = ["route", "--queries", "-", *MODEL, "--out", out := tmp_path / "out.jsonl"]
    pipe("a", "b", "c")
    stop_after(2, cli, monkeypatch, *command)
    pipe("a", "x", "c")
    cli(*command, error="differs in its queries")
    pipe("a", "b", "c")
    cli(*command)
    assert [json.loads(line)["input"] for line in out.read_text().splitlines()] == ["a", "b", "c"]


def test_examples_that_show_none_of_the_choices_draw_a_warning():
    with pytest.warns(UserWarning, match="no example's output is one of the choices"):
        check_examples_fit(tiny(), [("ice", "0")], {"choices": ["cold", "warm"]})


def test_a_wrong_column_is_one_error(cli, tmp_path):
    path = jsonl(tmp_path / "q.jsonl", ROWS)
    assert cli("route", "--queries", path, "--input-key=q", *MODEL, error="no 'q' key") == ""


def test_a_terminal_sees_the_answer_fill_in_as_text(cli, monkeypatch):
    ids, frames = tiny().tokenizer.encode("[b]\x1b", add_special_tokens=False), []
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setattr(
        progress.Live, "update", lambda _, group: frames.append(group.renderables[0].plain)
    )
    monkeypatch.setattr(dllm_fast, "load", lambda *_, **__: saying(tiny(), ids), raising=False)
    cli("route", "q", "--model", "filling", "--gen-length", 4)
    assert frames == ["[░░░", "[b░░", "[b]░", r"[b]\x1b", r"[b]\x1b"]


@pytest.mark.slow
def test_calibrate_times_speedups_against_the_exact_route(cli, tmp_path):
    data = jsonl(tmp_path / "q.jsonl", [{"input": x, "output": y} for x, y in EXAMPLES[:2]])
    command = ["calibrate", "--queries", data, "--examples", data, "--coverage=0.5", *MODEL]
    rows = json.loads(cli(*command, "--speedups=2", "--json"))["speedups"]
    same = {row["setting"]: row["same_answer"] for row in rows}
    cached = dllm_fast.Sampler(cache="examples")
    texts = [
        [route(tiny(), x, EXAMPLES[:2], 6, **s).text for s in ({}, {"sampler": cached})]
        for x, _ in EXAMPLES[:2]
    ]
    assert same["exact route"] == 1
    assert same["--cache examples"] == sum(a == b for a, b in texts) / 2
    assert "Same answer" in cli(*command, "--speedups=1")


@pytest.mark.slow
@pytest.mark.filterwarnings("error:the run measured")
def test_like_answers_as_the_run_did(cli, tmp_path):
    cli("eval", "cipher", "--model=pocket", "--limit=2", "--shots=3", "--seed=4", "--out", tmp_path)
    record = read_run(tmp_path).records[0]
    result = json.loads(cli("route", record["input"], "--like", tmp_path, "--json"))
    assert result["position"] == 3  # two queries can't show that anything beats Vanilla
    wanted = record["placements"][3]["average_confidence"]
    assert result["placements"][3]["average_confidence"] == pytest.approx(wanted, abs=1e-5)
    cli("route", "q", "--like", tmp_path, "--steps=2", error="--like brings its own")
    with pytest.raises(UserWarning, match="differs in its weights"):
        cli("route", "q", "--like", tmp_path, *MODEL[:2])


def test_a_pipes_line_is_answered_before_the_next_is_read(cli, monkeypatch):
    events = []

    def rows(*_):
        for text in "ab":
            events.append(f"read {text}")
            yield Record({"input": text}, "a pipe")

    monkeypatch.setattr(queries, "read_query_rows", rows)
    monkeypatch.setattr(queries, "print", lambda *_, **__: events.append("answer"), raising=False)
    cli("route", "--queries", "-", *MODEL)
    assert events == ["read a", "answer", "read b", "answer"]
