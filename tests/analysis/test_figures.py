"""Which figures a set of runs gets, and the numbers that they draw."""

import numpy as np
import pytest

from dllm_fast.analysis.figures import across_runs, one_run
from dllm_fast.analysis.figures.across_runs import violins
from dllm_fast.analysis.figures.style import house_style
from dllm_fast.analysis.page import charts
from tests.analysis.runs import grades, make_run

GRADES = grades([2, 5, 8], 10)
OF_A_FULL_RUN = ["accuracy", "confidence", "order", "searches", "steps"]

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")


@pytest.fixture(autouse=True)
def styled():
    with house_style():
        yield


def lines(axes):
    return {line.get_label(): line.get_xydata() for line in axes.lines}


def watched(run):
    """Query q's flow at placement p, layer l and example k is 8q + 4p + 2l + k thousandths."""
    shots = run.settings["shots"]
    for q, record in enumerate(run.scored[:2]):
        p, layer, k = np.ogrid[: shots + 1, :2, :shots]
        by_layer = (8 * q + 4 * p + 2 * layer + k) / 1000
        record["attention"] = {
            name: [
                v if x["finished"] else None
                for v, x in zip(by_p, record["placements"], strict=True)
            ]
            for name, by_p in (
                ("by_layer", by_layer.tolist()),
                ("rollout", by_layer[:, 0].tolist()),
            )
        }
    return run


@pytest.mark.parametrize(
    ("run", "names"),
    [
        (make_run(GRADES, failed={0, 3}), OF_A_FULL_RUN),
        (make_run(GRADES, failed=range(10)), []),
        (make_run([[False] * 3], gen_length=1), []),
        (make_run(GRADES, gen_length=1), ["accuracy", "confidence"]),
        (make_run(GRADES, score="mine()"), ["accuracy", "confidence", "order", "steps"]),
        (watched(make_run([[True]] * 3)), ["order", "steps"]),
        (
            watched(make_run(GRADES, positions=[2], unfinished={0, 1})),
            ["attention", "attention-layers", "order", "steps"],
        ),
    ],
    ids=[
        "some failed",
        "all failed",
        "one wrong token",
        "one token",
        "own score",
        "no shots",
        "shortlist",
    ],
)
@pytest.mark.slow
def test_a_run_gets_the_labelled_figures_that_it_allows(run, names):
    drawn = [chart for _, chart in charts([run])]
    assert [chart.name for chart in drawn] == names
    for chart in drawn:
        chart.figure.draw_without_rendering()
        panels = [axes for axes in chart.figure.axes if axes.get_label() != "<colorbar>"]
        assert panels[0].get_ylabel()
        assert all(axes.get_xlabel() for axes in panels)


def test_a_search_whose_survivors_vary_gets_no_figure_by_placement():
    run = make_run([[True, False]] * 2, search={"name": "beam"}, unfinished={0})
    run.records[1] = make_run([[True, False]] * 2, unfinished={1}).records[1]
    assert [chart.name for _, chart in charts([watched(run)])] == ["steps"]


def test_a_sweep_draws_each_one_run_figure_for_the_first_run_that_allows_it():
    short, long = make_run(GRADES, gen_length=1), make_run(GRADES)
    owners = {chart.name: run for run, chart in charts([short, long])}
    assert owners.pop("length words.json") is None
    assert {name for name, run in owners.items() if run is long} == {"order", "searches", "steps"}
    assert {name for name, run in owners.items() if run is short} == {"accuracy", "confidence"}


def test_a_zero_shot_baseline_takes_no_figure_from_a_run_with_examples():
    none = make_run([[True]] * 10)
    assert not [chart.name for run, chart in charts([none, make_run(GRADES)]) if run is none]


def test_accuracy_bars_are_wilson_intervals():
    (chart,) = one_run.by_position(make_run(GRADES))
    points, _, (bars,) = chart.figure.axes[0].containers[0]
    assert points.get_ydata().tolist() == [20, 50, 80]
    # 5 of 10: 1/2 -+ 1.96 sqrt(1/40 + 1.96^2/400) / (1 + 1.96^2/10)
    assert bars.get_segments()[1][:, 1] == pytest.approx([23.66, 76.34], abs=0.01)


def test_violins_group_the_same_accuracies_by_set_and_by_placement():
    (chart,) = violins([make_run(GRADES), make_run(grades([4] * 3, 10), example_seed=1)])
    by_set, by_position = (
        [dots.get_ydata().tolist() for dots in a.lines] for a in chart.figure.axes
    )
    assert by_set == [[20, 50, 80], [40, 40, 40]]
    assert by_position == [[20, 40], [50, 40], [80, 40]]


def test_shots_are_drawn_by_relative_placement():
    (chart,) = across_runs.over_shots(
        [make_run(GRADES), make_run(grades([3, 6], 10)), make_run(grades([1], 10))]
    )
    static, routed = map(lines, chart.figure.axes)
    assert static["N = 2"].tolist() == [[0, 20], [0.5, 50], [1, 80]]
    assert routed["Best static"].tolist() == [[0, 10], [1, 60], [2, 80]]
    assert static["N = 0"].tolist() == [[0, 10], [1, 10]]


def test_radar_needs_three_data_sets_of_one_model():
    runs = [make_run(grades([0, n], 10), digest=str(n), gen_length=n) for n in (1, 2, 3)]
    stranger = make_run(grades([0, 9], 10), digest="9", fingerprint="other")
    assert not list(across_runs.radar([*runs[:2], runs[0], stranger]))
    (chart,) = across_runs.radar([*runs, stranger])
    assert lines(chart.figure.axes[0])["Vanilla"][:, 1] == pytest.approx([10, 20, 30, 10])


def test_spearman_is_over_ranks():
    # By placement, the ranks are (1, 3, 2) against (1, 2, 3): 1 - 6 x 2 / (3 x 8) = 1/2.
    # By decode, the 15 right ones are 2, 8 and 5 of three ties of ten: 30 / sqrt(20 x 7.5) / 10.
    (chart,) = one_run.against_accuracy(make_run(GRADES, confidence=[[0.1, 0.99, 0.2]] * 10))
    rhos = [axes.get_title().rpartition(" ")[2] for axes in chart.figure.axes]
    assert rhos == ["0.50", "-0.50", "0.24", "-0.24"]  # decoded confidence is 1 - average here


def test_spearman_is_undefined_where_the_confidence_never_changes():
    (chart,) = one_run.against_accuracy(make_run(grades([1, 2], 3), confidence=[[0.5] * 2] * 3))
    assert all(axes.get_title().endswith("undefined") for axes in chart.figure.axes)


def test_attention_is_averaged_over_the_watched_queries():
    overall, layers = one_run.attention(watched(make_run(GRADES)))
    mean, rollout = (axes.images[0].get_array().data for axes in overall.figure.axes[:2])
    assert mean == pytest.approx(np.array([[5, 6], [9, 10], [13, 14]]))
    assert rollout == pytest.approx(np.array([[4, 5], [8, 9], [12, 13]]))
    trailing = layers.figure.axes[2].images[0].get_array().data
    assert trailing == pytest.approx(np.array([[12, 13], [14, 15]]))


def test_unmask_shares_are_by_position_and_binned_when_long():
    shares = one_run.unmask_shares(np.array([[0, 1, 1], [1, 0, 1]]), steps=2)
    assert shares.tolist() == [[0.5, 0.5, 0], [0.5, 0.5, 1]]
    assert (one_run.unmask_shares(np.arange(100)[None], steps=100) == np.eye(32)).all()


def test_decoding_order_has_a_panel_for_each_landmark():
    (chart,) = one_run.decoding_order(make_run(GRADES))
    prefix, _, trailing = (axes.images[0].get_array() for axes in chart.figure.axes[:3])
    assert (prefix == 100 * np.eye(4)[::-1]).all()
    assert (trailing == 100 * np.eye(4)).all()


def test_searches_are_costed_by_replay():
    # Of five passes a decode, a beam of one spends 1, 1 or 2 on the loser. On the second query
    # the winner starts badly, and only the cut at one half sees it recover.
    run = make_run([[True, True]] * 2, confidence=[[0.9, 0.6]] * 2)
    run.records[1]["traces"][0]["step_confidence"] = [0.5, 1, 1, 1, 1]
    (chart,) = one_run.cost_against_agreement(run)
    drawn = lines(chart.figure.axes[0])
    assert drawn["Exhaustive"].tolist() == [[2, 100]]
    beam = drawn["Beam, keep 1 after 1/16, 1/4, 1/2"]
    assert beam == pytest.approx(np.array([[1.2, 50], [1.2, 50], [1.4, 100]]))


def test_the_query_shown_over_the_steps_is_one_where_placement_matters():
    run = make_run([[True, True], [True, False]], confidence=[[0.1, 0.2], [0.7, 0.4]])
    (chart,) = one_run.over_steps(run)
    drawn = {name: points[:, 1].tolist() for name, points in lines(chart.figure.axes[0]).items()}
    assert drawn == {"p = 0, right, chosen": [0.7] * 5, "p = 1, wrong": [0.4] * 5}
