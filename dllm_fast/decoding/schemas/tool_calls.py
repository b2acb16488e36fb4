"""The form of a tool call: its grammar, and how it is found in a reply.

A call is {"name": NAME, "arguments": {...}}. A reply is free text until it has written such an
opening with the name of an offered tool. From there on the grammar holds it to that tool's
parameters, and the reply ends with the call.
"""

import contextlib
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from dllm_fast.decoding.schemas.json_grammar import WHITESPACE
from dllm_fast.extras import require

_WS = WHITESPACE.replace("(", "(?:")
# What models write before a call, and what is therefore no part of the reply's content.
_TYPE = _WS.join(['"type"', ":", '"function"', ",", ""])
_OUTER = _WS.join([r"\{", f'{_TYPE}"function"', ":", ""])  # as templates list the tools
_WRAPPING = rf"(?:<tool_call>{_WS})?(?:```\w{{0,12}}{_WS})?(?:\[{_WS})?(?:{_OUTER})?"
_EITHER_KEY = "(?:arguments|parameters)"  # models of Llama's kind write the second
# If a reply that calls no tool must be JSON too, it is wrapped, so that it can't pass for a call.
_REPLY_OPENING = _WS.join([r"\{", '"reply"', ":"])
_BEFORE_NAME = _WS.join([r"\{", '"name"', ":", '"'])
# In free text, a call may give its type first, as Llama's do.
_BEFORE_NAME_IN_TEXT = _WS.join([r"\{", f'(?:{_TYPE})?"name"', ":", '"'])


def _any_of(names: Sequence[str]) -> str:
    return "|".join(name.replace(".", r"\.") for name in names)


def _from_name(names: Sequence[str], key: str = _EITHER_KEY) -> str:
    """Return a regex of a call from its name up to its arguments."""
    return _WS.join([f'(?P<name>{_any_of(names)})"', ",", f'"{key}"', ":"])


def call_rules(arguments: Mapping[str, str], reply: str | None, or_text: bool) -> str:
    """Return a reply's Lark, given the rules of each tool's arguments and of a wrapped value.

    A lazy lexeme ends at its first match, and wins over free text that could go on. All tools share
    the one that reads free text, since the lexer's work would otherwise grow with their number.
    """
    key, calls, lines = _EITHER_KEY if or_text else "arguments", [], ['SPACES: WS & ~""']
    for i, (name, rule) in enumerate(arguments.items()):
        lines.append(f"name{i}[lazy]: /{_from_name([name], key)}/")
        calls.append(f"name{i} SPACES? {rule} RBRACE")
    if or_text:
        lines.append("value: /(?s:.*)/ | head (call | value)")
        lines.append(f"head[lazy]: /(?s:.*){_BEFORE_NAME_IN_TEXT}/")
    else:
        wrapped = "" if reply is None else f" | /{_REPLY_OPENING}/ SPACES? {reply} RBRACE"
        lines.append(f"value: /{_BEFORE_NAME}/ call{wrapped}")
    return "\n".join([*lines, f"call: {' | '.join(calls)}"])


class Parts(NamedTuple):
    """A reply, divided into its content and its call."""

    content: str
    tool: str | None = None
    arguments: str = ""


class CallFinder:
    """Finds a call to one of these tools in a reply. With `wraps`, other replies are wrapped."""

    def __init__(self, names: Sequence[str], wraps: bool = False) -> None:
        compiled = require("regex", "schema").compile  # which can find the start of a match
        opening = _BEFORE_NAME_IN_TEXT + _from_name(names)
        self._names, self._opening = names, compiled(opening)
        self._call = compiled(_WRAPPING + opening)
        self._reply = compiled(_REPLY_OPENING) if wraps else None
        # Where the arguments come first or are left out, only the whole object shows a call.
        name_alone = _WS.join(['"name"', ":", f'"(?:{_any_of(names)})"', r"\}"])
        self._whole = compiled(rf'{_WRAPPING}(?P<object>\{{){_WS}(?:"{_EITHER_KEY}"|{name_alone})')

    def start(self, text: str) -> int | None:
        """Return the index of the brace from which the grammar holds `text` to a call."""
        found = self._opening.search(text)
        return found and found.start()

    def before_call(self, text: str) -> str:
        """Return the part of an unfinished reply that can't turn out to belong to a call."""
        found = (x.search(text, partial=True) for x in (self._call, self._whole))
        return text[: min((x.start() for x in found if x), default=None)]

    def parts(self, text: str, *, final: bool = True, cut_short: bool = False) -> Parts:
        """Divide a reply. Unless it is `final`, leave out whatever later text may change."""

        def value_after(opening: Any) -> str:
            """Return the rest of the text, without the brace that closes `opening`."""
            rest = text[opening.end() :].strip()
            return rest if cut_short else rest.removesuffix("}").rstrip()

        if self._reply and (found := self._reply.match(text, partial=not final)):
            return Parts("" if found.partial else value_after(found))
        if found := self._call.search(text):
            return Parts(text[: found.start()].rstrip(), found["name"], value_after(found))
        if not final:
            return Parts(self.before_call(text).rstrip())
        if found := self._whole.search(text):
            with contextlib.suppress(ValueError, RecursionError):
                call, _ = json.JSONDecoder().raw_decode(text, found.start("object"))
                given = call.get("arguments", call.get("parameters", {}))
                if call.get("name") in self._names and isinstance(given, dict):
                    return Parts(text[: found.start()].rstrip(), call["name"], json.dumps(given))
        return Parts(text)
