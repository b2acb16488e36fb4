"""Response formats and tools: the schema that a reply must match, and the call that it holds."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from msgspec import Meta, Struct

from dllm_fast.decoding.shapes import OrText, SchemaLike, schema_shape
from dllm_fast.serving.errors import ApiError
from dllm_fast.serving.messages import call_opening

MOST_TOOLS = 128

Json = dict[str, Any]
ANY_OBJECT = {"type": "object"}
_Name = Annotated[str, Meta(pattern=r"\A[A-Za-z0-9_.:-]{1,128}\Z")]
_REPLY = '{"reply": '
_HOW_TO_CALL = 'To call a tool, reply with only {"name": NAME, "arguments": {...}}, with no tags.'


# A chat nests these under a key, and `/v1/responses` has them flat. Either route takes both forms.
class _Function(Struct, kw_only=True, omit_defaults=True):
    name: _Name | None = None
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None  # arguments always match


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
        if self.type == "json_schema":
            return (self.json_schema or self).schema
        return ANY_OBJECT if self.type == "json_object" else None


class Text(Struct, omit_defaults=True):
    format: Format | None = None


@dataclass(frozen=True)
class Structure:
    format: Json | bool | None = None  # the schema of a reply that calls no tool
    tools: tuple[_Function, ...] = ()  # that it may call
    required: bool = False  # it must call one
    purpose: str = ""  # the format's description

    @classmethod
    def of(cls, fields: Mapping[str, Any]) -> Self:
        wanted = fields.get("response_format") or fields.get("text", Text()).format
        tools = {(x.function or x).name: x.function or x for x in fields.get("tools", ())}
        if len(tools) < len(fields.get("tools", ())):
            raise ApiError("two tools have the same name", "tools")
        mode, names = fields.get("tool_choice", "auto"), list(tools)
        if isinstance(choice := mode, ToolChoice):
            allowed = choice.allowed_tools or choice
            named = [choice] if choice.type == "function" else allowed.tools or ()
            mode = "required" if choice.type == "function" else allowed.mode
            names = list(dict.fromkeys((each.function or each).name for each in named))
        if unknown := [name for name in names if name not in tools]:
            raise ApiError(
                f"tool_choice names {unknown[0]!r}, which is not in tools", "tool_choice"
            )
        if mode == "required" and not names:
            raise ApiError("tool_choice requires a call, and there are no tools", "tool_choice")
        offered = () if mode == "none" else tuple(tools[name] for name in names)
        purpose = wanted and (wanted.json_schema or wanted).description
        return cls(wanted and wanted.read(), offered, mode == "required", purpose or "")

    def __bool__(self) -> bool:
        return bool(self.tools) or self.format is not None

    @property
    def insists(self) -> bool:
        """Whether free text is no answer."""
        return self.required or self.format is not None

    @property
    def _wraps(self) -> bool:
        """Beside calls, a value has a wrapper too. Or an open format would admit false calls."""
        return bool(self.tools) and self.format is not None and not self.required

    def schema(self) -> SchemaLike | None:
        """An `$id` keeps each part's references within that part."""
        if not self.tools:
            return self.format
        forms: list[Any] = [*map(_call_of, self.tools)]
        if self._wraps:
            own = self.format
            forms.append(
                _object(reply=own | {"$id": "urn:reply"} if isinstance(own, dict) else own)
            )
        return {"anyOf": forms} if self.insists else OrText({"anyOf": forms})

    def specifications(self) -> list[Json]:
        """As chat templates take them."""
        return [{"type": "function", "function": _described(tool)} for tool in self.tools]

    def instruction(self, listing: bool) -> str:
        """It has a `listing` of the tools, unless the chat template writes one."""
        if not self.tools:
            return self.purpose
        lines = (json.dumps(_described(tool), ensure_ascii=False) for tool in self.tools)
        listed = ["You have these tools:", *lines] if listing else []
        when = "You must call one." if self.required else "If you need none, just answer."
        if self._wraps:
            when = f"If you need none, reply with {_REPLY}YOUR JSON}}. {self.purpose}".strip()
        return "\n".join([*listed, f"{_HOW_TO_CALL} {when}"])

    def read(self, text: str, *, final: bool, cut_short: bool) -> tuple[str | None, str]:
        """The tool that `text` calls and the arguments so far, or None and what is surely text."""
        openings = {tool.name: call_opening(str(tool.name)) for tool in self.tools}
        for name, opening in (openings | ({None: _REPLY} if self._wraps else {})).items():
            if text.startswith(opening):
                inner = text[len(opening) :]
                return name, inner if cut_short else inner.removesuffix("}")
            if opening.startswith(text) and not final:
                return None, ""
        return None, text


def _described(tool: _Function) -> Json:
    parameters = {"type": "object", "properties": {}} if not tool.parameters else tool.parameters
    return {"name": tool.name, "description": tool.description or "", "parameters": parameters}


def _call_of(tool: _Function) -> Json:
    parameters = {"type": "object"} | _described(tool)["parameters"]
    try:
        if parameters["type"] != "object":
            raise ValueError("its parameters must be the schema of an object")
        schema_shape(parameters)
    except ValueError as error:
        raise ApiError(f"the tool {tool.name}: {error}", "tools") from None
    arguments = parameters | {"$id": f"urn:tool:{tool.name}"}
    return _object(name={"const": tool.name}, arguments=arguments)


def _object(**properties: object) -> Json:
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}
