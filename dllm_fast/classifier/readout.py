"""Learns a linear readout from features to classes, and judges it by cross-validation.

Each row is centred, since only the differences between its log-probabilities describe the text.
The columns are then standardised and partly whitened: a principal component of variance v is
divided by sqrt(v + 3 mean(v)). That keeps the few directions in which all tokens move together
from drowning the rest, which matters most when the classes are many. A logistic regression follows.
Every step is linear, so the whole readout folds into one matrix.
"""

import warnings
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import softmax
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression

from dllm_fast.decoding.history import Floats
from dllm_fast.models.forward.packed_batch import Ints

FOLDS = 5
# The candidates for scikit-learn's C, where a row has a mean squared length of 1.
_STRENGTHS = tuple(np.geomspace(1, 3000, 8))
_UNTRIED_STRENGTH = 30.0  # for a pool that is too small to cross-validate
_SHRINKAGE = 3.0
_NOISE = 1e-3  # a log-probability that varies by less than this shows only rounding
_LEAST_PROBABILITY = 1e-6  # bounds the loss of a single row, whose label may be wrong


class Readout(NamedTuple):
    """A linear map from features to the classes' logits."""

    weights: Floats  # [classes, features]
    bias: Floats  # [classes]

    def probabilities(self, features: Floats) -> Floats:
        return softmax(features @ self.weights.T + self.bias, axis=-1)


class Validation(NamedTuple):
    """How the best strength did on rows that were held out."""

    log_loss: float
    accuracy: float  # NaN if no row could be held out
    strength: float


def fit_readout(features: Floats, targets: Ints, strength: float) -> Readout:
    """Fit on all rows. `targets` numbers the classes from 0, and has each at least once."""
    return next(_readouts(features, targets, [strength]))


def cross_validate(features: Floats, targets: Ints, folds: Ints) -> Validation:
    """Find the strength with the least log loss on held-out folds, which also calibrates it.

    A held-out row whose class has no other row counts as wrong, and adds nothing to the loss.
    """
    losses, right, scored = np.zeros(len(_STRENGTHS)), np.zeros(len(_STRENGTHS)), 0
    for fold in np.unique(folds):
        held = folds == fold
        classes, train_targets = np.unique(targets[~held], return_inverse=True)
        known = held & np.isin(targets, classes)
        if not known.any():
            continue
        golds = np.searchsorted(classes, targets[known])
        scored += len(golds)
        for i, readout in enumerate(_readouts(features[~held], train_targets, _STRENGTHS)):
            found = readout.probabilities(features[known])
            of_golds = found[np.arange(len(golds)), golds]
            losses[i] -= np.log(np.maximum(of_golds, _LEAST_PROBABILITY)).sum()
            right[i] += (found.argmax(1) == golds).sum()
    if not scored:
        return Validation(np.inf, np.nan, _UNTRIED_STRENGTH)
    best = losses.argmin()
    return Validation(losses[best] / scored, right[best] / len(targets), _STRENGTHS[best])


def _readouts(features: Floats, targets: Ints, strengths: Sequence[float]) -> Iterator[Readout]:
    """Yield a readout for each strength. Each fit starts from the one before it."""
    if not targets.any():  # a single class
        yield from [Readout(np.zeros((1, features.shape[1])), np.zeros(1))] * len(strengths)
        return
    mean = features.mean(0, dtype=np.float64)
    projection = _whitening(features - mean)
    whitened = (features - mean) @ projection
    regression = LogisticRegression(warm_start=True, max_iter=200)
    for strength in strengths:
        # A weak penalty may stop early, and cross-validation judges the fit as it then stands.
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            # scikit-learn suspects a regression problem where most classes have few rows.
            warnings.filterwarnings("ignore", "The number of unique classes")
            regression.set_params(C=strength).fit(whitened, targets)
        weights, bias = regression.coef_ @ projection.T, regression.intercept_
        if len(weights) == 1:  # two classes get one row, for the odds of the second
            weights, bias = np.vstack((-weights, weights)) / 2, np.hstack((-bias, bias)) / 2
        yield Readout(weights, bias - weights @ mean)


def _whitening(deviations: Floats) -> Floats:
    """Return the [features, components] matrix that centres, standardises and whitens rows."""
    centred = deviations - deviations.mean(1, keepdims=True)
    scale = np.maximum(centred.std(0), _NOISE)
    _, singular, components = np.linalg.svd(centred / scale, full_matrices=False)
    variances = singular**2 / len(centred)
    damped = variances + _SHRINKAGE * max(variances.mean(), _NOISE)
    length = np.sqrt(max((variances / damped).sum(), _NOISE))
    projection = components.T / scale[:, None] / (np.sqrt(damped) * length)
    return projection - projection.mean(0)  # centring the columns here centres each row there
