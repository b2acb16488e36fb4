"""Learns a linear readout from features to classes, and judges it by cross-validation.

Each row is centred, since only the differences between its log-probabilities describe the text.
The columns are then standardised and partly whitened: a principal component of variance v is
divided by sqrt(v + 3 mean(v)). That keeps the few directions in which all tokens move together
from drowning the rest, which matters most when the classes are many. A logistic regression follows.
Every step is linear, so the whole readout folds into one matrix.
"""

import math
import warnings
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import softmax
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression

from dllm_fast.decoding.history import Floats
from dllm_fast.models.forward.packed_batch import Ints

FOLDS, NEVER_HELD = 5, -1  # the fold of a row that is only ever learned from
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
    """What cross-validation chose, and how well such a choice does."""

    candidate: int
    strength: float
    accuracy: float  # NaN if no row could be held out


def fit_readout(features: Floats, targets: Ints, strength: float) -> Readout:
    """Fit on all rows. `targets` numbers the classes from 0, and has each at least once."""
    return next(_readouts(features, targets, [strength]))


def cross_validate(candidates: Sequence[Floats], targets: Ints, folds: Ints) -> Validation:
    """Choose among sets of features, and a strength, by the log loss on held-out folds.

    The log loss also calibrates the probabilities. The first candidate wins a tie. For the
    accuracy, each fold is scored under the choice that the other folds would make, so that the
    choice doesn't flatter it. A row whose class has no row in another fold counts as wrong.
    """
    scores = []  # [folds, candidates x strengths, 2]
    for fold in range(FOLDS):
        train = folds != fold
        classes, train_targets = np.unique(targets[train], return_inverse=True)
        if (test := ~train & np.isin(targets, classes)).any():
            golds = np.searchsorted(classes, targets[test])
            fits = ((x, _readouts(x[train], train_targets, _STRENGTHS)) for x in candidates)
            scores.append([_score(fit, x[test], golds) for x, own in fits for fit in own])
    if not scores:
        return Validation(0, _UNTRIED_STRENGTH, math.nan)
    losses, right = np.array(scores).transpose(2, 0, 1)
    candidate, strength = divmod(int(losses.sum(0).argmin()), len(_STRENGTHS))
    chosen_by_others = (losses.sum(0) - losses).argmin(1)
    hits = right[np.arange(len(right)), chosen_by_others].sum()
    return Validation(candidate, _STRENGTHS[strength], float(hits / (folds != NEVER_HELD).sum()))


def _score(readout: Readout, features: Floats, golds: Ints) -> tuple[float, int]:
    """Return the summed log loss of some rows, and how many of them are right."""
    found = readout.probabilities(features)
    of_golds = np.maximum(found[np.arange(len(golds)), golds], _LEAST_PROBABILITY)
    return -np.log(of_golds).sum(), (found.argmax(1) == golds).sum()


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
