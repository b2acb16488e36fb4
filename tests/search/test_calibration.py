import json

import numpy as np
import pytest

from dllm_fast import Calibration, Race, Sampler, calibrate, route
from dllm_fast.search.calibration import conformal_rank, fit
from dllm_fast.search.replay import Replay
from tests.scripted import EXAMPLES
from tests.search.traces import TORTOISE, steady
from tests.support import ROOT, prompt_of, tiny

QUERIES = [f"{i} + {i * i}" for i in range(9)]
STORED = ROOT / "tests/stored/calibration-v1.json"
CONDITIONS = Calibration.load(STORED).conditions


@pytest.fixture(scope="module")
def calibration():
    return calibrate(tiny(), QUERIES, EXAMPLES, gen_length=np.int64(8))


@pytest.mark.parametrize(("n", "coverage", "rank"), [(9, 0.9, 9), (9, 0.7, 7), (50, 0.9, 46)])
def test_the_rank_is_the_ceiling_of_n_plus_one_times_coverage(n, coverage, rank):
    assert conformal_rank(n, coverage) == rank


@pytest.mark.parametrize(("checkpoints", "margin"), [([0.25, 0.5], 0.4 / 5), ([0.5, 1], 0.2 / 5)])
def test_one_querys_margin_is_the_furthest_that_its_winner_trails(checkpoints, margin):
    assert fit([TORTOISE], CONDITIONS, 0.5, checkpoints).margin == pytest.approx(margin)


def test_the_winner_survives_as_promised_whichever_query_is_the_new_one():
    """Of 20 queries, exactly 18 trail by no more than the 18th least of the other 19."""
    rng, survived = np.random.default_rng(0), 0
    leads = rng.permutation(20) / 50 + 0.1  # what each query's loser is ahead by, after one step
    queries = [steady([0.5, 1, 1, 1, 1], [0.5 + lead, 0.5, 0.5, 0.5, 0.5]) for lead in leads]
    for new in queries:
        race = fit([query for query in queries if query is not new], CONDITIONS, 0.9, [0.25])
        survived += Replay(new, "average").run(race).position == 0
        assert race.tradeoffs[-1].agreement == pytest.approx(18 / 19)
    assert survived == 18


def test_too_few_queries_are_refused_before_any_pass():
    with pytest.raises(ValueError, match="needs at least 19, got 9"):
        calibrate(tiny(), QUERIES, EXAMPLES, coverage=0.95, progress=pytest.fail)


def test_a_saved_calibration_routes_as_its_race(calibration, tmp_path):
    calibration.save(tmp_path / "race.json")
    assert Calibration.load(tmp_path / "race.json") == calibration
    searches = (tmp_path / "race.json", Race(calibration.margin))
    first, second = (route(tiny(), "new", EXAMPLES, 8, search=search) for search in searches)
    assert first == second
    by_name = {t.search: (t.decodes, t.agreement) for t in calibration.tradeoffs}
    assert by_name["exhaustive"] == (5, 1)
    assert by_name["best_first"][1] == by_name["race, calibrated"][1] == 1


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (dict(model="dream"), "model tiny-llada"),
        (dict(examples=EXAMPLES[:3]), "shots 4, not 3"),
        (dict(gen_length=9, steps=8), "gen_length 8, not 9"),
        (dict(steps=4), "steps 8, not 4"),
        (dict(sampler=Sampler(order="margin")), "sampler order"),
        (dict(score="decoded"), "score"),
        (dict(positions=[0, 4]), "positions"),
    ],
)
def test_other_settings_are_refused(calibration, change, cause):
    arguments = dict(model="llada", query="q", examples=EXAMPLES, gen_length=8) | change
    with pytest.raises(ValueError, match=cause):
        route(**arguments | {"model": tiny(arguments["model"])}, search=calibration)


def test_version_1_keeps_opening():
    stored = Calibration.load(STORED)
    then, now = json.loads(STORED.read_text()), json.loads(json.dumps(stored.to_dict()))
    then["conditions"]["sampler"] |= dict(cache=None, refresh_every=None, stop_early=False)
    then["conditions"]["sampler"]["share_examples"] = False
    added = {"dtype": "", "constraint": None}
    assert now == then | {"version": 3, "conditions": then["conditions"] | added}
    closed = [prompt_of("llada", dict(query=query, examples=EXAMPLES)) for query in QUERIES]
    assert stored.margin == pytest.approx(calibrate(tiny(), closed, gen_length=8).margin, rel=1e-3)
    assert route(tiny(), "q", EXAMPLES, 8, search=str(STORED)).forward_passes < 45


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text[:50], "no usable calibration"),
        (lambda text: "[]", "not written by"),
        (lambda text: text.replace('"version": 1', '"version": 99'), "version 99"),
        (lambda text: text.replace('"margin": ', '"margin": -'), "margin"),
        (lambda text: text.replace('"conditions"', '"c"'), "no 'conditions'"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, damage, cause):
    (tmp_path / "race.json").write_text(damage(STORED.read_text()))
    with pytest.raises(ValueError, match=cause):
        Calibration.load(tmp_path / "race.json")
