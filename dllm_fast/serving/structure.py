"""Turns a request's response format and tools into the shape of its reply, and an instruction."""

import functools
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from msgspec import Meta, Struct

from dllm_fast.decoding.schemas.reading import as_text
from dllm_fast.decoding.shapes import AnswerShape, json_shape
from dllm_fast.serving.errors import ApiError
from dllm_fast.serving.tool_shapes import OfferedTool, calls_shape

MOST_TOOLS = 128

Json = dict[str, Any]
ShapeMaker = Callable[[], AnswerShape]  # it can be pickled, and so run in another process
ANY_OBJECT = {"type": "object"}
_Name = Annotated[str, Meta(pattern=r"\A[A-Za-z0-9_.:-]{1,128}\Z")]
_HOW_TO_CALL = 'To call a tool, reply with only {"name": NAME, "arguments": {...}}, with no tags.'


# A chat nests these under a key, and `/v1/responses` has them flat. Either route takes both forms.
class _Function(Struct, kw_only=True, omit_defaults=True):
    name: _Name | None = None
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class Tool(_Function):
    type: Literal["function"]
    function: _Function | None = None

    def __post_init__(self) -> None:
        if (self.function or self).name is None:
            raise ValueError("a function needs a name")


Tools = Annotated[list[Tool], Meta(max_length=MOST_TOOLS)]


class _Allowed(Struct, kw_only=True, omit_defaults=True):
    mode: Literal["auto", "required"] | None = None
    tools: Tools | None = None


class ToolChoice(_Allowed):
    type: Literal["function", "allowed_tools"]
    name: _Name | None = None
    function: _Function | None = None
    allowed_tools: _Allowed | None = None


class _Schema(Struct, kw_only=True, omit_defaults=True):
    name: str | None = None
    description: str | None = None
    schema: Json | bool | None = None
    strict: bool | None = None


class Format(_Schema):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Schema | None = None

    def __post_init__(self) -> None:
        if self.type == "json_schema" and (self.json_schema or self).schema is None:
            raise ValueError("json_schema needs a schema")

    def read(self) -> Json | bool | None:
        """Return the schema that this format asks for, or None for free text."""
        if self.type == "json_schema":
            return (self.json_schema or self).schema
        return ANY_OBJECT if self.type == "json_object" else None


class Text(Struct, omit_defaults=True):
    format: Format | None = None


@dataclass(frozen=True)
class Structure:
    """The format and the tools of a request. It is false if the request has neither."""

    format: Json | bool | None = None  # the schema of a reply that calls no tool
    tools: tuple[_Function, ...] = ()  # the tools that the reply may call
    required: bool = False  # the reply must call a tool
    purpose: str = ""  # the format's description
    lenient: bool = False  # the format was asked for without `strict`

    @classmethod
    def of(cls, fields: Mapping[str, Any]) -> Self:
        wanted = fields.get("response_format") or fields.get("text", Text()).format
        tools = {(x.function or x).name: x.function or x for x in fields.get("tools", ())}
        if len(tools) < len(fields.get("tools", ())):
            raise ApiError("two tools have the same name", "tools")
        mode, names = fields.get("tool_choice", "auto"), list(tools)
        if isinstance(mode, ToolChoice):
            allowed = mode.allowed_tools or mode
            named = [mode] if mode.type == "function" else allowed.tools or ()
            mode = "required" if mode.type == "function" else allowed.mode
            names = list(dict.fromkeys((each.function or each).name for each in named))
        if unknown := [name for name in names if name not in tools]:
            message = f"tool_choice names {unknown[0]!r}, which is not in tools"
            raise ApiError(message, "tool_choice")
        if mode == "required" and not names:
            raise ApiError("tool_choice requires a call, and there are no tools", "tool_choice")
        offered = () if mode == "none" else tuple(tools[name] for name in names)
        if wanted is None:
            return cls(None, offered, mode == "required")
        own = wanted.json_schema or wanted
        lenient = wanted.type == "json_schema" and not own.strict
        return cls(wanted.read(), offered, mode == "required", own.description or "", lenient)

    def __bool__(self) -> bool:
        return bool(self.tools) or self.format is not None

    @property
    def requires_json(self) -> bool:
        """Whether the reply must be JSON, and so can't be free text."""
        return self.required or self.format is not None

    @property
    def _wraps(self) -> bool:
        """Whether a value is wrapped as {"reply": ...}, so that it can't pass for a tool call."""
        return bool(self.tools) and self.format is not None and not self.required

    def shape_maker(self, loose: bool = False) -> ShapeMaker:
        """Return what makes the reply's shape. If `loose`, only strict tools keep their schemas."""
        content = None if self.format is None else as_text(self.format)
        if not self.tools:
            return functools.partial(json_shape, content)

        def offered(tool: _Function) -> OfferedTool:
            schema = ANY_OBJECT if loose and not tool.strict else _described(tool)["parameters"]
            return OfferedTool(str(tool.name), as_text(schema), bool(tool.strict))

        tools, reply = tuple(map(offered, self.tools)), content if self._wraps else None
        return functools.partial(calls_shape, tools, reply, not self.requires_json)

    def is_strict(self, tool: str | None) -> bool:
        """Return whether a call to this tool, or else the content, must match its schema."""
        if tool is None:
            return not self.lenient
        return any(own.name == tool and own.strict for own in self.tools)

    def specifications(self) -> list[Json]:
        """Return the tools in the form that chat templates take."""
        return [{"type": "function", "function": _described(tool)} for tool in self.tools]

    def instruction(self, listing: bool) -> str:
        """Return the text that tells the model how to reply. With `listing`, it lists the tools."""
        if not self.tools:
            return self.purpose
        lines = (json.dumps(_described(tool), ensure_ascii=False) for tool in self.tools)
        listed = ["You have these tools:", *lines] if listing else []
        when = "You must call one." if self.required else "If you need none, just answer."
        if self._wraps:
            when = f'If you need none, reply with {{"reply": YOUR JSON}}. {self.purpose}'.strip()
        return "\n".join([*listed, f"{_HOW_TO_CALL} {when}"])


def _described(tool: _Function) -> Json:
    parameters = tool.parameters or {"type": "object", "properties": {}}
    return {"name": tool.name, "description": tool.description or "", "parameters": parameters}
