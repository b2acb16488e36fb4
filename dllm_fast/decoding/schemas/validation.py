"""Checks a finished answer against the user's own JSON schema, in bounded time.

jsonschema does the checking. Left alone, it can take exponential time, both in a pattern and in
unions that refer to one another. So here every step is charged to an allowance, and no pattern of
the user's reaches Python's `re`, which can't be stopped.
"""

import functools
import json
import math
import pickle
import time
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from fractions import Fraction
from typing import Any

from dllm_fast.decoding.schemas.formats import FORMATS
from dllm_fast.decoding.schemas.patterns import compile_pattern
from dllm_fast.decoding.schemas.reading import IN_EVERY_DRAFT, Json, Schema, levels
from dllm_fast.extras import require

# The allowance of processor time for one check.
SECONDS, SECONDS_A_CHARACTER = 0.1, 2e-5
_LONGEST_STEP = 0.02  # a step that takes longer was interrupted by the garbage collector


class Allowance:
    """The processor time that is left for one check, and the patterns that may use it up."""

    def __init__(self, seconds: float, patterns: Mapping[str, Any]) -> None:
        self._left, self._patterns, self._clock = seconds, patterns, time.thread_time()

    def spend(self, most: float = _LONGEST_STEP) -> None:
        """Charge the time since the last call, up to `most`. Raise if none is left."""
        before, self._clock = self._clock, time.thread_time()
        self._left -= min(self._clock - before, most)
        if self._left <= 0:
            raise TimeoutError

    def search(self, pattern: str, text: str) -> bool:
        """Return whether a schema's pattern occurs in `text`."""
        search = self._patterns[pattern].search
        while True:  # the package's own clock counts every thread's time, so it may stop too soon
            self.spend()
            try:
                return bool(search(text, concurrent=False, timeout=self._left))
            except TimeoutError:
                self.spend(math.inf)


_allowance: ContextVar[Allowance] = ContextVar("allowance")


def load_json(text: str) -> Any:
    """Parse JSON, and refuse a number that a float can't hold."""

    def finite(number: str) -> float:
        if not math.isfinite(value := float(number)):
            raise ValueError(f"{number:.40} is no finite number")
        return value

    try:
        return json.loads(text, parse_float=finite, parse_constant=finite)
    except RecursionError:
        raise ValueError("the answer is nested too deeply") from None


class Validator:
    """Checks answers against one schema. It can be pickled."""

    def __init__(self, schema: Schema) -> None:
        self._root, self._draft, self._patterns = schema.root, schema.draft, schema.patterns
        self._with_key_patterns = [node for node in schema.nodes if node.get("patternProperties")]

    def __call__(self, text: str) -> Any:
        """Return the value of a JSON text, or raise a `ValueError` that says why it is invalid."""
        value, seconds = load_json(text), SECONDS + SECONDS_A_CHARACTER * len(text)
        bounded, nothing_to_fetch = _bounded(self._draft), require("referencing", "schema").Registry
        token = _allowance.set(Allowance(seconds, self._patterns))
        try:
            root = self._with_keys_listed(value) if self._with_key_patterns else self._root
            error = next(bounded(root, registry=nothing_to_fetch()).iter_errors(value), None)
        except TimeoutError:
            raise ValueError(f"checking it against the schema took over {seconds:.1f} s") from None
        except RecursionError:
            raise ValueError("the answer or the schema is nested too deeply to check") from None
        finally:
            _allowance.reset(token)
        if error is None:
            return value
        error = require("jsonschema.exceptions", "schema").best_match([error])
        message = error.message.removesuffix(": ")  # it can't list the hidden `patternProperties`
        raise ValueError(f"at {error.json_path:.200}: {message:.300}")

    def _with_keys_listed(self, value: Any) -> Json:
        """Return a copy of the schema that lists the value's keys in place of `patternProperties`.

        The two mean the same for this value. Three keywords would give those patterns to `re`.
        """
        objects = (x for level in levels(value) for x in level if isinstance(x, dict))
        keys, search = {key for x in objects for key in x}, _allowance.get().search
        root, nodes = pickle.loads(pickle.dumps((self._root, self._with_key_patterns)))  # a copy
        for node in nodes:
            patterns = node["patternProperties"]
            node["patternProperties"] = _Unlisted(patterns)
            for pattern, inner in patterns.items():
                matching = [key for key in keys if search(pattern, key)]
                node["properties"] = dict.fromkeys(matching, True) | node.get("properties", {})
                node.setdefault("allOf", []).append({"properties": dict.fromkeys(matching, inner)})
        return root


class _Unlisted(dict[str, Any]):
    """A mapping that seems empty, though a "$ref" can still point into it."""

    def __init__(self, hidden: Json) -> None:
        self._hidden = hidden

    def __missing__(self, key: str) -> Any:
        return self._hidden[key]


def _canonical(value: Any) -> Any:
    """Return a key that two JSON values share only if they are equal, as 1 and 1.0 are."""
    if isinstance(value, dict):
        return frozenset((key, _canonical(inner)) for key, inner in value.items())
    if isinstance(value, list):
        return tuple(map(_canonical, value))
    return (bool, value) if isinstance(value, bool) else value  # to Python, True equals 1


def _pattern(pattern: str, value: Any) -> str | None:
    fails = isinstance(value, str) and not _allowance.get().search(pattern, value)
    return f"does not match {pattern!r}" if fails else None


@functools.cache
def _compiled_format(name: str) -> Any:
    return compile_pattern(FORMATS[name])


def _format(name: str, value: Any) -> str | None:
    fails = isinstance(value, str) and name in FORMATS and not _compiled_format(name).match(value)
    return f"is not a {name!r}" if fails else None


def _multiple_of(step: float, value: Any) -> str | None:
    """Divide as decimals, since as floats 19.99 is no multiple of 0.01."""
    fails = type(value) in (int, float) and Fraction(str(value)) % Fraction(str(step))
    return f"is not a multiple of {step}" if fails else None


def _unique_items(wanted: bool, value: Any) -> str | None:
    """Hash the items, since jsonschema compares every pair."""
    fails = wanted and isinstance(value, list) and len({*map(_canonical, value)}) < len(value)
    return "has an item twice" if fails else None


def _is_other_text(branch: Any, value: Any) -> bool:
    """Return whether a subschema allows only one text, which `value` is not."""
    if not isinstance(branch, dict) or "$ref" in branch:  # older drafts ignore what is beside it
        return False
    return isinstance(branch.get("const"), str) and branch["const"] != value


_OURS: dict[str, Callable[[Any, Any], str | None]] = {
    "pattern": _pattern,
    "format": _format,
    "multipleOf": _multiple_of,
    "uniqueItems": _unique_items,
}


@functools.cache
def _bounded(draft: Any) -> Any:
    """Return a validator class like `draft`, which charges each of its steps to the allowance."""
    jsonschema = require("jsonschema", "schema")

    def as_keyword(check: Callable[[Any, Any], str | None]) -> Callable[..., Iterator[Any]]:
        def keyword(validator: Any, setting: Any, value: Any, node: Json) -> Iterator[Any]:
            if fault := check(setting, value):
                yield jsonschema.ValidationError(f"{value!r:.80} {fault}")

        return keyword

    def charged(step: Callable[..., Any]) -> Callable[..., Any]:
        def run(*arguments: Any, **keywords: Any) -> Any:
            _allowance.get().spend()
            return step(*arguments, **keywords)

        return run

    def without_other_texts(union: Callable[..., Any]) -> Callable[..., Any]:
        """Spare a union the branches that are another text, as most of a titled enum's are."""

        def keyword(validator: Any, branches: list[Any], value: Any, node: Json) -> Any:
            kept = [branch for branch in branches if not _is_other_text(branch, value)]
            return union(validator, kept, value, node)

        return keyword

    keywords = {name: jsonschema.Draft7Validator.VALIDATORS[name] for name in IN_EVERY_DRAFT}
    keywords |= draft.VALIDATORS | {name: as_keyword(check) for name, check in _OURS.items()}
    keywords |= {name: without_other_texts(keywords[name]) for name in ("anyOf", "oneOf")}
    bounded = jsonschema.validators.extend(draft, {k: charged(v) for k, v in keywords.items()})
    bounded.evolve = charged(bounded.evolve)  # the `unevaluated` keywords follow references alone
    return bounded
