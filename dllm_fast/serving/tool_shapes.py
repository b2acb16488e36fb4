"""Makes the shape of a reply that may call tools: its grammar, and the check of its arguments."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from dllm_fast.checks import blaming
from dllm_fast.decoding import schemas
from dllm_fast.decoding.json_grammar import JsonGrammar
from dllm_fast.decoding.schemas import MAX_SCHEMA, InvalidSchema, Schema
from dllm_fast.decoding.shapes import AnswerShape
from dllm_fast.decoding.tool_calls import CallFinder, call_rules
from dllm_fast.decoding.validation import load_json, validated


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


@functools.lru_cache(maxsize=64)  # every turn of an agent asks again
@blaming("schema")
def calls_shape(
    tools: Sequence[OfferedTool], reply: str | None, or_text: bool, loose: bool
) -> AnswerShape:
    """Return the shape of a call to one of `tools`.

    Args:
        tools: A tool that isn't strict takes any object, if its parameters can't be enforced.
        reply: The schema of a wrapped value that may be given in place of a call.
        or_text: Whether free text may precede the call, or replace it.
        loose: Leaves the parameters of the tools that aren't strict to the validator.
    """
    grammar, room = JsonGrammar(), MAX_SCHEMA
    checked: dict[str, Schema] = {}
    arguments = {tool.name: "object" for tool in tools}
    try:
        wrapped = None if reply is None else schemas.read(reply)
        reply_rule = wrapped and grammar.add(wrapped)
    except ValueError as error:
        raise ValueError(f"the reply's format: {error}") from None
    for tool in sorted(tools, key=lambda tool: not tool.strict):
        with _reading(tool):
            if len(tool.parameters) > room:
                raise ValueError(f"the tools' schemas may have {MAX_SCHEMA:,} characters in all")
            room -= len(tool.parameters)
            checked[tool.name] = schemas.read(tool.parameters)
            if tool.strict or not loose:
                arguments[tool.name] = grammar.add(checked[tool.name], as_object=True)
    finder = CallFinder(list(arguments), wraps=wrapped is not None)

    def parse(text: str) -> Any:
        content, name, own = finder.parts(text)
        if name is None:
            return wrapped and validated(wrapped, content)
        try:
            return validated(checked[name], own) if name in checked else load_json(own)
        except ValueError as error:
            raise ValueError(f"the arguments of {name}: {error}") from None

    shape = functools.partial(
        AnswerShape, "schema", identity=(tools, reply), calls=finder, or_text=or_text
    )
    any_arguments = call_rules(dict.fromkeys(arguments, "object"), reply_rule and "any", or_text)
    looser = shape(any_arguments, json=JsonGrammar())
    rules = call_rules(arguments, reply_rule, or_text)
    return shape(rules, parse=parse, json=grammar, looser=looser)
