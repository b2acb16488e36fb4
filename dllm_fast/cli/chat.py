"""`dllm-fast chat`: holds a conversation with a model in the terminal."""

import contextlib
import dataclasses
import importlib
import os
import sys
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

from rich.console import Console
from rich.text import Text

import dllm_fast
from dllm_fast.cli.examples import check_examples_fit
from dllm_fast.cli.flags import decode_flags, route_arguments
from dllm_fast.cli.options import ExampleOptions, ModelOptions, SearchOptions
from dllm_fast.cli.progress import live_answer
from dllm_fast.declare import values_of
from dllm_fast.formats.tables import printable
from dllm_fast.prompts.wording import Wording
from dllm_fast.routing.options import Options

DecodeOptions: Any = decode_flags("choices", "weigh", "blanks")  # a reply is one free text
Turn = tuple[str, str]  # a message and its reply
_REPLY_ROOM = 256  # tokens kept free for a reply of automatic length, or a quarter of the context


def command(
    *,
    model: ModelOptions,
    examples: ExampleOptions,
    decoding: DecodeOptions,
    search: SearchOptions,
) -> None:
    """Talk to a model, and watch each reply resolve.

    Here --gen-length is auto by default, and the model's chat template is used unless it has none
    or you give --no-chat, --template or --separator. From a pipe, each line is a message.
    """
    if str(examples.examples) == "-":
        raise ValueError("standard input holds the messages, so --examples must be a file")
    decoding = dataclasses.replace(decoding, gen_length=decoding.gen_length or "auto")
    arguments = route_arguments(decoding, search)
    pairs, arguments = examples.draw(decoding.seed, arguments)
    loaded = model.load()
    if loaded.tokenizer.chat_template and not arguments.keys() & {"template", "separator"}:
        arguments.setdefault("chat", True)
    check_examples_fit(loaded, pairs, arguments)

    conversation = Conversation(loaded, pairs, Options.read(**arguments))
    failures = 0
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


@dataclasses.dataclass
class Conversation:
    """A chat's turns, which travel in order with the query to each place among the examples."""

    model: "dllm_fast.Model"
    examples: Sequence[Sequence[str]]
    options: Options
    turns: Sequence[Turn] = ()

    def reply(self, message: str) -> "dllm_fast.RouteResult":
        """Answer a message, and add the turn. After an error, the conversation is unchanged."""
        from dllm_fast.engine.core import complete
        from dllm_fast.routing.programs import routing, watching
        from dllm_fast.routing.query import TokenizedQuery
        from dllm_fast.routing.resolve import resolve

        prompt, dropped = self._prompt(message)
        outputs = [output for _, output in self.examples]
        replies = [reply for _, reply in self.turns[dropped:]]
        query = TokenizedQuery(prompt, outputs=outputs, replies=replies)
        plan = resolve(self.model, query, (), self.options)
        with live_answer("Replying", routed=bool(self.examples)) as callbacks:
            result = complete(self.model, routing(plan), watching(*callbacks))
        self.turns = [*self.turns[dropped:], (message, result.text)]
        if dropped:
            which = "turn was" if dropped == 1 else f"{dropped} turns were"
            _note(f"The context is full, so the oldest {which} dropped.")
        return result

    def _prompt(self, message: str) -> tuple["dllm_fast.Prompt", int]:
        """Return a message's prompt, and how many old turns were dropped to fit the reply."""
        model, length = self.model, self.options.gen_length
        wording = values_of(self.options, Wording)
        shown = [*self.examples, *self.turns]
        whole = dllm_fast.Prompt.from_text(model, message, shown, **wording)
        bare = dllm_fast.Prompt.from_text(model, message, self.examples, **wording)
        turns = [(*turn, *whole.joint) for turn in whole.examples[len(self.examples) :]]

        context = min(model.max_length or sys.maxsize, model.trained_length or sys.maxsize)
        reply = min(_REPLY_ROOM, context // 4) if length == "auto" else length
        while turns and bare.length + sum(map(len, turns)) + reply > context:
            del turns[0]
        prompt = dataclasses.replace(bare, query=[*chain(*turns), *whole.query])
        return prompt, len(self.turns) - len(turns)


def _typed() -> Iterator[str]:
    """Yield each message that the user types, until Ctrl-D."""
    with contextlib.suppress(ImportError):  # readline adds editing, history and pasted newlines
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
    """Hide keys that are typed ahead, which would move the cursor from under the reply.

    The keys wait for the next prompt.
    """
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


def _show(result: "dllm_fast.RouteResult") -> None:
    text = printable(result.text, keep="\n\t")
    if not sys.stdout.isatty():
        print(text, flush=True)
    else:
        Console().print(Text(text))  # rich wraps the text as it did in the live view
        if shots := len(result.placements) - 1:
            _note(f"Answered after {result.position} of the {shots} examples.")
    if result.winner.finish_reason == "length":
        _note(f"The reply filled its {result.gen_length:,} positions, so it may be cut short.")
    elif mismatch := result.winner._mismatch:
        _note(f"The reply doesn't match the schema: {mismatch}")
    if sys.stdout.isatty():
        print()


def _note(text: str) -> None:
    Console(stderr=True).print(Text(printable(text, keep="\n"), style="dim"), soft_wrap=True)
