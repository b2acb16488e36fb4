"""Checks, without a model, the JSON schema or the pattern that an answer must match."""

import functools
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from dllm_fast.checks import blaming, check_unicode
from dllm_fast.decoding.keywords import MAX_DEPTH, enforceable
from dllm_fast.decoding.patterns import MAX_PATTERN, SPACE, in_rust

MAX_SCHEMA = 100_000  # characters


class Mismatch(UserWarning):
    """Warns that an example's output doesn't match the schema or the pattern."""


class OrText(NamedTuple):
    """A schema for an optional tool call. It also allows any text that doesn't open with {."""

    schema: Any


@dataclass(frozen=True)
class AnswerShape:
    """A checked schema or pattern. Shapes that are equal share their compiled grammars."""

    setting: str  # "schema" or "regex"
    rule: str  # the right-hand side of a rule in llguidance's dialect of Lark
    or_text: bool = False
    given: Any = field(default=None, compare=False)  # as a run stores it
    parse: Callable[[str], Any] | None = field(default=None, compare=False)

    def lark(self, lead: bool) -> str:
        """Return the grammar in Lark. With `lead`, the answer may start with a space."""
        space = '" "? ' if lead else ""
        if self.setting == "regex":  # one lexeme, since the lexer never gives a space back
            return f"start: VALUE\nVALUE: {space}{self.rule}"
        start = f"{space}value"
        if self.or_text:
            start = f"/[{SPACE}]*([^{{{SPACE}](?s:.*))?/ | /[{SPACE}]+/? value"
        return f"start: {start}\nvalue: {self.rule}"

    def respaced(self, text: str) -> str:
        """Return JSON with the spacing that an answer would have, and other text unchanged."""
        try:
            return json.dumps(json.loads(text), ensure_ascii=False) if self.parse else text
        except (ValueError, RecursionError):
            return text


SchemaLike = Mapping[str, Any] | bool | type | OrText | AnswerShape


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
    or_text = isinstance(schema, OrText)
    given: Any = schema.schema if isinstance(schema, OrText) else schema
    parse = json.loads
    if isinstance(given, type) and hasattr(given, "model_json_schema"):
        given, parse = given.model_json_schema(), given.model_validate_json
    if not isinstance(given, Mapping | bool):
        raise ValueError(
            f"schema must be a JSON schema, as a dict, or a pydantic model, got {given!r:.80}"
        )
    try:
        plain = dict(given) if isinstance(given, Mapping) else given
        text = json.dumps(plain, ensure_ascii=False, allow_nan=False)
    except RecursionError:
        raise ValueError(f"schema is nested more than {MAX_DEPTH} levels deep") from None
    except (TypeError, ValueError) as error:
        raise ValueError(f"schema is not JSON: {error}") from None
    _check_size("schema", text, MAX_SCHEMA)
    return AnswerShape("schema", f"%json {enforceable(text)}", or_text, json.loads(text), parse)


def _check_size(setting: str, text: str, most: int) -> None:
    if len(text) > most:
        raise ValueError(f"{setting} has {len(text):,} characters, and the limit is {most:,}")
    check_unicode(setting, text)


@blaming("regex")
def regex_shape(pattern: str) -> AnswerShape:
    if not isinstance(pattern, str) or not pattern:
        raise ValueError(f"regex must be a pattern, as text that isn't empty, got {pattern!r:.80}")
    return _checked_pattern(pattern)


@functools.lru_cache(maxsize=64)  # every query of a file asks again
def _checked_pattern(pattern: str) -> AnswerShape:
    _check_size("regex", pattern, MAX_PATTERN)
    try:  # compiling it takes up to a minute, to fold the case of wide classes
        re._parser.parse(pattern)  # type: ignore[attr-defined]
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"regex {pattern!r:.80} is not valid: {error}") from None
    try:
        return AnswerShape("regex", f"/{in_rust(pattern)}/", given=pattern)
    except ValueError as error:
        raise ValueError(f"regex {error}") from None
