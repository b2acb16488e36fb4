"""Random finished decodes, and their scores worked out directly."""

import numpy as np

from dllm_fast.decoding.history import History


def random_query(rng, placements=5, length=8, *, coarse=False, by_tokens=False):
    """Coarse confidences are multiples of 1/2, so that scores often tie exactly."""

    def confidences(count, level):
        if coarse:
            return rng.integers(1, 3, count) / 2
        return (level + 0.1 * rng.standard_normal(count)).clip(0, 1)

    query = {}
    for position in range(placements):
        level, unmask_step = rng.uniform(0.5, 0.8), rng.integers(0, length - 1, length)
        steps, total = length - 1, length
        if by_tokens:
            unmask_step = np.unique(unmask_step, return_inverse=True)[1]
            steps, total = unmask_step.max() + 1, length + 1
        query[position] = History(
            confidences(steps + 1, level),
            unmask_step,
            confidences(length, level),
            total,
            by_tokens,
            np.append(confidences(steps, level), 1),
        )
    return query


def direct_score(history, score):
    if score == "decoded":
        return history.token_confidence.mean()
    if score == "least":
        return history.token_confidence.min()
    if score == "masked":
        return history.masked_confidence[
            history.unmask_step if history.by_tokens else slice(-1)
        ].mean()
    if not history.by_tokens:
        return history.step_confidence.mean()
    return history.step_confidence[[*history.unmask_step, -1]].mean()


def steady(*rows):
    """Four steps of one token, and the final pass."""
    return {
        p: History(np.array(row), np.arange(4), np.array(row[:4]), 5, False)
        for p, row in enumerate(rows)
    }


TORTOISE = steady([0.5, 1, 1, 1, 1], [0.9, 0.8, 0.7, 0.7, 0.7], [0.7, 0.1, 0.1, 0.1, 0.1])
