"""Writes a reply in the form of `/v1/responses`. Its output is a message, a call, or both."""

import itertools
import time
import uuid
from collections.abc import Iterator

import msgspec

from dllm_fast.decoding.schemas.tool_calls import Parts
from dllm_fast.serving.bodies import Body
from dllm_fast.serving.errors import ApiError
from dllm_fast.serving.logprobs import token_entries
from dllm_fast.serving.replies import Json, Update, Usage

_REPEATED: Json = {  # the request's fields that a response repeats, with their defaults
    **dict.fromkeys(("instructions", "max_output_tokens", "temperature", "top_p")),
    **{"metadata": {}, "text": {"format": {"type": "text"}}, "tools": [], "tool_choice": "auto"},
}


class ResponsesWriter:
    """Writes one reply, whole or as a stream. It has the methods of `CompletionsWriter`."""

    def __init__(self, body: Body) -> None:
        self._key, self._numbers = uuid.uuid4().hex, itertools.count()
        self._last, self._top = Update(0, Parts(""), Parts(""), None), body.logprobs
        self._response: Json = {
            "id": f"resp_{self._key}",
            "object": "response",
            "created_at": int(time.time()),
            "model": body.model,
            "status": "in_progress",
            "output": [],
            **dict.fromkeys(("error", "incomplete_details", "previous_response_id", "usage")),
            **{name: body.fields.get(name, unset) for name, unset in _REPEATED.items()},
            "parallel_tool_calls": False,
            "store": False,
        }

    def whole(self, updates: list[Update], usage: Usage) -> Json:
        (last,) = updates
        assert last.outcome is not None
        incomplete = {"reason": "max_output_tokens"} if last.outcome.cut_short else None
        return self._response | {
            "status": _status(last),
            "incomplete_details": incomplete,
            "output": [*filter(None, (self._message(last), self._call(last)))],
            "usage": {
                "input_tokens": usage.prompt,
                "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
                "output_tokens": usage.completion,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": usage.prompt + usage.completion,
            },
            **last.outcome.extras,
        }

    def opening(self) -> Iterator[bytes]:
        yield self._event("created", response=self._response)
        yield self._event("in_progress", response=self._response)

    def events(self, update: Update) -> Iterator[bytes]:
        self._last = update
        message, call = self._message(update), self._call(update)
        if message and update.before.tool is None:  # the message ends where the call begins
            yield from self._message_events(update, message)
        if call:
            yield from self._call_events(update, call, index=int(message is not None))

    def _message_events(self, update: Update, item: Json) -> Iterator[bytes]:
        (part,), place = item["content"], dict(item_id=item["id"], output_index=0, content_index=0)
        logprobs = part["logprobs"]
        if not update.before.content:
            added = item | {"content": [], "status": "in_progress"}
            yield self._event("output_item.added", output_index=0, item=added)
            empty = part | {"text": "", "logprobs": []}
            yield self._event("content_part.added", **place, part=empty)
        if new_text := update.new_content:
            yield self._event("output_text.delta", **place, delta=new_text, logprobs=logprobs)
        if item["status"] != "in_progress":
            yield self._event("output_text.done", **place, text=part["text"], logprobs=logprobs)
            yield self._event("content_part.done", **place, part=part)
            yield self._event("output_item.done", output_index=0, item=item)

    def _call_events(self, update: Update, item: Json, index: int) -> Iterator[bytes]:
        place = {"item_id": item["id"], "output_index": index}
        if update.before.tool is None:
            added = item | {"arguments": "", "status": "in_progress"}
            yield self._event("output_item.added", output_index=index, item=added)
        if new_text := update.new_arguments:
            yield self._event("function_call_arguments.delta", **place, delta=new_text)
        if update.outcome is not None:
            call = {"name": item["name"], "arguments": item["arguments"]}
            yield self._event("function_call_arguments.done", **place, **call)
            yield self._event("output_item.done", output_index=index, item=item)

    def closing(self, usage: Usage) -> Iterator[bytes]:
        yield self._event(_status(self._last), response=self.whole([self._last], usage))

    def failure(self, error: ApiError) -> Iterator[bytes]:
        code = "invalid_prompt" if error.status < 500 else "server_error"
        failed = {"status": "failed", "error": {"code": code, "message": str(error)}}
        yield self._event("failed", response=self._response | failed)

    def _message(self, update: Update) -> Json | None:
        text, tool, _ = update.now
        if tool is not None and not text:
            return None
        status = _status(update) if tool is None else "completed"
        part = {"type": "output_text", "text": text, "annotations": []}
        content = [part | {"logprobs": token_entries(update, self._top)}]
        item = {"id": f"msg_{self._key}", "type": "message", "status": status}
        return item | {"role": "assistant", "content": content}

    def _call(self, update: Update) -> Json | None:
        _, tool, arguments = update.now
        if tool is None:
            return None
        item = {"id": f"fc_{self._key}", "type": "function_call", "status": _status(update)}
        return item | {"call_id": f"call_{self._key}", "name": tool, "arguments": arguments}

    def _event(self, kind: str, **fields: object) -> bytes:
        event = {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}
        return f"event: response.{kind}\ndata: ".encode() + msgspec.json.encode(event) + b"\n\n"


def _status(update: Update) -> str:
    if update.outcome is None:
        return "in_progress"
    return "incomplete" if update.outcome.cut_short else "completed"
