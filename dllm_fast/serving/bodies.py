"""What a request's JSON may hold. A field that isn't listed here is refused by name."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from dllm_fast.ops.step import MAX_LENGTH
from dllm_fast.search import SEARCHES

MOST_BYTES = 2**20
MOST_MESSAGES = 256
MOST_N = 16
MOST_PROMPTS = 64


class Refusal(Exception):
    """An error as the client sees it."""

    def __init__(
        self, message: str, param: str | None = None, status: int = 400, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.param, self.status, self.code = param, status, code

    def to_dict(self) -> dict[str, Any]:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        return {"error": dict(message=str(self), type=kind, param=self.param, code=self.code)}


class _Part(Struct):
    type: Literal["text"]
    text: str


class _Message(Struct):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[_Part]
    # Clients send a reply back as they got it, with these empty.
    tool_calls: Annotated[list[Any], Meta(max_length=0)] | None = None
    function_call: None = None
    audio: None = None

    @property
    def text(self) -> str:
        content = self.content
        return content if isinstance(content, str) else "\n".join(part.text for part in content)


class _StreamOptions(Struct):
    include_usage: bool | None = None


_Length = Annotated[int, Meta(ge=1, le=MAX_LENGTH)]
_Count = Annotated[int, Meta(ge=-1, lt=2**31)]
_Short = Annotated[str, Meta(max_length=1024)]
_Stop = Annotated[str, Meta(max_length=128)]  # a stream looks for each one's start in every pass

# Ours, which check their own ranges. `search` alone could take a path, so it takes only names, and
# `vote` runs no task's code.
_SETTINGS: dict[str, Any] = {
    "gen_length": _Length | Literal["auto"],
    "stop": _Stop | Annotated[list[_Stop], Meta(max_length=32)],
    "choices": Annotated[list[_Short], Meta(max_length=128)],
    "positions": Annotated[list[int], Meta(max_length=MOST_MESSAGES)],
    "search": Literal[*SEARCHES],
    "vote": Literal["text"],
    "seed": int,
    "instruction": str,
    **dict.fromkeys(("template", "separator", "score", "weigh", "order", "cache"), _Short),
    **dict.fromkeys(("steps", "block_length", "top_k", "refresh_every"), _Count),
    **dict.fromkeys(("temperature", "top_p", "threshold", "guidance"), float),
    **dict.fromkeys(("chat", "ban_eos", "defer_eos", "stop_early"), bool),
}
_UNSET: dict[str, list[Any]] = {"top_p": [1], "top_k": [-1, 0], "stop": [[], ""]}
_SHARED: dict[str, Any] = {
    **_SETTINGS,
    "model": str,
    "n": Annotated[int, Meta(ge=1, le=MOST_N)],
    "stream_options": _StreamOptions,
    **dict.fromkeys(("max_tokens", "max_completion_tokens"), _Length),
    **dict.fromkeys(("stream", "diffusing"), bool),
}
_CHAT = _SHARED | {
    "messages": Annotated[list[_Message], Meta(min_length=1, max_length=MOST_MESSAGES)]
}
_COMPLETION = _SHARED | {"prompt": str | list[str | int | list[int]], "suffix": str}

# What we can't honour, and the values at which it asks for nothing. Any field may be null.
_NEUTRAL: dict[str, list[Any]] = {
    **{name: [0] for name in ("frequency_penalty", "presence_penalty", "top_logprobs")},
    **{name: [0] for name in ("min_p", "min_tokens")},
    **{name: [1] for name in ("best_of", "repetition_penalty", "length_penalty")},
    **{name: [False] for name in ("echo", "logprobs", "ignore_eos", "store")},
    **{name: [[]] for name in ("tools", "functions", "stop_token_ids")},
    **{name: ["none", "auto"] for name in ("tool_choice", "function_call")},
    "logit_bias": [{}],
    "modalities": [["text"]],
    "reasoning_effort": ["none"],
    "response_format": [{"type": "text"}],
}
_IDLE = {  # they have no bearing on a reply
    *("user", "metadata", "safety_identifier", "service_tier", "parallel_tool_calls"),
    *("prompt_cache_key", "prompt_cache_retention"),
}
_LIKELIHOODS = (
    "; a diffusion model has no left-to-right log probabilities, so for lm-eval's likelihoods "
    "run python -m dllm_fast.harness"
)


@dataclass(frozen=True, kw_only=True)
class Body:
    chat: bool
    model: str
    queries: list[str] | list[list[int]]  # a chat's last message, or each prompt
    turns: list[tuple[str, str]]  # before that message
    suffix: str
    settings: dict[str, Any]  # the sampler's beside the rest
    max_tokens: int | None
    n: int
    stream: bool
    diffusing: bool
    include_usage: bool


def read_body(data: bytes, chat: bool) -> Body:
    fields = _fields(data, _CHAT if chat else _COMPLETION)
    for name in ("model", "messages" if chat else "prompt"):
        if name not in fields:
            raise Refusal(f"{name} is needed", name)
    settings = {
        name: None if value in _UNSET.get(name, ()) else value
        for name, value in fields.items()
        if name in _SETTINGS
    }
    if fields.get("template", "").count("{input}") > 2:  # each copies the text
        raise Refusal("a request's template may hold {input} at most twice", "template")
    if chat:
        system, texts = _conversation(fields["messages"])
        if system is not None:
            settings["instruction"] = "\n\n".join(filter(None, [fields.get("instruction"), system]))
    return Body(
        chat=chat,
        model=fields["model"],
        queries=texts[-1:] if chat else _prompts(fields["prompt"]),
        turns=list(zip(texts[:-1:2], texts[1::2], strict=True)) if chat else [],
        suffix=fields.get("suffix", ""),
        settings=settings,
        max_tokens=fields.get("max_completion_tokens") or fields.get("max_tokens"),
        n=fields.get("n", 1),
        stream=fields.get("stream", False),
        diffusing=fields.get("diffusing", False),
        include_usage=bool(fields.get("stream_options", _StreamOptions()).include_usage),
    )


def _fields(data: bytes, types: Mapping[str, Any]) -> dict[str, Any]:
    try:
        given = msgspec.json.decode(data, type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise Refusal(f"the body must be a JSON object in UTF-8: {error}") from None
    fields = {}
    for name, value in given.items():
        if value is None or name in _IDLE:
            continue
        if name in types:
            try:
                fields[name] = msgspec.convert(value, types[name])
            except msgspec.ValidationError as error:
                raise Refusal(
                    f"{name}: {str(error).replace('`$', f'`{name}'):.200}", name
                ) from None
        elif name not in _NEUTRAL:
            raise Refusal(f"this route takes no {name!r:.60}", name[:60])
        elif value not in _NEUTRAL[name]:
            advice = _LIKELIHOODS if name in ("echo", "logprobs") else ""
            neutral = msgspec.json.encode(_NEUTRAL[name][0]).decode()
            raise Refusal(f"{name} is not supported, other than as {neutral}{advice}", name)
    return fields


def _conversation(messages: list[_Message]) -> tuple[str | None, list[str]]:
    """The system's text, then the user's and the assistant's by turns. Neighbours are joined."""
    runs = itertools.groupby(messages, lambda m: "system" if m.role == "developer" else m.role)
    turns = [(role, "\n\n".join(message.text for message in run)) for role, run in runs]
    system = turns.pop(0)[1] if turns[0][0] == "system" else None
    if [role for role, _ in turns] != [*["user", "assistant"] * (len(turns) // 2), "user"]:
        raise Refusal(
            "messages must be any system messages, then the user's and the assistant's by turns, "
            "starting and ending with the user's",
            "messages",
        )
    return system, [text for _, text in turns]


def _prompts(prompt: Any) -> list[Any]:
    kinds = {str} if isinstance(prompt, str) else set(map(type, prompt))
    if len(kinds) != 1:
        raise Refusal("prompt must be text, token ids, or a list of either", "prompt")
    prompts = [prompt] if isinstance(prompt, str) or kinds == {int} else prompt
    if len(prompts) > MOST_PROMPTS:
        raise Refusal(f"a request may have {MOST_PROMPTS} prompts, not {len(prompts):,}", "prompt")
    return prompts
