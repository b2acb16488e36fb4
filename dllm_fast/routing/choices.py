"""Answers a query from a closed set of choices. Nothing is decoded: each choice is weighed.

The number of masks tells a model how long its answer is, so each choice is weighed under as many
masks as it has tokens. A choice's probability is its weight over the sum of all weights, and no
weight depends on the other choices.

A likelihood favours short choices, since every further token lowers it. So the default weight,
"contrast", takes out what a choice loses by its length alone, which an empty query shows. For a
choice of L tokens:

    weight = p(choice | query) / p(choice | empty query) * p(choice | empty query) ** (1 / L)

The ratio is the query's evidence, and the last factor is the choice's prior at one token's length.
For a choice of one token they cancel to the model's own probability.
"""

from collections.abc import Sequence

import numpy as np

from dllm_fast.decoding.history import Floats, History
from dllm_fast.decoding.scores import SCORES
from dllm_fast.engine.jobs import Program
from dllm_fast.prompts.choices import Choice, Choices
from dllm_fast.routing.estimators import Candidate, Estimator, finite, likelihoods
from dllm_fast.routing.outputs import unstarted
from dllm_fast.routing.plan import Plan
from dllm_fast.routing.results import Decodes, Placement

# The log-probabilities of choices under an empty query, which queries with the same examples share.
# The value is None while some query is finding them.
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

    def score(answers: Sequence[Choice]) -> Program[Floats]:
        """Return each answer's log-probability in its prompt, as [placements, answers]."""
        candidates = [Candidate(x.prompt, p, x.ids) for p in plan.positions for x in answers]
        found = yield from likelihoods(candidates, estimator, plan.model)
        shape = len(plan.positions), len(answers)
        passes[:] += np.reshape(found.passes, shape).sum(1)
        cached_tokens.append(min(found.cached_tokens))
        return finite(found.values).reshape(shape)

    # The choices of several tokens, by their index, as answers to an empty query.
    blanks = {i: x._replace(prompt=x.blank) for i, x in enumerate(choices.each) if x.blank}
    if estimator.method != "contrast" or not blanks:
        weights = yield from score(choices.each)
    else:
        if (key := (*blanks.values(), plan.positions, plan.sampler)) in priors:
            weights = yield from score(choices.each)
            if (prior := priors.get(key)) is None:  # the query that began them is slow, or failed
                prior = yield from score([*blanks.values()])
        else:
            if len(priors) >= _MOST_PRIORS:
                priors.clear()
            priors[key] = None
            both = yield from score([*blanks.values(), *choices.each])
            prior, weights = np.split(both, [len(blanks)], axis=1)
        priors[key] = prior
        weights[:, list(blanks)] -= prior * [1 - 1 / len(x.ids) for x in blanks.values()]
    odds = np.exp(weights - weights.max(1, keepdims=True))
    probabilities = odds / odds.sum(1, keepdims=True)
    return chosen_placements(plan, choices, probabilities, passes, min(cached_tokens))


def chosen_placements(
    plan: Plan, choices: Choices, probabilities: Floats, passes: Floats, cached_tokens: int
) -> Decodes:
    """Build the placements. Every score and trace value is the probability of the best choice."""
    length, mask_id = plan.gen_length, plan.model.mask_id
    placements = [unstarted(plan, position) for position in range(plan.shots + 1)]
    histories, texts = {}, [choice.text for choice in choices.each]
    for position, shares, rows in zip(plan.positions, probabilities, passes, strict=True):
        choice = choices.each[shares.argmax()]
        p, tokens = float(shares.max()), list(choice.ids)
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
            text=choice.text,
            finished=True,
            average_confidence=p,
            decoded_confidence=p,
            input_ids=choice.prompt.row(position, len(tokens), mask_id).ids,
            tokens=tokens,
            unmask_step=[0] * len(tokens),
            answer_length=len(tokens),
            forward_passes=round(rows),
            trace=np.full((2, len(tokens)), p, np.float32),
            scores=dict.fromkeys(SCORES, p),
            finish_reason="choice",
            probabilities=dict(zip(texts, shares.tolist(), strict=True)),
            _cached_tokens=cached_tokens,
            _settings=plan.chosen_by_fast,
        )
    return Decodes(placements, histories)
