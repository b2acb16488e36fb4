"""A request whose answer is one of a set of choices. Nothing is decoded: each choice is weighed.

The number of masks tells a model how long its answer is, so each choice is weighed under as many
masks as it has tokens, by the product of their probabilities. That favours short choices, so where
lengths differ, a choice counts for how much likelier the query makes each of its tokens, on
average, than an empty query does.
"""

import numpy as np

from dllm_fast.decoding.history import Floats, History
from dllm_fast.decoding.scores import SCORES
from dllm_fast.engine.driver import Program
from dllm_fast.engine.weighing import Question, Weighing
from dllm_fast.models.forward.flat import Line
from dllm_fast.prompts.choices import Choices
from dllm_fast.prompts.prompt import Prompt
from dllm_fast.routing.request import Request
from dllm_fast.routing.results import Decodes, Placement

# The weights under an empty query, which queries can share; None while one is finding them.
Priors = dict[tuple[Choices, tuple[int, ...]], Floats | None]
_MOST_PRIORS = 16  # queries with examples of their own would pile up
_LEAST = -1e4  # stands for log 0, so that weights can be subtracted


def labelling(request: Request, priors: Priors) -> Program[Decodes]:
    choices = request.choices
    assert choices is not None
    key, prompts = (choices, request.positions), [request.prompt]
    if choices.blank is not None and key not in priors:
        if len(priors) >= _MOST_PRIORS:
            priors.clear()
        priors[key], prompts = None, [choices.blank, request.prompt]
    *found, weights = yield from _weigh(request, choices, prompts)
    if choices.blank is not None:
        if (prior := priors.get(key)) is None or found:
            # If another query began on them, it is behind or has failed.
            found = found or (yield from _weigh(request, choices, [choices.blank]))
            prior = priors[key] = found[0]
        weights = (weights - prior) / [len(own) for own in choices.ids]
    odds = np.exp(weights - weights.max(1, keepdims=True))
    passes = len(choices.lengths) * (1 + len(found))
    return _decodes(request, choices, odds / odds.sum(1, keepdims=True), passes)


def _weigh(request: Request, choices: Choices, prompts: list[Prompt]) -> Program[list[Floats]]:
    """For each prompt, [placements, choices]: the log-probability of the choice under its masks."""
    questions, places = [], []
    weights = np.empty((len(prompts), len(request.positions), len(choices.ids)))
    for length in choices.lengths:
        members = [i for i, own in enumerate(choices.ids) if len(own) == length]
        tokens = np.array([choices.ids[i] for i in members]).T
        for i, j in np.ndindex(*weights.shape[:2]):
            row = prompts[i].row(request.positions[j], length, request.model.mask_id)
            questions.append(Question(Line(np.array(row.ids), np.array(row.answer)), tokens))
            places.append((i, j, members))
    weighing = Weighing(questions, request.settings.backend, request.settings.max_rows)
    yield weighing
    for place, answer in zip(places, weighing.answers(), strict=True):
        weights[place] = np.maximum(answer, _LEAST).sum(0)
    return list(weights)


def _decodes(request: Request, choices: Choices, probabilities: Floats, passes: int) -> Decodes:
    """Each score of a placement, and all of its trace, is the probability of its choice."""
    length, mask_id = request.gen_length, request.model.mask_id
    placements = [request.unstarted(position) for position in range(request.shots + 1)]
    histories = {}
    for position, shares in zip(request.positions, probabilities, strict=True):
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
            forward_passes=passes,
            trace=np.full((2, len(tokens)), p, np.float32),
            scores=dict.fromkeys(SCORES, p),
            finish_reason="choice",
            probabilities=dict(zip(choices.texts, shares.tolist(), strict=True)),
        )
    return Decodes(placements, histories)
