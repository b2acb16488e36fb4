"""A conversation in the terminal."""

import contextlib
import dataclasses
import importlib
import os
import sys
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.text import Text

from dllm_fast.cli.examples import check_examples_fit
from dllm_fast.cli.flags import MachineOptions, decode_flags, route_options
from dllm_fast.cli.options import ExampleOptions, ModelOptions, SearchOptions
from dllm_fast.cli.progress import live_answer
from dllm_fast.declare import values_of
from dllm_fast.formats.tables import printable
from dllm_fast.prompts.wording import Wording
from dllm_fast.routing.options import Options

if TYPE_CHECKING:
    from dllm_fast.models.model import Model
    from dllm_fast.prompts.prompt import Prompt
    from dllm_fast.routing.results import RouteResult

DecodeOptions: Any = decode_flags("choices", "weigh", "blanks")  # a reply is one free text
Turn = tuple[str, str]  # a message and its reply
_REPLY_ROOM = 256  # tokens kept free for a reply of automatic length, or a quarter of the context


def command(
    *,
    model: ModelOptions,
    machine: MachineOptions,
    examples: ExampleOptions,
    decoding: DecodeOptions,
    search: SearchOptions,
) -> None:
    """Talk to a model, and watch each reply resolve.

    Here --gen-length is auto by default, and the model's chat template is used unless it has none
    or you give --template or --separator. From a pipe, each line is a message.
    """
    if str(examples.examples) == "-":
        raise ValueError("standard input holds the messages, so --examples must be a file")
    decoding = dataclasses.replace(decoding, gen_length=decoding.gen_length or "auto")
    options = route_options(machine, decoding, search)
    pairs = examples.draw(decoding.seed, options)
    loaded = model.load()
    if loaded.tokenizer.chat_template and not options.keys() & {"template", "separator"}:
        options["chat"] = True
    check_examples_fit(loaded, pairs, options)

    conversation, failures = Conversation(loaded, pairs, options), 0
    for message in _typed() if sys.stdin.isatty() else sys.stdin:
        if message := message.lstrip("\ufeff").strip():
            try:
                with _no_echo():
                    _show(conversation.reply(message))
            except KeyboardInterrupt:
                _note("Stopped. The conversation stands as it did before that message.")
            except (ValueError, MemoryError) as error:
                _note(f"error: {error}")
                failures += 1
    if failures and not sys.stdin.isatty():
        raise ValueError(f"{failures} of the messages got no reply")


class Conversation:
    """The earlier turns travel with the query, in their order, to each place among the examples."""

    def __init__(
        self, model: "Model", examples: Sequence[Sequence[str]], options: dict[str, Any]
    ) -> None:
        self._model, self._examples, self._options = model, examples, Options.read(**options)
        self._turns: list[Turn] = []

    def reply(self, message: str) -> "RouteResult":
        """If it raises, the conversation is unchanged."""
        from dllm_fast.engine.core import complete
        from dllm_fast.routing.programs import routing, watching
        from dllm_fast.routing.query import TokenizedQuery
        from dllm_fast.routing.resolve import resolve

        prompt, dropped = self._prompt(message)
        outputs = [output for _, output in self._examples]
        replies = [reply for _, reply in self._turns[dropped:]]
        query = TokenizedQuery(prompt, outputs=outputs, replies=replies)
        plan = resolve(self._model, query, (), self._options)
        with live_answer("Replying", routed=bool(self._examples)) as callbacks:
            result = complete(self._model, routing(plan), watching(*callbacks))
        self._turns = [*self._turns[dropped:], (message, result.text)]
        if dropped:
            which = "turn was" if dropped == 1 else f"{dropped} turns were"
            _note(f"The context is full, so the oldest {which} dropped.")
        return result

    def _prompt(self, message: str) -> tuple["Prompt", int]:
        """And how many of the oldest turns had to go, to leave room for the reply."""
        from dllm_fast.prompts.prompt import Prompt

        model, shots, length = self._model, len(self._examples), self._options.gen_length
        wording = values_of(self._options, Wording)
        whole = Prompt.from_text(model, message, [*self._examples, *self._turns], **wording)
        bare = Prompt.from_text(model, message, self._examples, **wording)
        turns = [(*turn, *whole.joint) for turn in whole.examples[shots:]]

        context = min(model.max_length or sys.maxsize, model.trained_length or sys.maxsize)
        reply = min(_REPLY_ROOM, context // 4) if length == "auto" else length
        excess, dropped = bare.length + sum(map(len, turns)) + reply - context, 0
        while excess > 0 and dropped < len(turns):
            excess, dropped = excess - len(turns[dropped]), dropped + 1
        return dataclasses.replace(bare, query=[*chain(*turns[dropped:]), *whole.query]), dropped


def _typed() -> Iterator[str]:
    with contextlib.suppress(ImportError):  # it gives input() editing, history and pasted newlines
        importlib.import_module("readline").parse_and_bind("set enable-bracketed-paste on")
    _note("Ctrl-C stops a reply, and Ctrl-D ends the conversation.")
    while True:
        try:
            yield input("> " if sys.stdout.isatty() else "")
        except KeyboardInterrupt:
            _note("\nCtrl-D ends the conversation.")
        except EOFError:
            _note("")
            return


@contextlib.contextmanager
def _no_echo() -> Iterator[None]:
    """Keys typed ahead would move the cursor from under the reply. They wait for the prompt."""
    if sys.platform == "win32" or not os.isatty(0):
        yield
        return
    import termios

    modes = termios.tcgetattr(0)
    try:
        termios.tcsetattr(0, termios.TCSANOW, [*modes[:3], modes[3] & ~termios.ECHO, *modes[4:]])
        yield
    finally:
        termios.tcsetattr(0, termios.TCSANOW, modes)


def _show(result: "RouteResult") -> None:
    text = printable(result.text, keep="\n\t")
    if not sys.stdout.isatty():
        print(text, flush=True)
    else:
        Console().print(Text(text))  # wrapped as it was while it resolved
        if (shots := len(result.placements) - 1) > 0:
            _note(f"Answered after {result.position} of the {shots} examples.")
    if result.winner.finish_reason == "length":
        _note(f"The reply filled its {result.gen_length:,} positions, so it may be cut short.")
    if sys.stdout.isatty():
        print()


def _note(text: str) -> None:
    Console(stderr=True).print(Text(printable(text, keep="\n"), style="dim"), soft_wrap=True)
