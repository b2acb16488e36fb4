"""A reply as `/v1/chat/completions` and `/v1/completions` write it."""

import time
import uuid
from collections.abc import Iterator

import msgspec

from dllm_fast.serving.bodies import Body
from dllm_fast.serving.refusal import Refusal
from dllm_fast.serving.replies import Json, Outcome, Update, Usage

_DONE = b"data: [DONE]\n\n"


class Completions:
    """A stream is `opening`, the `events` of each update, and then `closing` or `failure`."""

    def __init__(self, body: Body) -> None:
        self._body, self._chat = body, body.api == "chat"
        self._head = {
            "id": f"{'chatcmpl' if self._chat else 'cmpl'}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": body.model,
        }

    def whole(self, updates: list[Update], usage: Usage) -> Json:
        """From the last update of each choice."""
        choices = []
        for index, _, text, outcome in updates:
            message = {"role": "assistant", "content": text, "refusal": None}
            content = {"message": message} if self._chat else {"text": text}
            choices.append(_choice(index, content, outcome))
        return self._envelope("chat.completion", choices) | {"usage": _usage(usage)}

    def opening(self) -> Iterator[bytes]:
        """No chunk comes before there is text, since clients time the first."""
        return iter(())

    def events(self, update: Update) -> Iterator[bytes]:
        news = update.text if self._body.diffusing else update.text[len(update.before) :]
        delta = ({} if update.before else {"role": "assistant"}) | {"content": news}
        content = {"delta": delta} if self._chat else {"text": news}
        yield self._chunk([_choice(update.choice, content, update.outcome)], None)

    def closing(self, usage: Usage) -> Iterator[bytes]:
        if self._body.include_usage:
            yield self._chunk([], _usage(usage))
        yield _DONE

    def failure(self, refusal: Refusal) -> Iterator[bytes]:
        yield _event(refusal.to_dict())
        yield _DONE

    def _chunk(self, choices: list[Json], usage: Json | None) -> bytes:
        chunk = self._envelope("chat.completion.chunk", choices)
        return _event(chunk | {"usage": usage} if self._body.include_usage else chunk)

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        return {
            **self._head,
            "object": kind if self._chat else "text_completion",
            "choices": choices,
        }


def _choice(index: int, content: Json, outcome: Outcome | None) -> Json:
    choice = {"index": index, **content, "logprobs": None, "finish_reason": None}
    if outcome is None:
        return choice
    return choice | {"finish_reason": "length" if outcome.cut_short else "stop", **outcome.extras}


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt,
        "completion_tokens": usage.completion,
        "total_tokens": usage.prompt + usage.completion,
        "prompt_tokens_details": {"cached_tokens": usage.cached},
    }


def _event(content: Json) -> bytes:
    return b"data: " + msgspec.json.encode(content) + b"\n\n"
