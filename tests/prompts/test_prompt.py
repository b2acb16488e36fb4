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


def test_a_templates_other_columns_are_filled_in_and_other_braces_stay():
    template = "{context}|{x}|{about.tags.0}|{input}={output}"
    example = {"input": "{context}", "output": "b", "Context": "{input}", "about": {"tags": [7]}}
    query = {"input": "q", "context": "", "about": {"tags": ["t"]}, "id": None}
    prompt = Prompt.from_text(tiny(), query, [example], template=template)
    assert text_of(tiny(), prompt.examples[0]) == "{input}|{x}|7|{context}=b\n\n"
    assert text_of(tiny(), prompt.query) == "|{x}|t|q="
    assert prompt.stop == ("\n\n",)


@pytest.mark.parametrize(
    ("query", "examples", "cause"),
    [
        ("q", [{"input": "a", "output": "b", "c": "1"}], "the query has no 'c'"),
        ({"input": "q", "c": "1"}, [("a", "b")], "example 0 has no 'c'"),
        ("", [{"input": "a", "output": "b", "c": "1"}, ("a", "b")], "example 1 has no 'c'"),
        ({"input": "q", "c": None}, [], "query's c must be text"),
    ],
)
def test_a_column_that_only_some_have_is_refused(query, examples, cause):
    with pytest.raises(ValueError, match=cause):
        Prompt.from_text(tiny(), query, examples, template="{c} {input} {output}")
