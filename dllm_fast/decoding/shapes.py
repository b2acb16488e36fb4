"""Checks, without a model, the JSON schema or the pattern that an answer must match."""

import functools
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dllm_fast.checks import blaming, check_unicode
from dllm_fast.decoding.patterns import in_rust
from dllm_fast.decoding.schemas.json_grammar import JsonGrammar, KeyOrders
from dllm_fast.decoding.schemas.reading import as_text, read
from dllm_fast.decoding.schemas.tool_calls import CallFinder
from dllm_fast.decoding.schemas.validation import Validator

MAX_PATTERN = 10_000  # characters


class Mismatch(UserWarning):
    """Warns that an example's output doesn't match the schema or the pattern."""


@dataclass(frozen=True)
class AnswerShape:
    """A checked schema or pattern. Shapes that are equal share their compiled grammars."""

    setting: str  # "schema" or "regex"
    rules: str  # in llguidance's dialect of Lark; they define `value`, or for a pattern `VALUE`
    identity: object  # what it was made of, which decides all the fields below
    given: Any = field(default=None, compare=False)  # as a run stores it
    # Returns the value of a finished answer, or raises a `ValueError` that says why it has none.
    parse: Callable[[str], Any] | None = field(default=None, compare=False)
    json: JsonGrammar | None = field(default=None, compare=False)  # the rules that `rules` use
    calls: CallFinder | None = field(default=None, compare=False)  # if the answer may call tools
    or_text: bool = False  # free text may precede such a call, or replace it
    # Takes over if llguidance can't follow the rules. It leaves more to the validator.
    looser: "AnswerShape | None" = field(default=None, compare=False)

    def lark(self, lead: bool, key_orders: KeyOrders | None = None) -> str:
        """Return the grammar in Lark. With `lead`, the answer may start with a space."""
        space = '" "? ' if lead and not self.or_text else ""
        if self.json is None:  # one lexeme, since the lexer never gives a space back
            return f"start: WHOLE\nWHOLE: {space}VALUE\n{self.rules}"
        return f"start: {space}value\n{self.rules}\n{self.json.lark(key_orders or {})}"


SchemaLike = Mapping[str, Any] | bool | type | AnswerShape


def read_schema(path: str | Path) -> Any:
    try:
        schema = json.loads(Path(path).read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"the schema in {path} is not JSON: {error}") from None
    if not isinstance(schema, dict | bool):
        raise ValueError(f"the schema in {path} must be a JSON object, got {schema!r:.80}")
    return schema


@blaming("schema")
def schema_shape(schema: SchemaLike) -> AnswerShape:
    if isinstance(schema, AnswerShape):
        return schema
    if isinstance(schema, type) and hasattr(schema, "model_json_schema"):
        from dllm_fast.decoding.schemas import pydantic_models  # pydantic is optional

        return json_shape(as_text(pydantic_models.schema_of(schema)), schema)
    if not isinstance(schema, Mapping | bool):
        raise ValueError(
            f"schema must be a JSON schema, as a dict, or a pydantic model, got {schema!r:.80}"
        )
    return json_shape(as_text(schema if isinstance(schema, bool) else dict(schema)))


@functools.lru_cache(maxsize=64)  # every query of a file asks again
@blaming("schema")
def json_shape(text: str, model: type | None = None) -> AnswerShape:
    """Return the shape of a schema's JSON text. If it is a pydantic `model`'s, that validates."""
    schema, grammar = read(text), JsonGrammar()
    parse: Callable[[str], Any] = Validator(schema)
    if model is not None:
        from dllm_fast.decoding.schemas import pydantic_models

        parse = functools.partial(pydantic_models.validated, model)
    rule = grammar.add(schema, any_letter=model is not None)
    looser = AnswerShape("schema", "value: any", None, json=JsonGrammar())
    rules, given = f"value: {rule}", json.loads(text)
    return AnswerShape("schema", rules, (text, model), given, parse, grammar, looser=looser)


@blaming("regex")
def regex_shape(pattern: str) -> AnswerShape:
    if not isinstance(pattern, str) or not pattern:
        raise ValueError(f"regex must be a pattern, as text that isn't empty, got {pattern!r:.80}")
    return _checked_pattern(pattern)


@functools.lru_cache(maxsize=64)
def _checked_pattern(pattern: str) -> AnswerShape:
    if len(pattern) > MAX_PATTERN:
        raise ValueError(f"regex has {len(pattern):,} characters, and the limit is {MAX_PATTERN:,}")
    check_unicode("regex", pattern)
    try:  # compiling it takes up to a minute, to fold the case of wide classes
        re._parser.parse(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"regex {pattern!r:.80} is not valid: {error}") from None
    try:
        return AnswerShape("regex", f"VALUE: /{in_rust(pattern)}/", pattern, given=pattern)
    except ValueError as error:
        raise ValueError(f"regex {error}") from None
