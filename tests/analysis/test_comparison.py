"""`report --compare`, against counts worked out on paper."""

import csv
import html
import json

import pytest

from dllm_fast import Sampler
from dllm_fast.analysis.comparison import compare, comparison_tables
from dllm_fast.analysis.grouping import families
from dllm_fast.evaluation import evaluate
from tests.analysis.runs import make_run
from tests.support import ROOT, tiny


def static(right, **changes):
    return make_run([[bool(x)] for x in right], **changes)


def test_the_difference_and_the_costs_are_those_of_the_shared_queries():
    first = static([1, 1, 1, 1, 0, 0, 0, 1], failed={0})
    second = static([0, 1, 0, 0, 1, 0, 0], steps=2)
    second.records[5]["placements"][0] |= {"text": "No.", "answer": "no"}
    second.records[6]["placements"][0] |= {"text": "maybe", "answer": "maybe"}
    for record in second.records:
        record["seconds"] = 0.25
    second.records[1] |= {"shared": True, "seconds": 99}  # no latency, so it is not compared
    first.records[1]["shared"] = False
    found = compare(first, second)
    assert (found["queries"], found["unshared"], found["failed"]) == (6, [1, 1], [1, 0])
    assert found["accuracy"] == [3 / 6, 2 / 6]
    assert (found["wins"], found["losses"], found["difference"]) == (1, 2, -1 / 6)
    half = 1.96 * (4 - 1 / 8) ** 0.5 / 8
    assert found["interval"] == pytest.approx((-1 / 8 - half, -1 / 8 + half), abs=1e-4)
    assert (found["changed_answers"], found["changed_texts"]) == (4, 5)
    assert (found["passes_ratio"], found["time_ratio"], found["timed_queries"]) == (3 / 5, 0.25, 5)
    assert found["settings"] == {"steps": [4, 2]}


def test_only_a_difference_that_passes_the_test_is_stated_and_with_its_sign():
    def lead(a, b):
        return comparison_tables(compare(static(a), static(b)))[0].lead[0]

    worse, better = [0] * 6 + [1] * 2, [1] * 8  # p = 1/32
    assert {"less", "75.0"} <= set(lead(better, worse).split())
    assert {"more", "75.0"} <= set(lead(worse, better).split())
    assert "62.5" not in lead([1] * 8, [0] * 5 + [1] * 3)  # p = 1/16


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (dict(sampler=Sampler(cache="block")), {"cache": [None, "block"]}),
        (
            dict(search={"name": "beam", "keep": 1}),
            {"search": ["exhaustive", "beam"], "keep": [None, 1]},
        ),
        (dict(score="decoded"), {"score": ["average", "decoded"]}),
        (dict(fingerprint="f1"), {"model": ["toy", "toy (other weights)"]}),
        (dict(model="moved", limit=2, attention=1, sampler=Sampler(seed=3)), {}),
    ],
)
def test_the_settings_that_differ_are_named_and_idle_ones_are_not(change, named):
    assert compare(static([1, 0]), static([1, 0], **change))["settings"] == named


def test_a_run_that_stored_its_tokenization_goes_with_a_new_run_of_the_same_settings():
    older, new = static([1, 0], tokenization="whole"), static([1, 0])
    assert compare(older, new)["settings"] == {}
    assert len(families([older, new], varied=())) == 1


def test_in_other_data_a_query_is_known_by_its_text():
    second = static([0, 0, 1], digest="reordered")
    for record, text in zip(second.records, ("query 1", "new", "query 0"), strict=True):
        record["input"] = text
    found = compare(static([1, 0, 1]), second)
    assert (found["queries"], found["changed_answers"]) == (2, 0)


def test_runs_with_no_query_in_common_are_refused(cli):
    old = ROOT / "tests/stored/run-v1"
    cli("report", old, old.with_name("run-v2"), "--compare", error="no scored query in common")
    cli("report", old, "--compare", error="--compare needs two runs")


def test_every_form_gives_the_same_comparison(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("dllm_fast.analysis.page.charts", lambda runs: [])
    how = dict(data=[(f"{i} + 1", i) for i in range(5)], shots=1, gen_length=4)
    runs = [evaluate(tiny(), out=tmp_path / f"<{n}>", steps=n, **how) for n in (4, 1)]
    command = ["report", runs[0].folder, runs[1].folder, "--compare"]
    found = json.loads(cli(*command, "--json"))
    assert (found["passes_ratio"], found["settings"]) == (2 / 5, {"steps": [4, 1]})
    (row,) = csv.DictReader(cli(*command, "--csv").splitlines())
    assert (row["passes_ratio"], row["settings"]) == ("0.4", "steps")
    text = cli(*command, "--html", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    for table in comparison_tables(found):
        assert html.escape(table.title) in page
        for row in table.rows:
            assert " ".join(row) in " ".join(text.split())
            assert "</td><td>".join(row) in page
