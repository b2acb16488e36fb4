"""Rows that bring their own examples."""

import csv
import json

import numpy as np
import pytest

from dllm_fast import route
from dllm_fast.analysis import page
from dllm_fast.evaluation import evaluate, read_run
from dllm_fast.evaluation.selection import select
from dllm_fast.tasks import TASKS
from tests.formats.chats import chat
from tests.support import MODEL, jsonl, text_of, tiny

PLAIN = [{"input": f"{i} + {i}", "output": 2 * i} for i in range(5)]
OWN = [[(f"{i} + {k}", str(i + k)) for k in (7, 8)] for i in range(5)]
ROWS = [row | {"examples": own} for row, own in zip(PLAIN, OWN, strict=True)]


def chosen(data, **options):
    return select(TASKS["custom"], data=data, **options)


def test_each_query_is_decoded_with_its_own(tmp_path):
    data = [*ROWS[:3], PLAIN[3]]
    run = evaluate(tiny(), data=data, examples=OWN[4], gen_length=3, out=tmp_path)
    for record, examples in zip(run.records, [*OWN[:3], OWN[4]], strict=True):
        wanted = route(tiny(), record["input"], examples, 3).placements
        stored = [placement["average_confidence"] for placement in record["placements"]]
        assert stored == pytest.approx([p.average_confidence for p in wanted], abs=1e-5)
    assert [record.get("examples") for record in run.records[2:]] == [[*map(list, OWN[2])], None]


def test_every_way_of_writing_them_reads_alike(tmp_path):
    objects = [[{"input": x, "output": int(y)} for x, y in own] for own in OWN]
    with (tmp_path / "d.csv").open("w", newline="") as file:
        rows = ([*row.values(), json.dumps(own)] for row, own in zip(PLAIN, objects, strict=True))
        csv.writer(file).writerows([["input", "output", "Examples"], *rows])
    arrays = [row | {"examples": np.array(own)} for row, own in zip(PLAIN, objects, strict=True)]
    for data in (ROWS, arrays, tmp_path / "d.csv", jsonl(tmp_path / "d.jsonl", ROWS)):
        selection = chosen(data)
        assert (selection.examples, selection.shots) == ([], 2)
        assert [query.examples for query in selection.queries] == OWN
        assert selection.own_digest == chosen(ROWS).own_digest


@pytest.mark.parametrize("shots", [0, 1])
def test_shots_keeps_the_first_of_each(shots):
    uneven = [ROWS[0] | {"examples": OWN[0][:1]}, *ROWS[1:]]
    assert [q.examples or [] for q in chosen(uneven, shots=shots).queries] == [
        x[:shots] for x in OWN
    ]
    with pytest.raises(ValueError, match=r"row 0 brings 1 examples.*needs 2.*--shots 1"):
        chosen(uneven)


def test_a_row_among_its_own_examples_is_refused():
    leaky = ROWS[1] | {"examples": [OWN[1][0], ("1 + 1", "2")]}
    with pytest.raises(ValueError, match="data, row 1 is its own example 1"):
        chosen([ROWS[0], leaky])


@pytest.mark.parametrize("in_file", [False, True])
def test_a_run_fills_the_templates_columns_and_stores_them(cli, tmp_path, in_file):
    rows = [{"input": "same", "Context": n, "output": n} for n in range(3)]
    data = jsonl(tmp_path / "d.jsonl", rows) if in_file else rows
    how = dict(template="{context}: {input}={output}", shots=1, gen_length=2, out=tmp_path / "run")
    run = evaluate(tiny(), data=data, traces=True, **how)
    ((_, shown),) = run.manifest["examples"]
    assert len(run.records) == 2
    for record in run.records:
        last = route(tiny(), {"input": "same", "context": record["gold"]}, **run.like()).winner
        wanted = f"{shown}: same={shown}\n\n{record['gold']}: same=_"
        assert text_of(tiny(), last.input_ids).startswith(wanted)
        stored = record["placements"][1]["average_confidence"]
        assert stored == pytest.approx(last.average_confidence, abs=1e-5)
    assert (False, f"{shown}: same={shown}\n\n") in page._prompt(run, None)
    with pytest.raises(ValueError, match="holds a run with"):
        evaluate(
            tiny(), data=[row | {"Context": 9 + row["output"]} for row in rows], traces=True, **how
        )
    with pytest.raises(ValueError, match="row 3 has no 'context'"):
        evaluate(tiny(), data=[*rows, PLAIN[0]], **how)


def test_a_run_uses_the_system_messages_of_its_examples_and_its_queries(tmp_path):
    data = jsonl(tmp_path / "d.jsonl", [chat("Add.", "1", "2"), chat("Negate.", "3", "-3")])
    examples = jsonl(tmp_path / "e.jsonl", [chat("Add.", "5", "6")])
    run = evaluate(tiny(), data=data, examples=examples, gen_length=2, out=tmp_path / "run")
    assert run.settings["instruction"] == "Add."
    for record, instruction in zip(run.records, ["Add.", "Add.\n\nNegate."], strict=True):
        wanted = route(tiny(), record["input"], [("5", "6")], 2, instruction=instruction).placements
        stored = [placement["average_confidence"] for placement in record["placements"]]
        assert stored == pytest.approx([p.average_confidence for p in wanted], abs=1e-5)
    with pytest.raises(ValueError, match="different system messages"):
        chosen(examples, examples=data)


def test_a_row_that_asks_for_other_settings_than_the_runs_is_refused(tmp_path):
    rows = [row | {"choices": ["0", "2"]} for row in PLAIN[:2]]
    assert len(chosen(rows, shots=0, settings={"choices": ["0", "2"]}).queries) == 2
    with pytest.raises(ValueError, match="data, row 0: the row brings its own choices"):
        evaluate(tiny(), data=rows, shots=0, out=tmp_path)


def test_a_run_never_resumes_into_a_mixture(tmp_path):
    how = dict(gen_length=1, examples=OWN[4])
    evaluate(tiny(), data=PLAIN, limit=1, out=tmp_path / "a", **how)
    with pytest.raises(ValueError, match="holds a run with own_examples None"):
        evaluate(tiny(), data=[*ROWS[:4], PLAIN[4]], out=tmp_path / "a", **how)
    evaluate(tiny(), data=[*ROWS[:4], PLAIN[4]], limit=1, out=tmp_path / "b", **how)
    with pytest.raises(ValueError, match="holds a run with own_examples"):
        evaluate(tiny(), data=[*ROWS[:3], *PLAIN[3:]], out=tmp_path / "b", **how)
    assert len(read_run(tmp_path / "a").records) == len(read_run(tmp_path / "b").records) == 1


def test_like_says_that_it_has_no_examples_and_uses_each_new_rows(cli, tmp_path):
    data = jsonl(tmp_path / "d.jsonl", ROWS[:2])
    cli("eval", "custom", *MODEL, "--data", data, "--out", tmp_path / "run")
    with pytest.warns(UserWarning, match="give each 2 of its own"):
        like = read_run(tmp_path / "run").like()
    assert (like["examples"], like["positions"]) == ([], [-1])
    cli("route", "q", "--like", tmp_path / "run", error="give this query 2 with --examples")
    lines = cli("route", "--like", tmp_path / "run", "--queries", data).splitlines()
    stored = [record["placements"][2]["text"] for record in read_run(tmp_path / "run").records]
    assert [json.loads(line)["text"] for line in lines] == stored
