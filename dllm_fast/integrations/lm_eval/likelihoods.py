"""The likelihoods that lm-evaluation-harness asks for: a question's choices, or a whole text."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np

from dllm_fast.checks import check_int
from dllm_fast.decoding.scores import best
from dllm_fast.engine.jobs import Program
from dllm_fast.integrations.lm_eval.contexts import ContextParser
from dllm_fast.models.model import Model
from dllm_fast.prompts.prompt import Prompt
from dllm_fast.routing.estimators import Candidate, Estimator, Likelihoods, finite, likelihoods
from dllm_fast.routing.options import Options
from dllm_fast.routing.resolve import resolve


def multiple_choice(
    pairs: Sequence[tuple[str, str]],
    parser: ContextParser,
    options: Options,
    estimator: Estimator,
) -> Program[list[tuple[float, bool]]]:
    """Return the likelihood of each pair's continuation, and whether it is the greedy one."""
    texts = defaultdict(list)
    for context, text in dict.fromkeys(pairs):  # a repeated choice must not be its own rival
        texts[context].append(text)
    asked = [(context, text) for context, own in texts.items() for text in own]
    read = [parser.scored(context, own) for context, own in texts.items()]
    fullest = max((scored.prompt for scored in read), key=lambda prompt: len(prompt.examples))
    if len(fullest.examples) < read[0].shots or not any(texts):
        nearest = nearest_positions(options.positions, len(fullest.examples))
        options = replace(options, positions=nearest)
    plan = resolve(parser.model, fullest, (), options, in_full=True)
    positions = plan.positions
    estimator = Estimator.of(plan, estimator.method, estimator.samples, estimator.greedy)
    if len(pairs) == 1 and len(positions) > 1:
        raise ValueError(
            "a lone continuation has no rival to be sure against, so this task can't be routed; "
            "give positions=-1 to keep the query last"
        )
    if len(asked) == 1:  # the choices are all the same, so they tie at every placement
        positions = positions[-1:]

    def candidates(position: int) -> Iterator[Candidate]:
        for prompt, last, answers, _ in read:
            at = min(position, len(prompt.examples))
            row = last if at == len(prompt.examples) else prompt
            yield from (Candidate(row, at, ids) for ids in answers)

    placements = {position: [*candidates(position)] for position in positions}
    found = yield from _surest(placements, estimator, parser.model)
    return [found[asked.index(pair)] for pair in pairs]


def nearest_positions(positions: Sequence[int] | None, shots: int) -> Sequence[int] | None:
    """Clamp positions to a prompt that has fewer examples than the user counted on."""
    return positions and [max(-shots - 1, min(position, shots)) for position in positions]


def _surest(
    placements: dict[int, list[Candidate]], estimator: Estimator, model: Model
) -> Program[list[tuple[float, bool]]]:
    """Score the same answers at each position, and return those of the most confident position.

    That is the position at which the other answers have the lowest odds against the best answer.
    """
    found = yield from likelihoods([*chain(*placements.values())], estimator, model)
    values = found.values.reshape(len(placements), -1)
    ranked = np.sort(finite(values))
    doubts = np.logaddexp.reduce(ranked[:, :-1], axis=1) - ranked[:, -1]  # the others' log odds
    i = [*placements].index(best(dict(zip(placements, doubts.tolist(), strict=True))))
    greedy = np.reshape(found.greedy, values.shape)
    return [*zip(values[i].tolist(), greedy[i].tolist(), strict=True)]


def windows(
    model: Model, ids: Sequence[int], size: int, estimator: Estimator
) -> Iterator[Program[Likelihoods]]:
    """Yield programs that score each of `ids` once, in rows of at most `size` tokens.

    If the last row would be short, earlier tokens fill it as context.
    """
    room = size - len(model.opening_ids) - len(model.closing_ids)
    check_int("the room that max_length leaves for text", room, 1)
    for start in range(0, len(ids), room):
        stop = min(start + room, len(ids))
        before, own = ids[max(0, stop - room) : start], tuple(ids[start:stop])
        prompt = Prompt(before, opening=model.opening_ids, closing=model.closing_ids)
        # Windows of one length would share their draws, and so their errors.
        drawn = replace(estimator, seed=abs(hash((estimator.seed, own))), share_examples=False)
        yield likelihoods([Candidate(prompt, 0, own)], drawn, model)
