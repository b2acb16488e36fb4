from decimal import Decimal

import numpy as np
import pytest

from dllm_fast import Prompt
from tests.support import text_of, tiny


@pytest.mark.parametrize(
    ("query", "answers", "ending"),
    [
        ("Twice 8?", ["4", "16"], "A: "),  # these tokenizers never join a space to a digit
        ("Twice 8?", ["4", "The answer is 16."], "A:"),
        ("Twice 8?", ["Add them."], "A:"),  # nor to this word, though they do to others
        ("Twice 8?", [], "A:"),
        ("40,50,90", [], "A: "),
        ("", [], "A:"),
    ],
)
def test_the_query_keeps_its_space_unless_an_answer_would_take_it(family, query, answers, ending):
    prompt = Prompt.from_text(tiny(family), query, [("x", y) for y in answers])
    assert text_of(tiny(family), prompt.query) == f"Q: {query}\n{ending}"


@pytest.mark.parametrize("nan", [float("nan"), np.float32("nan"), Decimal("NaN")])
def test_a_nan_is_refused_and_the_word_is_not(nan):
    with pytest.raises(ValueError, match="example 1's output is NaN"):
        Prompt.from_text(tiny(), "q", [("a", "nan"), ("b", nan)])
    with pytest.raises(ValueError, match="query is NaN"):
        Prompt.from_text(tiny(), nan)


def test_only_a_field_that_the_examples_have_draws_a_warning():
    examples = [{"input": "a", "output": "b", "Context": "c"}]
    with pytest.warns(UserWarning, match=r"template's \{context\} reaches the model") as caught:
        Prompt.from_text(tiny(), "q", examples, template="{context} {x} {input} {output}")
    assert len(caught) == 1
