"""Answers a query from a closed set of choices. Nothing is decoded: each choice is weighed.

The number of masks tells a model how long its answer is, so each choice is weighed under as many
masks as it has tokens. A likelihood favours short choices. So under "contrast", where lengths
differ, a choice counts for how much likelier the query makes each of its tokens, on average, than
an empty query does.
"""

from itertools import product, starmap

import numpy as np

from dllm_fast.decoding.history import Floats, History
from dllm_fast.decoding.scores import SCORES
from dllm_fast.engine.jobs import Program
from dllm_fast.prompts.choices import Choices
from dllm_fast.prompts.prompt import Prompt
from dllm_fast.routing.estimators import Candidate, Estimator, finite, likelihoods
from dllm_fast.routing.outputs import unstarted
from dllm_fast.routing.plan import Plan
from dllm_fast.routing.results import Decodes, Placement

# The choices' weights under an empty query, which queries with the same examples share. The value
# is None while some query is finding them.
Priors = dict[tuple[object, ...], Floats | None]
_MOST_PRIORS = 16  # queries with examples of their own would pile up


def weighing_choices(plan: Plan, priors: Priors) -> Program[Decodes]:
    """Find the probability of each choice at each placement."""
    choices = plan.choice_tokens
    assert choices is not None
    if not choices.asked:
        raise ValueError("the query is empty, so its choice would be a guess; fill or drop it")
    estimator = Estimator.of(plan, str(plan.weigh))
    passes, cached_tokens = np.zeros(len(plan.positions)), []

    def weigh(*prompts: Prompt) -> Program[list[Floats]]:
        """Return the choices' weights for each prompt, as [placements, choices]."""
        each = product(prompts, plan.positions, choices.ids)
        found = yield from likelihoods([*starmap(Candidate, each)], estimator, plan.model)
        shape = len(prompts), len(plan.positions), len(choices.ids)
        passes[:] += np.reshape(found.passes, shape).sum((0, 2))
        cached_tokens.append(min(found.cached_tokens))
        return list(finite(found.values).reshape(shape))

    if estimator.method != "contrast" or choices.blank is None:
        (weights,) = yield from weigh(plan.prompt)
    else:
        if (key := (choices, plan.positions, plan.sampler)) in priors:
            (weights,) = yield from weigh(plan.prompt)
            if (prior := priors.get(key)) is None:  # the query that began them is slow, or failed
                (prior,) = yield from weigh(choices.blank)
        else:
            if len(priors) >= _MOST_PRIORS:
                priors.clear()
            priors[key] = None
            prior, weights = yield from weigh(choices.blank, plan.prompt)
        priors[key] = prior
        weights = (weights - prior) / [len(own) for own in choices.ids]
    odds = np.exp(weights - weights.max(1, keepdims=True))
    return _decodes(plan, choices, odds / odds.sum(1, keepdims=True), passes, min(cached_tokens))


def _decodes(
    plan: Plan, choices: Choices, probabilities: Floats, passes: Floats, cached_tokens: int
) -> Decodes:
    """Build the placements. Every score and trace value is the probability of the best choice."""
    length, mask_id = plan.gen_length, plan.model.mask_id
    placements = [unstarted(plan, position) for position in range(plan.shots + 1)]
    histories = {}
    for position, shares, rows in zip(plan.positions, probabilities, passes, strict=True):
        chosen = int(shares.argmax())
        p, tokens = float(shares[chosen]), list(choices.ids[chosen])
        histories[position] = History(
            step_confidence=np.full(2, p),
            unmask_step=np.zeros(length, np.int64),
            token_confidence=np.full(length, p),
            total=2,
            by_tokens=False,
            masked_confidence=np.array([p, 1]),
            answer_confidence=p,
        )
        placements[position] = Placement(
            position=position,
            text=choices.texts[chosen],
            finished=True,
            average_confidence=p,
            decoded_confidence=p,
            input_ids=plan.prompt.row(position, len(tokens), mask_id).ids,
            tokens=tokens,
            unmask_step=[0] * len(tokens),
            answer_length=len(tokens),
            forward_passes=round(rows),
            trace=np.full((2, len(tokens)), p, np.float32),
            scores=dict.fromkeys(SCORES, p),
            finish_reason="choice",
            probabilities=dict(zip(choices.texts, shares.tolist(), strict=True)),
            _cached_tokens=cached_tokens,
            _settings=plan.chosen_by_fast,
        )
    return Decodes(placements, histories)
