"""The fields that a request's JSON may hold. A field that isn't listed here is refused by name."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from dllm_fast.ops.step import MAX_LENGTH
from dllm_fast.routing.settings import FIELDS, SAMPLER_FIELDS
from dllm_fast.search import SEARCHES
from dllm_fast.serving.errors import ApiError
from dllm_fast.serving.messages import ChatMessage, InputItem
from dllm_fast.serving.structure import Format, Text, ToolChoice, Tools

MOST_MESSAGES = 256
MOST_N = 16
MOST_CHOICES = 128
MOST_GUIDANCE = 1000  # far more overflows the logits, which would look like the model's fault

LOGPROBS = "message.output_text.logprobs"  # in `include`, this asks for log probabilities
# A reply has no reasoning, so the second asks for nothing.
_Includable = Literal["message.output_text.logprobs", "reasoning.encrypted_content"]

Api = Literal["chat", "completions", "responses"]


class StreamOptions(Struct):
    include_usage: bool | None = None


class _Reasoning(Struct):
    effort: Literal["none"] | None = None


_Cap = Annotated[int, Meta(ge=1)]
_Count = Annotated[int, Meta(ge=-1, lt=2**31)]
_Top = Annotated[int, Meta(ge=0, le=MOST_CHOICES)]
_Short = Annotated[str, Meta(max_length=1024)]
_Stop = Annotated[str, Meta(max_length=128)]  # a stream looks for each one's start in every pass
_MESSAGE_COUNT = Meta(min_length=1, max_length=MOST_MESSAGES)

# A setting that is a switch or a number is a field as soon as it is declared.
_FIELD_TYPES: dict[Any, Any] = {
    bool: bool,
    bool | None: bool,
    float: float,
    float | None: float,
    int | None: _Count,
}
# Our settings check their own ranges. Text settings are listed, since text might name a file or a
# function: `search` takes only names, and `vote` runs no task's code.
SETTINGS: dict[str, Any] = {
    **{
        field.name: _FIELD_TYPES[field.type]
        for field in (*FIELDS, *SAMPLER_FIELDS)
        if field.type in _FIELD_TYPES and field.metadata["stored"]
    },
    "gen_length": Annotated[int, Meta(ge=1, le=MAX_LENGTH)] | Literal["auto"],
    "stop": _Stop | Annotated[list[_Stop | None], Meta(max_length=32)],
    "choices": Annotated[list[_Short], Meta(max_length=MOST_CHOICES)],
    "positions": Annotated[list[int], Meta(max_length=MOST_MESSAGES)],
    "search": Literal[*SEARCHES],
    "vote": Literal["text"],
    "guidance": Annotated[float, Meta(le=MOST_GUIDANCE)],
    "seed": int,
    "schema": dict[str, Any] | bool,
    **dict.fromkeys(("instruction", "regex"), str),
    **dict.fromkeys(("template", "separator", "score", "weigh", "order", "cache"), _Short),
}
SALTS = ("cache_salt", "prompt_cache_key", "user")  # each keeps a client's shared examples apart
_SHARED: dict[str, Any] = {
    **SETTINGS,
    **dict.fromkeys(SALTS, str | int),
    "model": str,
    "stream_options": StreamOptions,
    **dict.fromkeys(("stream", "ignore_eos"), bool),
}
_COMPLETIONS: dict[str, Any] = {
    **_SHARED,
    "n": Annotated[int, Meta(ge=1, le=MOST_N)],
    "diffusing": bool,
    "response_format": Format,
    **dict.fromkeys(("max_tokens", "max_completion_tokens"), _Cap),
}
_TOOLS = {"tools": Tools, "tool_choice": Literal["none", "auto", "required"] | ToolChoice}
_TYPES: dict[Api, dict[str, Any]] = {
    "chat": {
        **_COMPLETIONS,
        **_TOOLS,
        "messages": Annotated[list[ChatMessage], _MESSAGE_COUNT],
        "logprobs": bool,
        "top_logprobs": _Top,
    },
    "completions": {
        **_COMPLETIONS,
        "prompt": str | list[str | int | list[int]],
        "suffix": str,
        "logprobs": _Top | bool,
    },
    "responses": {
        **_SHARED,
        **_TOOLS,
        "input": str | Annotated[list[InputItem], _MESSAGE_COUNT],
        "include": list[_Includable],
        "instructions": str,
        "max_output_tokens": _Cap,
        "metadata": dict[str, Any],
        "reasoning": _Reasoning,
        "text": Text,
        "top_logprobs": _Top,
    },
}

# Fields that we can't honour, with the values at which they ask for nothing. Any field may be null.
_NEUTRAL: dict[str, list[Any]] = {
    **{name: [0] for name in ("frequency_penalty", "presence_penalty", "top_logprobs")},
    **{name: [0] for name in ("min_p", "top_a", "min_tokens")},
    **{name: [1] for name in ("best_of", "repetition_penalty", "repeat_penalty", "n")},
    **{name: [1] for name in ("length_penalty", "typical_p")},
    **{name: [False] for name in ("echo", "logprobs", "store", "background", "use_beam_search")},
    **{name: [[]] for name in ("tools", "functions", "stop_token_ids", "context_management")},
    **{name: ["none", "auto"] for name in ("tool_choice", "function_call")},
    **{name: [{}] for name in ("logit_bias", "chat_template_kwargs")},
    "include": [[]],
    "modalities": [["text"]],
    "reasoning_effort": ["none"],
    "response_format": [{"type": "text"}],
    "skip_special_tokens": [True],
    "truncation": ["disabled"],
}
_NO_LIMIT = {"max_tokens", "max_completion_tokens", "max_output_tokens"}  # where -1 means no limit
_IGNORED = {  # hints and labels, which a reply need not heed
    *("metadata", "safety_identifier", "service_tier", "verbosity", "prediction"),
    *("prompt_cache_retention", "prompt_cache_options"),
    *("parallel_tool_calls", "max_tool_calls"),
}
_STORED = {"store", "background", "previous_response_id", "conversation", "prompt"}
_STATELESS = "; this server stores nothing, so send the whole conversation each time"
LIKELIHOODS = (
    "; a diffusion model has no left-to-right log probabilities, so for lm-eval's likelihoods "
    "run python -m dllm_fast.harness"
)


def read_fields(data: bytes, api: Api) -> dict[str, Any]:
    """Return the request's fields, converted to their types, without those that ask for nothing."""
    try:
        given = msgspec.json.decode(data, type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise ApiError(f"the body must be a JSON object in UTF-8: {error}") from None
    fields, types = {}, _TYPES[api]
    for name, value in given.items():
        if value is None or (name in _NO_LIMIT and value == -1):
            continue
        if name in types:
            try:
                fields[name] = msgspec.convert(value, types[name])
            except msgspec.ValidationError as error:
                message = f"{name}: {str(error).replace('`$', f'`{name}'):.200}"
                advice = _STATELESS if _refers_back(value) else ""
                raise ApiError(message + advice, name) from None
        elif name not in _IGNORED and not _is_neutral(name, value):
            raise ApiError(_unsupported(name, api), name[:60])
    return fields


def _refers_back(value: object) -> bool:
    """Return whether a list of input items refers to an item that a server would have stored."""
    items = value if isinstance(value, list) else []
    return any(isinstance(item, dict) and item.get("type") == "item_reference" for item in items)


def _is_neutral(name: str, value: object) -> bool:
    """Return whether an unsupported field has a value that asks for nothing.

    To Python 0 equals False, but `logprobs: 0` asks for the log probabilities of the chosen tokens.
    """
    neutral = _NEUTRAL.get(name, ())
    return any(value == x and isinstance(value, bool) == isinstance(x, bool) for x in neutral)


def _unsupported(name: str, api: Api) -> str:
    advice = LIKELIHOODS if name == "echo" else ""
    if name in _STORED and (api == "responses" or name == "store"):
        advice = _STATELESS
    if name not in _NEUTRAL:
        return f"this route takes no {name!r:.60}{advice}"
    neutral = msgspec.json.encode(_NEUTRAL[name][0]).decode()
    return f"{name} is not supported, other than as {neutral}{advice}"
