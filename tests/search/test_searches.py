import numpy as np
import pytest

from dllm_fast import Beam, BestFirst, Race, Sampler, route
from dllm_fast.decoding.scores import SCORES
from dllm_fast.routing.options import Options
from dllm_fast.routing.programs import decode_one
from dllm_fast.routing.resolve import resolve
from dllm_fast.search.replay import Replay
from dllm_fast.search.searches import Exhaustive
from tests.scripted import EXAMPLES
from tests.search.traces import TORTOISE, direct_score, random_query
from tests.support import tiny

EXACT = ["average", "decoded", "masked", "least"]


@pytest.mark.parametrize("score", EXACT)
@pytest.mark.parametrize("by_tokens", [False, True])
@pytest.mark.parametrize("coarse", [False, True])
def test_best_first_finds_the_exhaustive_winner_for_less(score, by_tokens, coarse):
    rng, ties, saved = np.random.default_rng(0), 0, 0
    for _ in range(100):
        # A total of 8 keeps sums of halves exact, so that a tie is one in floats too.
        query = random_query(rng, rng.integers(1, 7), 8, coarse=coarse, by_tokens=by_tokens)
        scores = {p: direct_score(history, score) for p, history in query.items()}
        leaders = [p for p in scores if scores[p] == max(scores.values())]
        whole = Replay(query, score).run(Exhaustive())
        assert whole.position == max(leaders)
        for width in (1, 2, 9):
            outcome = Replay(query, score).run(BestFirst(width))
            assert outcome.position == whole.position
            assert outcome.passes <= whole.passes
            saved += whole.passes - outcome.passes
        ties += len(leaders) > 1
    assert saved > 0
    assert ties > 5 or not coarse


@pytest.mark.parametrize(
    ("search", "position", "passes"),
    [
        (BestFirst(), 0, 5 + 3 + 2),
        (Beam(keep=1, after=0.25), 1, 3 + 4),
        (Beam(keep=2, after=0.25), 1, 3 + 8),
        (Beam(keep=2, after=0.5), 0, 6 + 6),
        (Race(margin=0.07), 1, 3 + 2 + 3),  # 0 trails by 0.4 / 5 after one step
        (Race(margin=0.09), 0, 3 + 3 + 6),
        (Race(margin=0.07, checkpoints=[0.5]), 0, 6 + 6),
    ],
)
def test_costs_and_winners_worked_out_on_paper(search, position, passes):
    assert Replay(TORTOISE, "average").run(search) == (position, passes)


@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize("sampler", [Sampler(), Sampler(threshold=0.7), Sampler(block_length=4)])
def test_a_live_search_does_what_its_replay_does(family, sampler, score):
    options = dict(gen_length=10, sampler=sampler, score=score)
    whole = route(tiny(family), "3 + 4", EXAMPLES, **options)
    histories = decode_one(
        resolve(tiny(family), "3 + 4", EXAMPLES, Options.read(**options))
    ).histories
    for search in (*[BestFirst(), BestFirst(3)] * (score in EXACT), Beam(), Race(0.01)):
        result = route(tiny(family), "3 + 4", EXAMPLES, search=search, **options)
        assert (result.position, result.forward_passes) == Replay(histories, score).run(search)
        assert result.forward_passes < whole.forward_passes
        assert result.text == whole.placements[result.position].text
        assert result.position == whole.position or not isinstance(search, BestFirst)
        for p in (p for p in result.placements if not p.finished):
            assert (p.text, p.average_confidence, p.decoded_confidence) == ("", None, None)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (BestFirst, "width"),
        (Beam, "keep"),
        (Beam, "after"),
        (Race, "margin"),
        (Race, "checkpoints"),
    ],
)
def test_bad_settings_are_named(kind, settings):
    with pytest.raises(ValueError, match=settings):
        kind(**{settings: -1})
