"""Writes a reply in the form of `/v1/responses`. It has one choice, and so one item of output."""

import itertools
import time
import uuid
from collections.abc import Iterator

import msgspec

from dllm_fast.serving.bodies import Body
from dllm_fast.serving.errors import ApiError
from dllm_fast.serving.replies import Json, Update, Usage

_REPEATED: Json = {  # the request's fields that a response repeats, with their defaults
    **dict.fromkeys(("instructions", "max_output_tokens", "temperature", "top_p")),
    **{"metadata": {}, "text": {"format": {"type": "text"}}, "tools": [], "tool_choice": "auto"},
}


class ResponsesWriter:
    """Writes one reply, whole or as a stream. It has the methods of `CompletionsWriter`."""

    def __init__(self, body: Body) -> None:
        self._key, self._numbers = uuid.uuid4().hex, itertools.count()
        self._last = Update(0, "", "", None)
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
            "output": [self._item(last)],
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
        item = self._item(update)
        place = {"item_id": item["id"], "output_index": 0}
        if update.tool is None:
            place["content_index"] = 0

        if not update.before:
            empty: Json = {"content": []} if update.tool is None else {"arguments": ""}
            added = item | empty | {"status": "in_progress"}
            yield self._event("output_item.added", output_index=0, item=added)
            if update.tool is None:
                yield self._event("content_part.added", **place, part=_part(""))
        if new_text := update.text[len(update.before) :]:
            if update.tool is None:
                yield self._event("output_text.delta", **place, delta=new_text, logprobs=[])
            else:
                yield self._event("function_call_arguments.delta", **place, delta=new_text)
        if update.outcome is not None:
            if update.tool is None:
                yield self._event("output_text.done", **place, text=update.text, logprobs=[])
                yield self._event("content_part.done", **place, part=_part(update.text))
            else:
                call = {"name": update.tool, "arguments": update.text}
                yield self._event("function_call_arguments.done", **place, **call)
            yield self._event("output_item.done", output_index=0, item=item)

    def closing(self, usage: Usage) -> Iterator[bytes]:
        yield self._event(_status(self._last), response=self.whole([self._last], usage))

    def failure(self, error: ApiError) -> Iterator[bytes]:
        code = "invalid_prompt" if error.status < 500 else "server_error"
        failed = {"status": "failed", "error": {"code": code, "message": str(error)}}
        yield self._event("failed", response=self._response | failed)

    def _item(self, update: Update) -> Json:
        if update.tool is not None:
            item = {"id": f"fc_{self._key}", "type": "function_call", "status": _status(update)}
            call = {"call_id": f"call_{self._key}", "name": update.tool, "arguments": update.text}
            return item | call
        item = {"id": f"msg_{self._key}", "type": "message", "status": _status(update)}
        return item | {"role": "assistant", "content": [_part(update.text)]}

    def _event(self, kind: str, **fields: object) -> bytes:
        event = {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}
        return f"event: response.{kind}\ndata: ".encode() + msgspec.json.encode(event) + b"\n\n"


def _status(update: Update) -> str:
    if update.outcome is None:
        return "in_progress"
    return "incomplete" if update.outcome.cut_short else "completed"


def _part(text: str) -> Json:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
