"""Writes the probabilities of `choices` as the OpenAI API's log probabilities.

A whole choice stands where that API has a token, and the likeliest choices are its alternatives.
"""

import math

from dllm_fast.serving.replies import Json, Update

_LEAST = -9999.0  # the API's stand-in for the logarithm of 0


def _logprobs(update: Update) -> dict[str, float]:
    """Return each choice's log probability, the likeliest first."""
    assert update.outcome is not None
    ranked = sorted(update.outcome.extras["probabilities"].items(), key=lambda pair: -pair[1])
    return {choice: math.log(p) if p else _LEAST for choice, p in ranked}


def token_entries(update: Update, top: int | None) -> list[Json]:
    """Return the list that a chat and a response have. It is empty if `top` is None."""
    if top is None or update.outcome is None:
        return []
    entries = {
        choice: {"token": choice, "logprob": logprob, "bytes": list(choice.encode())}
        for choice, logprob in _logprobs(update).items()
    }
    return [entries[update.now.content] | {"top_logprobs": [*entries.values()][:top]}]


def completion_logprobs(update: Update, top: int) -> Json:
    """Return the form of `/v1/completions`, whose alternatives always include the answer."""
    logprobs, answer = _logprobs(update), update.now.content
    return {
        "tokens": [answer],
        "token_logprobs": [logprobs[answer]],
        "top_logprobs": [dict([*logprobs.items()][:top]) | {answer: logprobs[answer]}],
        "text_offset": [0],
    }
