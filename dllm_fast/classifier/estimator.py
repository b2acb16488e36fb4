"""`Classifier`, the scikit-learn estimator."""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from dllm_fast.checks import check_int
from dllm_fast.classifier import saved
from dllm_fast.classifier.features import Described, Describer
from dllm_fast.classifier.pool import read_labels, read_texts, split_pool
from dllm_fast.classifier.readout import Readout, cross_validate, fit_readout
from dllm_fast.decoding.history import Floats
from dllm_fast.formats.rows import Input, Pairs, texts_of
from dllm_fast.models.identity import differing_part
from dllm_fast.models.model import Model
from dllm_fast.prompts.choices import Choices
from dllm_fast.prompts.room import PromptTooLong
from dllm_fast.prompts.wording import SEPARATOR, TEMPLATE, is_default
from dllm_fast.routing.choices import chosen_placements
from dllm_fast.routing.options import Options
from dllm_fast.routing.resolve import checked_positions
from dllm_fast.routing.results import RouteResult

Texts = Iterable[str | Mapping[str, Any]]
_TOKENS = 1024  # whose log-probabilities are the features
_TOKEN_ROWS = 64  # the rows that pick those tokens
_TRIAL_ROWS = 256  # the rows that pick the placement
_MOST_PROMPT_TOKENS = 2048  # with the default number of examples
_PROBE_TOLERANCE = 0.05  # the mean change of a log-probability that rounding can explain


class Classifier(ClassifierMixin, BaseEstimator):
    """Learns to label texts from a pool of labelled ones. It needs the `labels` extra.

    A few rows of the pool become a prompt's examples, which are computed once. Each row then takes
    one pass, and a logistic regression learns its label from the model's prediction at the mask.
    This is a scikit-learn estimator, so it works in `cross_val_score` and in a `Pipeline`.

    Args:
        model: From `load`, `adapt` or `Model`. Clones share it.
        template: As for `route`, like `separator`, `instruction`, `chat` and `backend`.
        shots: The number of examples. By default one for each class, from 4 to 32, and fewer if
            the pool is tiny or they would leave a text too little room.
        positions: The placements among which the pool picks one. By default the first, the middle
            one and the last.
        seed: Fixes the examples and the folds.
        token_budget: As for `route_many`.

    Attributes:
        classes_: The sorted labels, in the order of the columns of `predict_proba`.
        cv_accuracy_: The share of the pool that was labelled right in five-fold cross-validation.
            The examples are not among the rows that are tested. It is NaN if no row could be.
        examples_: The (input, output) pairs in the prompt.
        position_: The number of those examples that stand before a text.

    >>> from dllm_fast import load
    >>> texts = ["ABBA", "CAFE", "DEAD", "FACE", "BEEF", "1 + 2", "30 + 4", "7 + 7", "5 + 61"]
    >>> classifier = Classifier(load("pocket")).fit(texts, ["word"] * 5 + ["sum"] * 4)
    >>> classifier.predict(["FADE", "12 + 3"]).tolist()
    ['word', 'sum']
    """

    def __init__(
        self,
        model: Model,
        *,
        template: str = TEMPLATE,
        separator: str = SEPARATOR,
        instruction: str = "",
        chat: bool | None = None,
        shots: int | None = None,
        positions: Sequence[int] | None = None,
        seed: int = 0,
        backend: str | None = None,
        token_budget: int | None = None,
    ) -> None:
        self.model = model
        self.template = template
        self.separator = separator
        self.instruction = instruction
        self.chat = chat
        self.shots = shots
        self.positions = positions
        self.seed = seed
        self.backend = backend
        self.token_budget = token_budget

    def fit(
        self,
        texts: Texts,
        labels: Iterable[saved.Label],
        progress: Callable[[float], object] | None = None,
    ) -> Self:
        """Learn from labelled texts, and return this classifier.

        Args:
            texts: Each is text, or a mapping with an "input" and the template's other columns. A
                DataFrame with those columns will do.
            labels: Texts or whole numbers, of at most 1,000 classes.
            progress: Called after each row with the share of the model's work that is done.
        """
        check_int("seed", self.seed, 0)
        options = self._options()
        inputs = read_texts(texts, self.template)
        classes, targets = read_labels(labels, len(inputs))
        bare = Describer(self.model, options, [], position=0, columns=tuple(texts_of(inputs[0])))
        pairs = [(x, str(classes[target])) for x, target in zip(inputs, targets, strict=True)]
        examples, rows, folds = split_pool(pairs, self.shots, self.seed, _room(bare, inputs))
        targets = targets[rows]
        wanted = [0, len(examples) // 2, -1] if self.positions is None else self.positions
        positions = checked_positions(wanted, len(examples))

        trial = slice(_TRIAL_ROWS)
        total, done = len(rows) + (len(positions) - 1) * len(rows[trial]), 0

        def features_of(describer: Describer, some: Sequence[int]) -> Iterator[Floats]:
            nonlocal done
            for features in self._features(describer, {i: inputs[i] for i in some}):
                yield features.astype(np.float32)
                done += 1
                if progress is not None:
                    progress(done / total)

        def try_position(position: int) -> tuple[Describer, list[Floats]]:
            """Pick the likeliest tokens at a placement, and describe the trial's rows by them."""
            describer = replace(bare, examples=examples, position=position)
            whole = list(features_of(describer, rows[:_TOKEN_ROWS]))
            tokens = np.argsort(-sum(map(np.exp, whole)), kind="stable")[:_TOKENS]
            describer = replace(describer, tokens=tokens)
            rest = features_of(describer, rows[trial][_TOKEN_ROWS:])
            return describer, [*(row[tokens] for row in whole), *rest]

        trials = [try_position(position) for position in reversed(positions)]  # the last wins a tie
        score = cross_validate([np.array(x) for _, x in trials], targets[trial], folds[trial])
        describer, tried = trials[score.candidate]
        features = np.array([*tried, *features_of(describer, rows[len(tried) :])])
        if len(features) > len(tried):
            score = cross_validate([features], targets, folds)
        readout = fit_readout(features, targets, score.strength)
        return self._set_fitted(describer, readout, classes, score.accuracy)

    def predict_proba(self, texts: Texts) -> NDArray[np.float64]:
        """Return each text's probability of each of `classes_`, as [texts, classes]."""
        check_is_fitted(self)
        inputs = read_texts(texts, self._describer.template)
        features = self._features(self._describer, dict(enumerate(inputs)))
        rows = [self._readout.probabilities(row) for row in features]
        return np.reshape(rows, (-1, len(self.classes_)))

    def predict(self, texts: Texts) -> NDArray[Any]:
        """Return each text's likeliest label."""
        best = self.predict_proba(texts).argmax(1)
        return self.classes_[best]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the classifier as JSON. The file holds the examples' text, and no other row."""
        check_is_fitted(self)
        describer, accuracy = self._describer, self.cv_accuracy_
        model, options = describer.model, describer.options
        assert describer.tokens is not None
        content = saved.SavedClassifier(
            model=saved.SavedModel(model.name, model.fingerprint, model.dtype, self._probe()),
            template=None if is_default(options.template) else str(options.template),
            separator=None if is_default(options.separator) else str(options.separator),
            instruction=str(options.instruction),
            chat=bool(options.for_model(model).chat),
            examples=[(x if isinstance(x, str) else dict(x), y) for x, y in describer.examples],
            position=describer.position,
            columns=list(describer.columns),
            classes=self.classes_.tolist(),
            cv_accuracy=None if math.isnan(accuracy) else accuracy,
            tokens=describer.tokens.tolist(),
            weights=self._readout.weights.tolist(),
            bias=self._readout.bias.tolist(),
        )
        saved.write(path, content)

    @classmethod
    def load(cls, path: str | os.PathLike[str], model: Model) -> Self:
        """Read a saved classifier. `model` must be the one that it was fitted on, in that dtype."""
        content = saved.read(path)
        loaded = cls(
            model,
            template=TEMPLATE if content.template is None else content.template,
            separator=SEPARATOR if content.separator is None else content.separator,
            instruction=content.instruction,
            chat=content.chat,
        )
        examples: Pairs = list(content.examples)
        tokens, columns = np.array(content.tokens), tuple(content.columns)
        describer = Describer(model, loaded._options(), examples, content.position, tokens, columns)
        readout = Readout(np.array(content.weights), np.array(content.bias))
        accuracy = math.nan if content.cv_accuracy is None else content.cv_accuracy
        loaded._set_fitted(describer, readout, np.array(content.classes), accuracy)
        if part := loaded._difference_from(content.model):
            raise ValueError(
                f"this classifier was fitted on {content.model.name or 'another model'}, and "
                f"{model.name or 'this one'} differs in its {part}; use that model, or fit again"
            )
        return loaded

    def __sklearn_clone__(self) -> Self:
        return type(self)(**self.get_params(deep=False))  # the default would copy the weights

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.string, tags.input_tags.two_d_array = True, False
        return tags

    def _route_many(self, texts: Iterable[object]) -> Iterator[RouteResult | Exception]:
        """Yield what `route_many` would with the classes as its choices, for `route --fit`."""
        for found in self._describer.describe(texts, self.token_budget):
            if isinstance(found, Exception):
                yield found
                continue
            assert found.plan.choice_tokens is not None
            (mask,) = found.plan.choice_tokens.each
            choices = Choices(tuple(mask._replace(text=str(x)) for x in self.classes_), asked=True)
            shares = self._readout.probabilities(found.features[None])
            decodes = chosen_placements(found.plan, choices, shares, np.ones(1), cached_tokens=0)
            yield RouteResult(self.position_, decodes.placements)

    def _options(self) -> Options:
        names = "template", "separator", "instruction", "chat", "backend"
        return Options.read(**{name: getattr(self, name) for name in names})

    def _set_fitted(
        self, describer: Describer, readout: Readout, classes: NDArray[Any], accuracy: float
    ) -> Self:
        self._describer, self._readout = describer, readout
        self.classes_, self.cv_accuracy_ = classes, accuracy
        self.examples_, self.position_ = list(describer.examples), describer.position
        return self

    def _features(self, describer: Describer, inputs: Mapping[int, Input]) -> Iterator[Floats]:
        """Yield the features of each input. An error names the input by its key."""
        outcomes = describer.describe(inputs.values(), self.token_budget)
        for i, found in zip(inputs, outcomes, strict=True):
            if isinstance(found, PromptTooLong):
                raise PromptTooLong(f"text {i}: {found}") from None
            if not isinstance(found, Described):
                raise found
            yield found.features

    def _probe(self) -> list[float]:
        """Return the features of a fixed text, if no fingerprint can recognise the model."""
        if self._describer.model.fingerprint:
            return []
        text = dict.fromkeys(self._describer.columns, "1")
        return next(self._features(self._describer, {0: text})).tolist()

    def _difference_from(self, then: saved.SavedModel) -> str | None:
        """Return the first part in which this classifier's model differs from a saved one."""
        now = self.model
        if part := differing_part(then.name, then.fingerprint, now.name, now.fingerprint):
            return part
        if then.dtype != now.dtype:
            return "dtype"
        probe = self._probe()
        if len(probe) != len(then.probe):
            return "fingerprint"
        changed = probe and np.abs(np.subtract(probe, then.probe)).mean() > _PROBE_TOLERANCE
        return "predictions" if changed else None


def _room(bare: Describer, inputs: Sequence[Input]) -> Callable[[Pairs], bool]:
    """Check that each text fits the model, and return a test of whether examples leave room.

    Examples leave room for the pool's longest text, and take at most half of the context.
    """
    lengths = []
    for i, given in enumerate(inputs):
        try:
            lengths.append(bare.plan(given).prompt.length)
        except PromptTooLong as error:
            raise PromptTooLong(f"text {i}: {error}") from None
    model, longest = bare.model, inputs[int(np.argmax(lengths))]
    context = model.trained_length or model.max_length or math.inf

    def fits(examples: Pairs) -> bool:
        try:
            length = replace(bare, examples=examples).prompt(longest).length
        except PromptTooLong:
            return False
        return length < context and length - max(lengths) <= min(context / 2, _MOST_PROMPT_TOKENS)

    return fits
