"""The verdict: on simulated runs, in a report, and as arguments of `route`."""

import json
import re

import numpy as np
import pytest

from dllm_fast import Beam, Sampler, route
from dllm_fast.evaluation import evaluate, read_run
from dllm_fast.evaluation.reporting import accuracy_table
from dllm_fast.evaluation.statistics import judge
from tests.analysis.runs import grades, make_run
from tests.support import ROOT, tiny

STORED = ROOT / "tests/stored/run-v1"
SUMS = [(f"{i} + {i}", 2 * i) for i in range(14)]


def simulated(rng, queries, shared, lead=0.0):
    """Eleven methods that are 60% right. A `shared` part of the queries is alike for all."""
    luck = np.where(rng.random(queries) < shared, rng.random(queries), rng.random((11, queries)))
    right = luck < np.array([0.6] * 10 + [0.6 + lead])[:, None]
    return dict(zip(["Vanilla", *"abcdefghij"], right, strict=True))


@pytest.mark.parametrize(("queries", "shared"), [(30, 0), (200, 0), (200, 0.8), (1000, 0.5)])
def test_a_tie_seldom_reads_as_a_win_and_shows_no_gain(queries, shared):
    rng = np.random.default_rng(0)
    runs = [simulated(rng, queries, shared) for _ in range(400)]
    verdicts = [*map(judge, runs)]
    assert np.mean([verdict.beats_vanilla for verdict in verdicts]) <= 0.05
    flattered = np.mean([max(map(np.mean, r.values())) - r["Vanilla"].mean() for r in runs])
    assert abs(np.mean([verdict.gain for verdict in verdicts])) < flattered / 5


def test_a_real_lead_is_found_at_its_size():
    rng = np.random.default_rng(0)
    verdicts = [judge(simulated(rng, 500, 0.5, lead=0.1)) for _ in range(200)]
    assert np.mean([verdict.method == "j" for verdict in verdicts]) > 0.9
    assert np.mean([verdict.gain for verdict in verdicts]) == pytest.approx(0.1, abs=0.01)


def test_a_query_never_votes_for_the_method_that_answers_it():
    # Each rival is right on one query alone, and is chosen only when that query is not held out.
    verdict = judge({"Vanilla": [0, 0, 0], "a": [1, 0, 0], "b": [0, 1, 0]})
    assert (verdict.method, verdict.best, verdict.gain, verdict.p_value) == ("Vanilla", "a", 0, 1)


def test_the_test_allows_for_each_method_that_differs():
    five = [1] * 5 + [0] * 5
    columns = {"Vanilla": [0] * 10, "a": five, "a again": five, "Vanilla again": [0] * 10}
    assert (judge(columns).method, judge(columns).p_value) == ("a", 1 / 32)
    assert judge(columns | {"b": five[::-1]}).method == "Vanilla"


def test_a_fixed_place_beats_routing_that_only_equals_it():
    run = make_run(grades([10, 30, 10], 30), confidence=[[0.5, 0.9, 0.5]] * 30)
    summary = run.summary()
    assert summary["accuracy"]["Auto-ICL"] == 1
    assert [summary["verdict"][key] for key in ("position", "placements")] == [1, 1]
    assert summary["verdict"]["gain"] == 20 / 30
    assert run.like()["positions"] == [1]


@pytest.mark.parametrize(("sure", "score"), [(0.9, "average"), (0.1, "decoded")])
def test_a_score_wins_with_its_cost(sure, score):
    right = [[p == query % 3 for p in range(3)] for query in range(30)]
    run = make_run(right, confidence=np.where(right, sure, 0.5).tolist())
    run.records[0]["static_seconds"] = 0.4
    verdict = run.summary()["verdict"]
    assert (verdict["position"], verdict["placements"], verdict["ratio_to_static"]) == (
        None,
        3,
        2.5,
    )
    like = run.like()
    assert (like["score"], like["positions"], like["vote"]) == (score, None, None)


@pytest.mark.parametrize(("task", "vote"), [("custom", "text"), ("gsm8k", "gsm8k")])
def test_the_vote_wins_by_its_tasks_name(task, vote):
    right = [[p not in (query % 5, (query + 1) % 5) for p in range(5)] for query in range(40)]
    sure = [[{q % 5: 0.7, (q + 1) % 5: 0.5}.get(p, 0.6) for p in range(5)] for q in range(40)]
    run = make_run(right, confidence=sure, task=task)
    assert run.summary()["verdict"]["method"] == "Vote"
    assert run.like()["vote"] == vote


def test_a_lead_that_may_be_chance_leaves_the_query_last():
    run = make_run(grades([12, 10], 20))
    verdict = run.summary()["verdict"]
    assert (verdict["method"], verdict["best"], verdict["beats_vanilla"]) == (
        "Vanilla",
        "Prefix",
        False,
    )
    assert run.like()["positions"] == [1]


def test_a_run_that_skipped_vanilla_claims_nothing_and_repeats_its_search():
    run = make_run(grades([3, 5], 5), search={"name": "beam", "keep": 1}, unfinished={0})
    run.records[0] = make_run([[True] * 2], unfinished={1}).records[0]
    assert run.summary()["verdict"]["beats_vanilla"] is None
    assert run.like()["search"] == Beam(keep=1)


def test_a_run_with_nothing_scored_has_no_verdict():
    run = make_run([[True]], failed={0})
    assert run.summary()["verdict"] is None
    with pytest.raises(ValueError, match="no scored query"):
        run.like()


@pytest.mark.parametrize(
    ("run", "figures"),
    [
        # The place, the shots, the row; the accuracy, the queries; the gain and its p = 2^-20.
        (
            make_run(grades([10, 30, 10], 40), confidence=[[0.1, 0.5, 0.9]] * 40),
            [1, 2, 1, 75, 40, 50, 2**-20],
        ),
        # The accuracy with the query last, the queries; the leader's, its gain, and p.
        (make_run(grades([12, 10], 20), confidence=[[0.1, 0.9]] * 20), [50, 20, 60, 10, 0.25]),
        (make_run(grades([3], 4)), [75, 4]),
    ],
    ids=["a place wins", "a lead may be chance", "no shots"],
)
def test_the_verdict_states_the_figures_that_it_rests_on(run, figures):
    lead = " ".join(accuracy_table(run.summary()).lead)
    stated = [float(number) for number in re.findall(r"\d+(?:\.\d+)?(?:e-\d+)?", lead)]
    assert stated == pytest.approx(figures, rel=0.03)


def test_each_form_of_the_report_opens_with_it(cli):
    summary = json.loads(cli("report", STORED, "--json"))
    headline = accuracy_table(summary).lead[0]
    assert summary["verdict"]["beats_vanilla"] is False
    assert cli("report", STORED).splitlines()[1] == headline
    assert cli("report", STORED, "--markdown").splitlines()[2] == headline


def test_like_repeats_the_runs_answers_at_the_verdicts_place(tmp_path):
    how = dict(data=SUMS, shots=3, gen_length=4, steps=2, template="{input} is {output}!")
    how |= dict(instruction="Add.", sampler=Sampler(temperature=3), seed=5)
    first = evaluate(tiny(), out=tmp_path / "a", **how)
    wanted = {record["input"]: record["placements"][1]["text"] for record in first.records}
    evaluate(tiny(), out=tmp_path / "b", grader=lambda x, row: x == wanted[row["input"]], **how)
    like = read_run(tmp_path / "b").like()
    assert like["positions"] == [1]
    assert {query: route(tiny(), query, **like).text for query in wanted} == wanted
