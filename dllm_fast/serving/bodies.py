"""Reads a request's JSON into a `Body`, which has one form for all three routes."""

import functools
import hashlib
from dataclasses import dataclass
from typing import Any

from dllm_fast.decoding.schemas.reading import as_text
from dllm_fast.decoding.shapes import AnswerShape, json_shape, regex_shape
from dllm_fast.models.forward.shared_prompts import Requester
from dllm_fast.serving.errors import ApiError
from dllm_fast.serving.fields import LOGPROBS, SALTS, SETTINGS, Api, StreamOptions, read_fields
from dllm_fast.serving.messages import Conversation, Message
from dllm_fast.serving.structure import ShapeMaker, Structure

MOST_BYTES = 2**20
MOST_PROMPTS = 64

Query = Conversation | str | list[int]
_QUERY_FIELD: dict[Api, str] = {"chat": "messages", "completions": "prompt", "responses": "input"}
_NONE: dict[str, list[Any]] = {"top_p": [1], "top_k": [-1, 0], "seed": [-1], "stop": [[]]}
_COPIED = {"model", "suffix", "ignore_eos", "n", "stream", "diffusing"}  # into a `Body`, unchanged


@dataclass(frozen=True, kw_only=True)
class Body:
    """What a request asks for. Its fields have been checked, but not against the model."""

    api: Api
    model: str
    queries: list[Query]  # a chat, or each prompt
    settings: dict[str, Any]  # those of `route` and of `Sampler`, side by side
    structure: Structure
    max_tokens: int | None
    suffix: str = ""
    ignore_eos: bool = False
    n: int = 1
    stream: bool = False
    diffusing: bool = False
    include_usage: bool
    logprobs: int | None  # how many alternatives come with the answer's log probability, if it does
    requester: Requester
    fields: dict[str, Any]  # as they were sent, for a reply that repeats them
    shape: AnswerShape | None = None  # of the reply, once a child process has made it

    @property
    def is_constrained(self) -> bool:
        """Whether the request brings tools, a format, a schema or a pattern."""
        return bool(self.structure or self.settings.keys() & {"schema", "regex"})

    def shape_maker(self) -> ShapeMaker:
        """Return what makes the shape of a constrained reply."""
        if self.structure:
            return self.structure.shape_maker()
        if "schema" in self.settings:
            return functools.partial(json_shape, as_text(self.settings["schema"]))
        return functools.partial(regex_shape, self.settings["regex"])

    @property
    def query_field(self) -> str:
        """The name of the field that holds the queries."""
        return _QUERY_FIELD[self.api]

    @property
    def logprobs_field(self) -> str:
        """The name of the field that asked for log probabilities."""
        if self.api == "completions" or self.fields.get("logprobs"):
            return "logprobs"
        return "top_logprobs" if self.logprobs else "include"

    def field_of(self, setting: str) -> str | None:
        """Return the field of this request that a setting came from, or None if none did."""
        if setting == "schema" and self.structure:
            own = "text" if self.api == "responses" else "response_format"
            return "tools" if self.structure.tools else own
        return setting if setting in self.settings else None


def read_body(data: bytes, api: Api, address: str = "") -> Body:
    """Read a request that came from the client at `address`."""
    fields = read_fields(data, api)
    for name in ("model", _QUERY_FIELD[api]):
        if name not in fields:
            raise ApiError(f"{name} is needed", name)
    settings = _settings(fields)
    asked = fields.pop(_QUERY_FIELD[api])
    if api == "completions":
        queries = _prompts(asked)
    else:
        chat = _conversation(asked, fields, _QUERY_FIELD[api])
        queries = [chat]
        if chat.system is not None:
            texts = fields.get("instruction"), chat.system
            settings["instruction"] = "\n\n".join(filter(None, texts))
    caps = map(fields.get, ("max_output_tokens", "max_completion_tokens", "max_tokens"))
    return Body(
        api=api,
        queries=queries,
        settings=settings,
        structure=_structure(fields, queries[0]),
        max_tokens=next(filter(None, caps), None),
        include_usage=bool(fields.get("stream_options", StreamOptions()).include_usage),
        logprobs=_logprobs(fields, api),
        requester=_requester(fields, address),
        fields=fields,
        **{name: fields[name] for name in _COPIED & fields.keys()},
    )


def _logprobs(fields: dict[str, Any], api: Api) -> int | None:
    """Read the fields that ask for log probabilities, which each route spells in its own way."""
    if api == "completions":
        return None if fields.get("logprobs", False) is False else int(fields["logprobs"])
    top = fields.get("top_logprobs", 0)
    return top if top or fields.get("logprobs") or LOGPROBS in fields.get("include", ()) else None


def _requester(fields: dict[str, Any], address: str) -> Requester:
    """Tell clients apart by all the names that they give, or else by their addresses."""
    names = {name: fields[name] for name in SALTS if fields.get(name, "") != ""}
    return Requester(hashlib.sha256(repr(names or address).encode()).digest())


def _settings(fields: dict[str, Any]) -> dict[str, Any]:
    """Return the fields that are our settings.

    A value that clients send for "none" or "any" becomes None, which overrides the server's flag
    too.
    """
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
    """Return the reply's format and tools, and refuse the fields that can't go with them."""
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
    if structure.requires_json or fields.keys() & {"schema", "regex"}:
        raise ApiError("a reply that must match a format can't continue the assistant's message")
    return Structure()  # the reply has begun as text, so it can't be a tool call


def _conversation(asked: str | list[Any], fields: dict[str, Any], name: str) -> Conversation:
    messages = [Message("user", asked)] if isinstance(asked, str) else [x.read() for x in asked]
    if "instructions" in fields:
        messages.insert(0, Message("system", fields["instructions"]))
    try:
        return Conversation.of(messages)
    except ValueError as error:
        raise ApiError(str(error), name) from None
    except RecursionError:
        raise ApiError("a call's arguments are nested too deeply", name) from None


def _prompts(prompt: Any) -> list[Any]:
    kinds = {str} if isinstance(prompt, str) else set(map(type, prompt))
    if len(kinds) != 1:
        raise ApiError("prompt must be text, token ids, or a list of either", "prompt")
    prompts = [prompt] if isinstance(prompt, str) or kinds == {int} else prompt
    if len(prompts) > MOST_PROMPTS:
        raise ApiError(f"a request may have {MOST_PROMPTS} prompts, not {len(prompts):,}", "prompt")
    return prompts
