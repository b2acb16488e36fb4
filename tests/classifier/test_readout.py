"""The readout, on features whose true probabilities are known."""

import numpy as np
import pytest
from scipy.special import softmax

from dllm_fast.classifier.readout import cross_validate, fit_readout


def draw(count, classes, seed):
    """Return Gaussian features with a shift for each row, their classes, and the true odds."""
    centres = np.random.default_rng(0).normal(size=(classes, 12)) * 0.4
    rng = np.random.default_rng(seed)
    targets = np.arange(count) % classes
    features = centres[targets] + rng.normal(size=(count, 12))
    differences = features[:, None] - centres
    differences -= differences.mean(2, keepdims=True)  # the shift hides this direction
    truth = softmax(-(differences**2).sum(2) / 2, axis=1)
    return features + 10 * rng.normal(size=(count, 1)) - 20, targets, truth


@pytest.mark.parametrize("classes", [2, 4])
def test_its_probabilities_and_its_estimate_are_near_the_true_ones(classes):
    features, targets, _ = draw(600, classes, seed=1)
    score = cross_validate([features], targets, np.arange(600) // classes % 5)
    new, golds, truth = draw(4000, classes, seed=2)
    found = fit_readout(features, targets, score.strength).probabilities(new)
    assert np.abs(found - truth).mean() < 0.05
    assert score.accuracy == pytest.approx((found.argmax(1) == golds).mean(), abs=0.05)


def test_choosing_among_many_candidates_does_not_flatter_the_estimate():
    rng, targets = np.random.default_rng(0), np.arange(20) % 2
    draws = ([*rng.normal(size=(6, 20, 2))] for _ in range(6))
    estimates = [cross_validate(noise, targets, np.arange(20) // 4).accuracy for noise in draws]
    assert np.mean(estimates) < 0.58  # the best of six on the same folds would get about 0.65


def test_features_that_never_vary_give_the_classes_shares():
    readout = fit_readout(np.full((8, 5), -3.0), np.array([0] * 6 + [1] * 2), strength=30)
    assert readout.probabilities(np.arange(5.0)) == pytest.approx([0.75, 0.25], abs=1e-3)
