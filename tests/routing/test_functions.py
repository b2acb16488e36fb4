"""A resume knows a user's function by its code."""

import pytest

from dllm_fast.evaluation import evaluate
from dllm_fast.routing.functions import code_digests
from dllm_fast.routing.options import Options
from tests.support import tiny

SOURCE = """
import functools
SCALE = 2
def helper(x, shift=1, *, power=3):
    return (x + shift) ** power if x not in {"a", "b"} else helper(0)
def make(factor):
    return lambda p: SCALE * factor * helper(p.position) + sum(5 for _ in p.tokens)
class Scorer:
    def __init__(self, inner, weight):
        self.inner, self.weight = inner, weight
    def __call__(self, p, bias):
        return self.weight * self.inner(p) + bias
score = functools.partial(Scorer(make(4), 6), bias=7)
"""


def score_of(source):
    names = {"__name__": "mine"}
    exec(source, names)
    return names["score"]


def digest(source):
    return code_digests(Options(score=score_of(source)), "score", "order")


@pytest.mark.parametrize(
    "edit", [*((digit, "9") for digit in "1234567"), ("x + shift", "x - shift"), ("sum", "max")]
)
def test_an_edit_that_can_change_the_result_changes_the_digest(edit):
    assert digest(SOURCE.replace(*edit)) != digest(SOURCE)


def test_comments_and_other_code_in_the_file_do_not_count():
    assert digest("# mine\nLIMIT = 10\n" + SOURCE + "def other(): pass") == digest(SOURCE)


def test_a_run_is_resumed_only_with_the_score_that_began_it(tmp_path):
    rows = [{"input": n, "output": n} for n in range(4)]
    options = dict(data=rows, shots=1, gen_length=2, out=tmp_path)
    for limit in (1, 2):
        run = evaluate(tiny(), "custom", score=score_of(SOURCE), limit=limit, **options)
    assert len(run.records) == 2
    with pytest.raises(ValueError, match="holds a run with score function"):
        evaluate(tiny(), "custom", score=score_of(SOURCE.replace("2", "9")), limit=3, **options)
