"""Writes a reply in the form of `/v1/chat/completions` or `/v1/completions`."""

import time
import uuid
from collections.abc import Iterator

import msgspec

from dllm_fast.serving.bodies import Body
from dllm_fast.serving.errors import ApiError
from dllm_fast.serving.logprobs import completion_logprobs, token_entries
from dllm_fast.serving.replies import Json, Update, Usage

_DONE = b"data: [DONE]\n\n"


class CompletionsWriter:
    """Writes one reply, either `whole` or as a stream.

    A stream is `opening`, the `events` of each update, and then `closing` or `failure`.
    """

    def __init__(self, body: Body) -> None:
        self._body, self._chat = body, body.api == "chat"
        self._head = {
            "id": f"{'chatcmpl' if self._chat else 'cmpl'}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": body.model,
        }

    def whole(self, updates: list[Update], usage: Usage) -> Json:
        """Return the body of a reply that isn't streamed, from the last update of each choice."""
        choices = []
        for update in updates:
            text = update.now.content
            message: Json = {"role": "assistant", "content": text, "refusal": None}
            if update.now.tool is not None:
                message |= {"content": text or None, "tool_calls": [_call(update)]}
            content = {"message": message} if self._chat else {"text": text}
            choices.append(self._choice(update, content))
        return self._envelope("chat.completion", choices) | {"usage": _usage(usage)}

    def opening(self) -> Iterator[bytes]:
        """Send nothing before there is text, since clients time the first chunk."""
        return iter(())

    def events(self, update: Update) -> Iterator[bytes]:
        before, now = update.before, update.now
        new_text = now.content if self._body.diffusing else update.new_content
        delta: Json = {"content": new_text} if new_text or now.tool is None else {}
        if now.tool is not None:
            more = {"function": {"arguments": update.new_arguments}}
            delta["tool_calls"] = [{"index": 0, **(more if before.tool else _call(update))}]
        delta |= {} if any(before) else {"role": "assistant"}
        content = {"delta": delta} if self._chat else {"text": new_text}
        yield self._chunk([self._choice(update, content)], None)

    def closing(self, usage: Usage) -> Iterator[bytes]:
        if self._body.include_usage:
            yield self._chunk([], _usage(usage))
        yield _DONE

    def failure(self, error: ApiError) -> Iterator[bytes]:
        yield _event(error.to_dict())
        yield _DONE

    def _choice(self, update: Update, content: Json) -> Json:
        choice = {"index": update.choice, **content, "logprobs": None, "finish_reason": None}
        if (outcome := update.outcome) is None:
            return choice
        if (top := self._body.logprobs) is not None:
            in_a_chat = {"content": token_entries(update, top), "refusal": None}
            choice["logprobs"] = in_a_chat if self._chat else completion_logprobs(update, top)
        reason = "length" if outcome.cut_short else "tool_calls" if update.now.tool else "stop"
        return choice | {"finish_reason": reason, **outcome.extras}

    def _chunk(self, choices: list[Json], usage: Json | None) -> bytes:
        chunk = self._envelope("chat.completion.chunk", choices)
        return _event(chunk | {"usage": usage} if self._body.include_usage else chunk)

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        kind = kind if self._chat else "text_completion"
        return self._head | {"object": kind, "choices": choices}


def _call(update: Update) -> Json:
    function = {"name": update.now.tool, "arguments": update.now.arguments}
    return {"id": f"call_{uuid.uuid4().hex}", "type": "function", "function": function}


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt,
        "completion_tokens": usage.completion,
        "total_tokens": usage.prompt + usage.completion,
        "prompt_tokens_details": {"cached_tokens": usage.cached},
    }


def _event(content: Json) -> bytes:
    return b"data: " + msgspec.json.encode(content) + b"\n\n"
