"""The report on choices, against counts worked out on paper."""

import pytest

from dllm_fast.analysis.figures.one_run import share_answered
from dllm_fast.analysis.page import publish
from dllm_fast.evaluation.reporting import run_tables
from tests.analysis.runs import make_run

# The gold, the pick and its probability.
ANSWERS = [("a", "a", 0.9), ("a", "a", 0.9), ("a", "b", 0.5), ("b", "b", 0.7), ("c", "a", 0.8)]


def labelled(answers, choices=("a", "b", "c")):
    run = make_run([[gold == pick] for gold, pick, _ in answers], choices=list(choices), steps=1)
    for record, (gold, pick, p) in zip(run.records, answers, strict=True):
        record["gold"] = gold
        record["placements"][0] |= {"text": pick, "probabilities": {pick: p}}
    return run


def test_each_class_has_its_precision_and_recall_even_if_it_is_never_picked():
    found = labelled(ANSWERS).summary()["choices"]
    assert {n: (c["precision"], c["recall"]) for n, c in found["classes"].items()} == {
        "a": (2 / 3, 2 / 3),
        "b": (1 / 2, 1),
        "c": (None, 0),
    }
    assert found["confusion"] == [[2, 1, 0], [0, 1, 0], [1, 0, 0], [0, 0, 0]]


def test_unsure_queries_are_left_out_first_and_equally_sure_ones_together():
    run = labelled(ANSWERS)
    points = run.summary()["choices"]["answered"]
    wanted = [(0.5, 1, 3 / 5), (0.7, 0.8, 3 / 4), (0.8, 0.6, 2 / 3), (0.9, 0.4, 1)]
    assert [(p["threshold"], p["share"], p["accuracy"]) for p in points] == wanted
    (chart,) = share_answered(run)
    drawn = chart.figure.axes[0].lines[0].get_xydata()
    assert drawn.ravel() / 100 == pytest.approx([x for point in wanted for x in point[1:]])


def test_the_classes_are_those_of_the_verdicts_method():
    run = make_run([[True, False]] * 9, confidence=[[0.1, 0.9]] * 9, choices=["yes", "no"])
    for placement in (p for record in run.records for p in record["placements"]):
        placement["probabilities"] = {placement["text"]: 0.5}
    found = run.summary()["choices"]
    assert (found["method"], found["classes"]["yes"]["recall"]) == ("Prefix", 1)


def test_a_gold_that_is_no_choice_has_its_own_row():
    confusion = run_tables(labelled([*ANSWERS, ("z", "b", 0.6)]).summary())[2]
    assert [row[1:] for row in confusion.rows] == [tuple(x) for x in ("210", "010", "100", "010")]


def test_many_classes_list_their_commonest_mistakes():
    answers = [("b", "c", 1), ("m", "a", 1), ("m", "a", 1), ("a", "a", 1)]
    confusion = run_tables(labelled(answers, "abcdefghijklm").summary())[2]
    assert confusion.rows == [("m", "a", "2"), ("b", "c", "1")]


def test_the_page_holds_every_table_with_the_labels_as_text(tmp_path, monkeypatch):
    monkeypatch.setattr("dllm_fast.analysis.page.charts", lambda runs: [])
    run = labelled(ANSWERS, ["a", "b", "c", "<i>"])
    publish([run], tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    _, *tables = run_tables(run.summary())
    assert [len(table.rows) for table in tables] == [4, 4, 4]
    for row in (row for table in tables for row in table.rows):
        assert "</td><td>".join(row).replace("<i>", "&lt;i&gt;") in page
