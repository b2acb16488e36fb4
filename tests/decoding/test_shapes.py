"""What `regex=` is taken to mean, and the settings and models that can't go with a grammar."""

import dataclasses
import re
import subprocess
import sys

import pytest

from dllm_fast import Prompt, Sampler, route
from dllm_fast.routing.options import Options
from dllm_fast.routing.resolve import resolve
from tests.support import tiny
from tests.tokenizers import model_of


def grammar(**settings):
    return resolve(tiny(), "q", (), Options.read(gen_length=4, **settings)).grammar


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    ("regex", "error"),
    [
        ("", "isn't empty"),
        (re.compile("a"), "must be a pattern, as text"),
        ("(a", "is not valid: missing"),
        (r"(a)\1", "backreferences"),
        (r"a\b", "lookarounds"),
        ("(?x)a # b", r"has '\(\?x'"),
        ("[^+--a]", "has '--'"),
        ("a++a", r"has '\+\+'"),
        (r"[^\s\S]", "no token matches"),
        ("a" * 10_001, "the limit is 10,000"),
    ],
    ids=lambda x: str(x)[:12],
)
def test_a_bad_pattern_is_refused(regex, error):
    with pytest.raises(ValueError, match=f"^regex .*{error}"):
        grammar(regex=regex, template="{input}\n{output}")


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        (dict(schema=True), "regex"),
        (dict(choices=["a", "b"]), "choices"),
        (dict(template="{input} {a}", blanks={"a": 2}), "blanks"),
        (dict(sampler=Sampler(order="entropy")), "order 'entropy'"),
        (dict(sampler=Sampler(order=lambda c, t, m: c)), r"order '<lambda>\(\)'"),
        (dict(sampler=Sampler(ban_eos=True)), "ban_eos"),
        (dict(sampler=Sampler(defer_eos=True)), "defer_eos"),
    ],
)
def test_a_setting_that_cannot_apply_is_refused_by_name(settings, named):
    with pytest.raises(ValueError, match=f"so {named} can't apply"):
        Options.read(regex="a", **settings)


def test_a_model_or_a_prompt_that_cannot_be_used_is_refused():
    wordpiece = model_of("wordpiece").tokenizer
    for changes, error in (
        (dict(tokenizer=wordpiece), "can't use this model's tokenizer, .* WordPiece"),
        (dict(tokenizer=None), "regex needs a model with a tokenizer"),
        (dict(eos_ids=()), "and eos_ids"),
    ):
        with pytest.raises(ValueError, match=error):
            route(dataclasses.replace(tiny(), **changes), Prompt([1]), gen_length=2, regex="a")
    prompt = Prompt.from_text(tiny(), "q", template="{input} {a}", blanks={"a": 2})
    with pytest.raises(ValueError, match="so blanks can't apply"):
        route(tiny(), prompt, regex="a")


@pytest.mark.filterwarnings("ignore::FutureWarning")  # of re, about what sets may come to mean
@pytest.mark.parametrize(
    "pattern",
    [
        *(r"\w", r"\W", r"[^\w-]", r"\s", r"[\S]", r"\d", r"\D", ".", "(?i)é", r"^a\Z", "a{,2}"),
        *("{a}", "a{}", r"\{2}", "[[:a]", "[a&&b]", "[~~/]", "[]a]", "[^]a]", r"\<", "/", "\n"),
        *(r"\\w", r"\++", "[+]+", '"', "\\\n", "a|", r"\/", "\t"),
    ],
)
def test_a_pattern_means_what_it_does_in_python(pattern):
    texts = [
        *'aAbÉ_-1٣½\u0301 \x1c\xa0\n\r\t[]:&~/<"+',
        "",
        "aa",
        "aaa",
        "{a}",
        "a{}",
        "{2}",
        r"\w",
    ]
    matches = grammar(regex=pattern).matches
    assert [*filter(matches, texts)] == [text for text in texts if re.fullmatch(pattern, text)]


def test_only_a_grammar_needs_llguidance():
    code = "import sys; from dllm_fast.decoding import grammar; print('llguidance' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
