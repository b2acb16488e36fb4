"""Saving a classifier, and loading it only for its own model."""

import dataclasses
import json
import math

import pytest

import dllm_fast
from dllm_fast import Classifier
from tests.classifier.pools import pocket, pool
from tests.support import ROOT, tiny

STORED = ROOT / "tests/stored/classifier-v1.json"
TEXTS, LABELS = pool(12)
NEW, GOLDS = pool(6, seed=1)


@pytest.mark.parametrize(
    "wording", [{}, {"chat": False}, {"template": "{input} > {output}", "instruction": "Sort."}]
)
def test_a_loaded_classifier_gives_the_same_probabilities(tmp_path, wording):
    fitted = Classifier(pocket(), **wording).fit(TEXTS, [label == "sum" for label in LABELS])
    fitted.save(tmp_path / "saved.json")
    loaded = Classifier.load(tmp_path / "saved.json", pocket())
    assert (loaded.predict_proba(NEW) == fitted.predict_proba(NEW)).all()
    assert loaded.classes_.dtype == bool
    for name in ("examples_", "position_", "cv_accuracy_"):
        assert getattr(loaded, name) == getattr(fitted, name)


def test_the_first_format_gives_the_probabilities_that_it_gave_when_it_was_saved():
    loaded = Classifier.load(STORED, pocket())
    assert loaded.predict(NEW).tolist() == GOLDS
    assert loaded.predict_proba(["AB + 1"])[0] == pytest.approx([0.0745, 0.6017, 0.3238], abs=2e-3)


def test_another_model_or_dtype_is_refused():
    with pytest.raises(ValueError, match=r"fitted on pocket, and .* differs in its weights"):
        Classifier.load(STORED, tiny())
    with pytest.raises(ValueError, match="differs in its dtype"):
        Classifier.load(STORED, dllm_fast.load("pocket", "cpu", "bfloat16"))


def test_a_model_with_no_fingerprint_is_known_by_its_predictions(tmp_path):
    def by_hand(scale):
        def forward(ids, positions):
            return scale * pocket().forward(ids, positions)

        return dataclasses.replace(pocket(), forward=forward, name="", fingerprint="")

    Classifier(by_hand(1)).fit(TEXTS[:3], LABELS[:3]).save(path := tmp_path / "saved.json")
    assert math.isnan(Classifier.load(path, by_hand(1)).cv_accuracy_)
    with pytest.raises(ValueError, match="differs in its predictions"):
        Classifier.load(path, by_hand(1.5))


def test_saving_replaces_only_a_classifier(tmp_path):
    loaded, path = Classifier.load(STORED, pocket()), tmp_path / "mine.json"
    loaded.save(path)
    loaded.save(path)
    assert path.read_bytes() == STORED.read_bytes()
    path.write_text('{"mine": 1}')
    with pytest.raises(ValueError, match="is no classifier that dllm-fast wrote"):
        loaded.save(path)
    assert path.read_text() == '{"mine": 1}'


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"format": "dllm-fast calibration"}, "not written by Classifier.save"),
        ({"version": 2, "weights": "new"}, "it has version 2, and we read up to 1"),
        ({"bias": [0.0]}, "a row for each class"),
        ({"tokens": "all"}, r"\$.tokens"),
        ({"position": 9}, "its position"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, change, cause):
    (path := tmp_path / "saved.json").write_text(
        json.dumps(json.loads(STORED.read_text()) | change)
    )
    with pytest.raises(ValueError, match=f"saved.json is no usable classifier: .*{cause}"):
        Classifier.load(path, pocket())


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_an_editor_saved_again_loads(tmp_path, encoding):
    text = json.dumps(json.loads(STORED.read_text()), indent=2)
    (path := tmp_path / "saved.json").write_text(text, encoding, newline="\r\n")
    assert Classifier.load(path, pocket()).predict(NEW).tolist() == GOLDS
