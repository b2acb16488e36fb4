"""Makes the shape of a reply that may call tools: its grammar, and the check of its arguments."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from dllm_fast.checks import blaming
from dllm_fast.decoding.schemas.json_grammar import JsonGrammar
from dllm_fast.decoding.schemas.reading import MAX_SCHEMA, InvalidSchema, read
from dllm_fast.decoding.schemas.tool_calls import CallFinder, call_rules
from dllm_fast.decoding.schemas.validation import Validator, load_json
from dllm_fast.decoding.shapes import AnswerShape


class OfferedTool(NamedTuple):
    name: str
    parameters: str  # a schema, as JSON text
    strict: bool


@contextlib.contextmanager
def _reading(tool: OfferedTool) -> Iterator[None]:
    """Name the tool in an error. A tool that isn't strict fails only if its schema is invalid."""
    try:
        yield
    except ValueError as error:
        if tool.strict or isinstance(error, InvalidSchema):
            raise ValueError(f"the tool {tool.name}: {error}") from None


@dataclass(frozen=True)
class _ReplyParser:
    """Returns the value of a reply's call or of its wrapped content, or raises if it is invalid."""

    finder: CallFinder
    tools: dict[str, Validator]
    content: Validator | None

    def __call__(self, text: str) -> Any:
        content, name, arguments = self.finder.parts(text)
        if name is None:
            return self.content and self.content(content)
        try:
            return self.tools.get(name, load_json)(arguments)
        except ValueError as error:
            raise ValueError(f"the arguments of {name}: {error}") from None


@blaming("schema")
def calls_shape(tools: Sequence[OfferedTool], reply: str | None, or_text: bool) -> AnswerShape:
    """Return the shape of a call to one of `tools`.

    Args:
        tools: A tool that isn't strict takes any object, if its parameters can't be enforced.
        reply: The schema of a wrapped value that may be given in place of a call.
        or_text: Whether free text may precede the call, or replace it.
    """
    grammar, room = JsonGrammar(), MAX_SCHEMA
    try:
        wrapped = None if reply is None else read(reply)
        reply_rule = grammar.add(wrapped) if wrapped else None
    except ValueError as error:
        raise ValueError(f"the reply's format: {error}") from None
    arguments, validators = {tool.name: "object" for tool in tools}, {}
    for tool in sorted(tools, key=lambda tool: not tool.strict):
        with _reading(tool):
            fits = len(tool.parameters) <= room
            if not fits or (schema := read(tool.parameters, of_a_tool=True)).size > room:
                raise ValueError(f"the tools' schemas may have {MAX_SCHEMA:,} characters in all")
            room -= schema.size
            validators[tool.name] = Validator(schema)
            arguments[tool.name] = grammar.add(schema, as_object=True)

    finder = CallFinder(list(arguments), wraps=wrapped is not None)
    parse = _ReplyParser(finder, validators, Validator(wrapped) if wrapped else None)
    shape = functools.partial(
        AnswerShape, "schema", identity=(*tools, reply), calls=finder, or_text=or_text
    )
    any_arguments = call_rules(dict.fromkeys(arguments, "object"), reply_rule and "any", or_text)
    looser = shape(any_arguments, json=JsonGrammar())
    return shape(
        call_rules(arguments, reply_rule, or_text), parse=parse, json=grammar, looser=looser
    )
