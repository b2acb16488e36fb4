"""Sensitivity and the sweeps, against values worked out on paper, and which runs they pool."""

from math import sqrt

import pytest

from dllm_fast.analysis.grouping import disagreements, landmarks, spread
from dllm_fast.analysis.sweeps import (
    length_sweeps,
    sensitivities,
    sensitivity_tables,
    shots_sweeps,
    sweep_tables,
)
from dllm_fast.decoding.sampler import Sampler
from tests.analysis.runs import grades, make_run

FIRST, SECOND = grades([2, 5, 8], 10), grades([4, 4, 4], 10)


def test_sensitivity_is_the_mean_population_deviation():
    # A = [[.2, .5, .8], [.4, .4, .4]]. Rows deviate by sqrt(.06) and 0; columns by .1, .05, .2.
    runs = [make_run(FIRST), make_run(SECOND, example_seed=1)]
    (found,) = sensitivities(runs)
    assert found.position == pytest.approx(sqrt(0.06) / 2)
    assert found.example == pytest.approx(0.35 / 3)
    (table,) = sensitivity_tables(runs)
    assert [value for _, value in table.rows] == ["12.25 points", "11.67 points", "0.953"]


def test_ratio_is_undefined_where_the_placement_changes_nothing():
    runs = [make_run(grades([n] * 3, 10), example_seed=n) for n in (1, 7)]  # std([.1] * 3) > 0
    assert sensitivities(runs)[0].ratio is None
    assert sensitivity_tables(runs)[0].rows[2][1] == "undefined"


def test_sets_are_compared_on_the_queries_that_all_scored():
    runs = [make_run(FIRST, failed={0}), make_run(SECOND[:5], example_seed=1, limit=5)]
    (found,) = sensitivities(runs)
    assert found.accuracy.tolist() == [[1 / 4, 1, 1], [3 / 4, 3 / 4, 3 / 4]]  # queries 1 to 4


@pytest.mark.parametrize(
    "change",
    [
        dict(digest="another file of the same name"),
        dict(fingerprint="other weights of the same name"),
        dict(task="sudoku"),
        dict(dtype="bfloat16"),
        dict(gen_length=8),
        dict(template="{input} -> {output}"),
        dict(sampler=Sampler(threshold=0.9)),
        dict(search={"name": "beam"}, unfinished={0}),
        dict(positions=[1, 2], unfinished={0}),
        dict(failed=range(10)),
        dict(example_seed=0),
    ],
    ids=lambda change: next(iter(change)),
)
def test_runs_that_are_not_two_sets_of_one_experiment_give_no_sensitivity(change):
    other = make_run(SECOND, **{"example_seed": 1} | change)
    assert sensitivity_tables([make_run(FIRST), other]) == []


def test_names_and_idle_settings_do_not_keep_sets_apart():
    idle = dict(model="renamed", source="copy.json", attention=3, score="decoded", seed=1)
    other = make_run(SECOND, example_seed=1, sampler=Sampler(seed=1), **idle)
    assert len(sensitivities([make_run(FIRST), other])) == 1


def test_the_seed_keeps_sampled_runs_apart():
    samplers = [Sampler(temperature=1.0, seed=seed) for seed in (0, 1)]
    assert not sensitivities([make_run(FIRST, example_seed=s.seed, sampler=s) for s in samplers])


def test_sets_with_no_query_in_common_are_not_compared():
    runs = [make_run(FIRST, failed=range(5)), make_run(SECOND, example_seed=1, failed=range(5, 10))]
    assert sensitivities(runs) == []


def test_a_repeated_set_counts_once_by_its_fullest_run():
    runs = [make_run(FIRST[:3]), make_run(FIRST), make_run(SECOND, example_seed=1)]
    assert sensitivities(runs)[0].right.tolist() == [[2, 5, 8], [4, 4, 4]]


def test_shots_sweep_sets_auto_icl_against_best_static():
    one = make_run([[True, False], [False, True]], confidence=[[0.9, 0.1], [0.1, 0.9]])
    two = make_run([[True, False, False]] * 2, confidence=[[0.9, 0.1, 0.1], [0.1, 0.9, 0.1]])
    (table,) = sweep_tables([two, one])
    rows = {name: values for name, *values in table.rows}
    assert table.columns == ("Method", "1", "2")
    assert rows["Auto-ICL"] == ["100.0%", "50.0%"]
    assert rows["Best static"] == ["50.0%", "100.0%"]
    assert rows["Random"] == ["50.0%", "33.3%"]


@pytest.mark.parametrize("change", [dict(example_seed=1), dict(pool="other"), dict(gen_length=8)])
def test_shots_sweep_needs_one_draw_of_examples_and_one_length(change):
    assert shots_sweeps([make_run(FIRST), make_run(grades([1, 2], 10), **change)]) == []


def test_zero_shots_is_the_baseline_of_every_draws_sweep():
    none = make_run(grades([1], 10), example_seed=7)
    runs = [make_run(FIRST), make_run(SECOND, example_seed=1), none]
    assert [s.accuracy["Vanilla"] for s in shots_sweeps(runs)] == [[0.1, 0.8], [0.1, 0.4]]
    assert [s.values for s in shots_sweeps([*runs, make_run(grades([1, 2], 10))])] == [[0, 1, 2]]
    assert shots_sweeps([none, make_run(FIRST, gen_length=8)]) == []


def test_rows_own_examples_are_an_example_set_and_a_draw():
    runs = [make_run(FIRST, own_examples="a"), make_run(SECOND, own_examples="b")]
    runs.append(make_run(grades([1, 2], 10), own_examples="a"))
    for run in runs:
        run.manifest["examples"] = []
    assert [found.right.tolist() for found in sensitivities(runs)] == [[[2, 5, 8], [4, 4, 4]]]
    assert [sweep.accuracy["Vanilla"] for sweep in shots_sweeps(runs)] == [[0.2, 0.8]]


def test_length_sweep_never_mixes_fixed_steps_with_growing_steps():
    runs = [make_run(FIRST, gen_length=g, steps=t) for g, t in ((8, 8), (4, 4), (16, 4), (32, 2))]
    assert [sweep.values for sweep in length_sweeps(runs)] == [[4, 8], [4, 16]]


def test_length_sweep_keeps_the_methods_that_every_run_knows():
    beam = {"name": "beam"}
    runs = [
        make_run(FIRST, search=beam, unfinished={1}),
        make_run(SECOND, search=beam, unfinished={0}, gen_length=8),
    ]
    (sweep,) = length_sweeps(runs)
    assert list(sweep.accuracy) == ["Vanilla", "Routed (beam)"]
    assert sweep.accuracy["Vanilla"] == [0.8, 0.4]


def test_disagreements_in_grade_come_first_and_unfinished_placements_have_no_say():
    run = make_run([[False] * 3, [True, True, False], [True, False, True]], unfinished={2})
    run.records[0]["placements"][1]["answer"] = "never"
    assert [record["id"] for record in disagreements(run)] == [2, 0]


def test_a_sample_spans_the_run():
    assert spread(list(range(10)), 4) == [0, 2, 5, 7]
    assert spread([0, 1], 4) == [0, 1]


@pytest.mark.parametrize(
    ("shots", "unfinished", "names"),
    [
        (0, (), ["No examples (p = 0)"]),
        (1, (), ["Prefix (p = 0)", "Trailing (p = 1)"]),
        (5, (0,), ["Middle (p = 2)", "Trailing (p = 5)"]),
    ],
)
def test_landmarks_are_distinct_and_decoded(shots, unfinished, names):
    run = make_run([[True] * (shots + 1)], unfinished=unfinished)
    assert list(landmarks(run).values()) == names
