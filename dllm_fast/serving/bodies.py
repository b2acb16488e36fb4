"""What a request asks for, in one form for all three routes."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from dllm_fast.serving.errors import ApiError
from dllm_fast.serving.fields import SETTINGS, Api, StreamOptions, read_fields
from dllm_fast.serving.messages import Conversation, Message
from dllm_fast.serving.structure import Structure

MOST_BYTES = 2**20
MOST_PROMPTS = 64

Query = Conversation | str | list[int]
_ASKED_IN: dict[Api, str] = {"chat": "messages", "completions": "prompt", "responses": "input"}
_NONE: dict[str, list[Any]] = {"top_p": [1], "top_k": [-1, 0], "seed": [-1], "stop": [[]]}


@dataclass(frozen=True, kw_only=True)
class Body:
    api: Api
    model: str
    queries: list[Query]  # a chat, or each prompt
    suffix: str
    settings: dict[str, Any]  # the sampler's beside the rest
    structure: Structure
    max_tokens: int | None
    ignore_eos: bool
    n: int
    stream: bool
    diffusing: bool
    include_usage: bool
    fields: dict[str, Any]  # as they were sent, for a reply that repeats them

    @property
    def asked_in(self) -> str:
        """The field that holds the queries."""
        return _ASKED_IN[self.api]

    def field_of(self, setting: str) -> str | None:
        """Return the field of this request that a setting came from, or None if none did."""
        if setting == "schema" and self.structure:
            own = "text" if self.api == "responses" else "response_format"
            return "tools" if self.structure.tools else own
        return setting if setting in self.settings else None


def read_body(data: bytes, api: Api) -> Body:
    fields = read_fields(data, api)
    for name in ("model", _ASKED_IN[api]):
        if name not in fields:
            raise ApiError(f"{name} is needed", name)
    settings, asked = _settings(fields), fields.pop(_ASKED_IN[api])
    if api == "completions":
        queries = _prompts(asked)
    else:
        queries = [chat := _conversation(asked, fields, _ASKED_IN[api])]
        if chat.system is not None:
            settings["instruction"] = chat.system
    caps = map(fields.get, ("max_output_tokens", "max_completion_tokens", "max_tokens"))
    return Body(
        api=api,
        model=fields["model"],
        queries=queries,
        suffix=fields.get("suffix", ""),
        settings=settings,
        structure=_structure(fields, queries[0]),
        max_tokens=next(filter(None, caps), None),
        ignore_eos=fields.get("ignore_eos", False),
        n=fields.get("n", 1),
        stream=fields.get("stream", False),
        diffusing=fields.get("diffusing", False),
        include_usage=bool(fields.get("stream_options", StreamOptions()).include_usage),
        fields=fields,
    )


def _settings(fields: dict[str, Any]) -> dict[str, Any]:
    """A value that clients send for "none" or "any" becomes None, which overrides a flag too."""
    own = {name: value for name, value in fields.items() if name in SETTINGS}
    if own.get("template", "").count("{input}") > 2:  # each copies the text
        raise ApiError("a request's template may hold {input} at most twice", "template")
    if (stop := own.get("stop")) is not None:
        own["stop"] = list(filter(None, [stop] if isinstance(stop, str) else stop))
    if own.get("seed", 0) < -1:  # the API takes any signed 64 bits
        own["seed"] %= 2**64
    if own.get("top_p") == 0:  # the best token alone
        own |= {"top_p": None, "temperature": 0.0}
    return {name: None if value in _NONE.get(name, ()) else value for name, value in own.items()}


def _structure(fields: dict[str, Any], query: Query) -> Structure:
    structure = Structure.of(fields)
    constrained = bool(structure or fields.keys() & {"schema", "regex"})
    clashes = {
        **{name: bool(structure) for name in ("schema", "regex", "choices")},
        "ignore_eos": constrained and fields.get("ignore_eos"),
        "diffusing": structure.tools and fields.get("diffusing"),
    }
    for name, clash in clashes.items():
        if clash and name in fields:
            raise ApiError(f"{name} can't go with tools or a format for the reply", name)
    if not (isinstance(query, Conversation) and query.prefill):
        return structure
    if structure.insists or fields.keys() & {"schema", "regex"}:
        raise ApiError("a reply that must match a format can't continue the assistant's message")
    return Structure()  # text has been begun, so it is no call


def _conversation(asked: str | list[Any], fields: dict[str, Any], name: str) -> Conversation:
    messages = [Message("user", asked)] if isinstance(asked, str) else [x.read() for x in asked]
    if "instructions" in fields:
        messages.insert(0, Message("system", fields["instructions"]))
    try:
        chat = Conversation.of(messages)
    except ValueError as error:
        raise ApiError(str(error), name) from None
    if chat.system is None:
        return chat
    system = "\n\n".join(filter(None, [fields.get("instruction"), chat.system]))
    return dataclasses.replace(chat, system=system)


def _prompts(prompt: Any) -> list[Any]:
    kinds = {str} if isinstance(prompt, str) else set(map(type, prompt))
    if len(kinds) != 1:
        raise ApiError("prompt must be text, token ids, or a list of either", "prompt")
    prompts = [prompt] if isinstance(prompt, str) or kinds == {int} else prompt
    if len(prompts) > MOST_PROMPTS:
        raise ApiError(f"a request may have {MOST_PROMPTS} prompts, not {len(prompts):,}", "prompt")
    return prompts
