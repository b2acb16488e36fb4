"""`Classifier` as a user calls it."""

import dataclasses
import math

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from dllm_fast import Classifier, Model, Prompt, Sampler, decode
from dllm_fast.classifier import estimator
from dllm_fast.classifier.features import Describer
from dllm_fast.routing.options import Options
from tests.classifier.pools import pocket, pool
from tests.engine.device import graphed_twins
from tests.scripted import EXAMPLES, watched
from tests.support import tiny

TEXTS, LABELS = pool(24)
NEW, GOLDS = pool(9, seed=1)


def test_it_labels_new_texts_and_says_what_to_expect():
    shares = []
    fitted = Classifier(pocket()).fit(TEXTS, LABELS, shares.append)
    probabilities = fitted.predict_proba(NEW)
    assert fitted.classes_.tolist() == ["grid", "sum", "word"]
    assert (
        fitted.predict(NEW).tolist() == GOLDS == fitted.classes_[probabilities.argmax(1)].tolist()
    )
    assert probabilities.sum(1) == pytest.approx(1)
    assert fitted.cv_accuracy_ == 1
    assert {label for _, label in fitted.examples_} == set(LABELS)
    assert shares == pytest.approx(np.arange(1, 73) / 72)  # 24 rows at three placements
    assert fitted.predict_proba([]).shape == (0, 3)


def test_scikit_learn_clones_it_without_copying_the_model():
    classifier = Classifier(pocket(), positions=[-1], instruction="Sort these.")
    assert clone(classifier).model is pocket()
    assert clone(classifier).get_params() == classifier.get_params()
    pipeline = make_pipeline(FunctionTransformer(np.char.upper), classifier)
    assert cross_val_score(pipeline, np.char.lower(TEXTS), LABELS, cv=2).tolist() == [1, 1]
    with pytest.raises(NotFittedError):
        classifier.predict(NEW)


@pytest.mark.parametrize(
    "names",
    [(7, -1, 3), (2.0, 0.0, 1.0), ("世界", "\U0001f600", "a long {input} label\n[MASK]")],
)
def test_labels_come_back_as_they_were_given_whatever_their_tokens(names):
    renamed = dict(zip(("word", "sum", "grid"), names, strict=True))
    fitted = Classifier(pocket(), positions=[-1]).fit(TEXTS, pd.Series(LABELS).map(renamed))
    found = fitted.predict(NEW).tolist()
    assert found == [renamed[gold] for gold in GOLDS]
    assert type(found[0]) is type(names[0])


def test_a_class_with_one_row_is_shown_and_learned():
    rows = [(x, y) for x, y in zip(TEXTS, LABELS, strict=True) if y != "grid"]
    fitted = Classifier(pocket()).fit(*zip(*rows, (TEXTS[2], "grid"), strict=True))
    assert (TEXTS[2], "grid") in fitted.examples_
    assert fitted.predict(TEXTS[:3]).tolist() == ["word", "sum", "grid"]
    assert fitted.cv_accuracy_ == pytest.approx(13 / 14)  # no other row could teach that one


@pytest.mark.parametrize("count", [1, 2, 3])
def test_a_row_for_each_class_is_enough_but_gives_no_estimate(count):
    fitted = Classifier(pocket()).fit(TEXTS[:count], LABELS[:count])
    assert fitted.predict(TEXTS[:count]).tolist() == LABELS[:count]
    assert math.isnan(fitted.cv_accuracy_)


def test_copies_of_a_row_do_not_flatter_the_estimate():
    words = pool(60)[0][::3]
    labels = np.random.default_rng(0).integers(2, size=len(words)).tolist()  # nothing to learn
    fitted = Classifier(pocket(), positions=[-1]).fit(words * 5, labels * 5)
    assert fitted.cv_accuracy_ < 0.75


def test_the_examples_and_the_commonest_text_get_their_own_labels():
    texts, labels = [*TEXTS, *["OK"] * 30], [*LABELS, *["sum"] * 30]
    fitted = Classifier(pocket(), positions=[-1]).fit(texts, labels)
    assert "OK" not in dict(fitted.examples_)
    assert fitted.score(texts, labels) == 1
    texts, labels = TEXTS[:6] * 3, LABELS[:6] * 3  # so the examples must be texts that recur
    assert fitted.fit(texts, labels).score(texts, labels) == 1


def test_the_pool_picks_the_placement_at_which_the_model_sees_the_text(monkeypatch):
    """This model reads only a row's first token, which is the text's if the text leads."""
    monkeypatch.setattr(estimator, "_TRIAL_ROWS", 10)
    monkeypatch.setattr(estimator, "_TOKEN_ROWS", 4)
    wording = dict(template="{input}={output}")
    start = Prompt.from_text(pocket(), "A", **wording).row(0, 1, 0).query.start

    def forward(ids, positions):
        return 5.0 * torch.nn.functional.one_hot(ids[:, start : start + 1], 1024)

    model = dataclasses.replace(pocket(), forward=forward)
    texts = [f"{first}{i}" for i in range(12) for first in "AB"]
    fitted = Classifier(model, **wording).fit(texts, ["x", "y"] * 12)
    assert (fitted.position_, fitted.cv_accuracy_) == (0, 1)
    assert fitted.predict(["B99", "A99"]).tolist() == ["y", "x"]


def test_each_text_takes_one_row_and_the_examples_are_computed_once(monkeypatch):
    net, prefills = pocket().forward, []
    prefill = net.prefill
    net.shared_prompts.trim(0)
    monkeypatch.setattr(net, "prefill", lambda *given: prefills.append(1) or prefill(*given))
    Classifier(pocket(), positions=[-1]).fit(TEXTS, LABELS).predict(NEW)
    assert len(prefills) == 1
    model, passes = watched(pocket())
    assert Classifier(model, positions=[-1]).fit(TEXTS, LABELS).predict(NEW).tolist() == GOLDS
    assert sum(map(len, passes)) == len(TEXTS) + len(NEW)


@pytest.mark.parametrize("position", [0, 2, 4])
def test_the_features_are_the_log_probabilities_that_choices_read(family, position):
    model, options = tiny(family), Options.read(template="{input}={output}")
    tokens = np.array(model.tokenizer.convert_tokens_to_ids(["1", "2"]))
    describer = Describer(model, options, EXAMPLES, position)
    (whole,) = describer.describe(["7 - 1"], None)
    (some,) = dataclasses.replace(describer, tokens=tokens).describe(["7 - 1"], None)
    assert some.features == pytest.approx(whole.features[tokens], abs=1e-5)
    settings = dict(template=options.template, sampler=Sampler(share_examples=True))
    odds = decode(model, "7 - 1", EXAMPLES, position, choices=["1", "2"], **settings).probabilities
    assert some.features[0] - some.features[1] == pytest.approx(
        math.log(odds["1"] / odds["2"]), abs=1e-4
    )


def test_the_cuda_branch_gives_the_same_features(family, monkeypatch):
    with graphed_twins(family, monkeypatch) as (*twins, _):
        models = (dataclasses.replace(tiny(family), forward=twin.forward) for twin in twins)
        describers = (Describer(x, Options.read(), EXAMPLES, 1, np.arange(9)) for x in models)
        plain, graphed = ([x.features for x in d.describe(NEW, None)] for d in describers)
    np.testing.assert_allclose(graphed, plain, atol=1e-4)


def test_a_table_fills_the_templates_other_columns():
    def table(texts):
        return pd.DataFrame({"input": "A", "Note": texts})

    classifier = Classifier(pocket(), template="{input} {note} {output}", positions=[-1])
    assert classifier.fit(table(TEXTS), LABELS).predict(table(NEW)).tolist() == GOLDS
    with pytest.raises(ValueError, match="the text has no 'note'"):
        classifier.set_params(shots=0).fit(table(TEXTS), LABELS).predict(NEW)


def test_a_table_of_one_column_is_a_list():
    table = pd.DataFrame({"text": TEXTS, "label": LABELS})
    fitted = Classifier(pocket(), positions=[-1]).fit(table[["text"]], table[["label"]])
    assert fitted.predict(np.array(NEW)[:, None]).tolist() == GOLDS


def test_examples_leave_room_for_the_longest_text():
    model = dataclasses.replace(pocket(), max_length=80, trained_length=None)
    texts, labels = [*TEXTS, "A" * 60], [*LABELS, "word"]
    fitted = Classifier(model, chat=False).fit(texts, labels)
    assert len(fitted.examples_) < 3
    assert fitted.predict(texts[-1:]).tolist() == ["word"]
    with pytest.raises(ValueError, match=r"text \d+: .* fit with fewer shots"):
        Classifier(model, chat=False, shots=4).fit(texts, labels)
    with pytest.raises(ValueError, match=r"text 1: .*; shorten the query$"):
        fitted.predict(["A", "A" * 200])


@pytest.mark.parametrize(
    ("texts", "labels", "cause"),
    [
        ("ab", "xy", "texts must be a list of texts, got str"),
        (["a", "b"], "xy", "labels must be a list of labels, got str"),
        (["a", "b"], ["x"], "got 2 texts and 1 labels"),
        ([], [], "got 0 texts"),
        (["a", " "], ["x", "y"], "text 1 is empty"),
        (["a", math.nan], ["x", "y"], "text 1 is NaN"),
        ([["a", "b"], ["b", "c"]], ["x", "y"], "text 0 must be text"),
        (
            pd.DataFrame({"text": ["a"], "id": [1]}),
            ["x"],
            "text 0 is a mapping, so it needs an 'input'",
        ),
        (["a", "b"], ["x", None], "label 1 must be text or a whole number, got None"),
        (["a", "b"], ["x", " "], "label 1 must be text"),
        (["a", "b"], [1, math.nan], "label 1 must be text or a whole number, got nan"),
        (["a", "b"], [0.5, 1], "label 0 must be text or a whole number, got 0.5"),
        (["a", "b"], ["1", 1], "labels mix text and numbers"),
        (["a"] * 1001, range(1001), "1,001 classes, and the limit is 1,000"),
        (["a", "a" * 5000], ["x", "y"], "text 1: .*; shorten the query$"),
    ],
)
def test_a_bad_pool_is_refused_before_any_pass(texts, labels, cause):
    model, passes = watched(dataclasses.replace(pocket(), max_length=1000))
    with pytest.raises(ValueError, match=cause):
        Classifier(model).fit(texts, labels)
    assert not passes


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (dict(model="pocket"), "model must be a dllm_fast.Model"),
        (dict(model=Model(mask_id=0)), "has no forward"),
        (dict(shots=25), "with 24 distinct texts, shots"),
        (dict(positions=[5]), "with 4 examples, a position"),
        (dict(template="{input}"), "template must hold"),
        (dict(seed=None), "seed"),
    ],
)
def test_a_bad_argument_is_named(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        Classifier(**{"model": pocket()} | arguments).fit(TEXTS, LABELS)


@pytest.mark.slow
def test_real_weights_learn_labels_whose_names_mean_nothing(modernbert):
    animals = ["dog", "cat", "horse", "sheep", "rabbit", "tiger", "mouse", "goat", "wolf", "bear"]
    cities = [
        "Paris",
        "Tokyo",
        "Cairo",
        "Berlin",
        "Madrid",
        "Lima",
        "Oslo",
        "Rome",
        "Dublin",
        "Vienna",
    ]
    fitted = Classifier(modernbert).fit(animals[:7] + cities[:7], [0] * 7 + [1] * 7)
    assert fitted.predict(animals[7:] + cities[7:]).tolist() == [0] * 3 + [1] * 3
