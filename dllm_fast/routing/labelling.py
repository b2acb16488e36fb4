"""A request whose answer is one of a set of choices. Nothing is decoded: each choice is weighed.

The number of masks tells a model how long its answer is, so each choice is weighed under as many
masks as it has tokens. A likelihood favours short choices. So under "contrast", where lengths
differ, a choice counts for how much likelier the query makes each of its tokens, on average, than
an empty query does.
"""

from itertools import product, starmap

import numpy as np

from dllm_fast.decoding.history import Floats, History
from dllm_fast.decoding.scores import SCORES
from dllm_fast.engine.driver import Program
from dllm_fast.prompts.choices import Choices
from dllm_fast.prompts.prompt import Prompt
from dllm_fast.routing.likelihood import Candidate, Estimator, finite, likelihoods
from dllm_fast.routing.request import Request
from dllm_fast.routing.results import Decodes, Placement

# The weights under an empty query, which queries can share; None while one is finding them.
Priors = dict[tuple[object, ...], Floats | None]
_MOST_PRIORS = 16  # queries with examples of their own would pile up


def labelling(request: Request, priors: Priors) -> Program[Decodes]:
    choices, settings = request.choices, request.settings
    assert choices is not None
    if not choices.asked:
        raise ValueError("the query is empty, so its choice would be a guess; fill or drop it")
    estimator = Estimator(settings.weigh or "contrast", settings)
    passes, kept = np.zeros(len(request.positions)), []

    def weigh(*prompts: Prompt) -> Program[list[Floats]]:
        """For each prompt, [placements, choices]."""
        each = product(prompts, request.positions, choices.ids)
        found = yield from likelihoods([*starmap(Candidate, each)], estimator, request.model)
        shape = len(prompts), len(request.positions), len(choices.ids)
        passes[:] += np.reshape(found.rows, shape).sum((0, 2))
        kept.append(min(found.found))
        return list(finite(found.values).reshape(shape))

    if estimator.method != "contrast" or choices.blank is None:
        (weights,) = yield from weigh(request.prompt)
    else:
        if (key := (choices, request.positions, settings.sampler)) in priors:
            (weights,) = yield from weigh(request.prompt)
            if (prior := priors.get(key)) is None:  # who began on them is behind, or has failed
                (prior,) = yield from weigh(choices.blank)
        else:
            if len(priors) >= _MOST_PRIORS:
                priors.clear()
            priors[key] = None
            prior, weights = yield from weigh(choices.blank, request.prompt)
        priors[key] = prior
        weights = (weights - prior) / [len(own) for own in choices.ids]
    odds = np.exp(weights - weights.max(1, keepdims=True))
    return _decodes(request, choices, odds / odds.sum(1, keepdims=True), passes, min(kept))


def _decodes(
    request: Request, choices: Choices, probabilities: Floats, passes: Floats, found: int
) -> Decodes:
    """Each score of a placement, and all of its trace, is the probability of its choice."""
    length, mask_id = request.gen_length, request.model.mask_id
    placements = [request.unstarted(position) for position in range(request.shots + 1)]
    histories = {}
    for position, shares, rows in zip(request.positions, probabilities, passes, strict=True):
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
            input_ids=request.prompt.row(position, len(tokens), mask_id).ids,
            tokens=tokens,
            unmask_step=[0] * len(tokens),
            answer_length=len(tokens),
            forward_passes=round(rows),
            trace=np.full((2, len(tokens)), p, np.float32),
            scores=dict.fromkeys(SCORES, p),
            finish_reason="choice",
            probabilities=dict(zip(choices.texts, shares.tolist(), strict=True)),
            _found=found,
            _settings=request.choices_of_fast,
        )
    return Decodes(placements, histories)
