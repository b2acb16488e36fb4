"""Takes apart a few-shot context that lm-evaluation-harness has worded, and builds a `Prompt`."""

import dataclasses
import json
import re
import warnings
from dataclasses import dataclass
from typing import NamedTuple

from dllm_fast.models.model import FAMILIES, Model
from dllm_fast.models.tokens import Ids, unspelled
from dllm_fast.prompts.chat import chat_fields
from dllm_fast.prompts.choices import continuations
from dllm_fast.prompts.cutting import FewShot
from dllm_fast.prompts.masking import without_outputs
from dllm_fast.prompts.prompt import Prompt, PromptTooLong, begin_answer, keeps_space

_CHAT = '{"dllm_fast chat": '


def pack_chat(messages: list[dict[str, str]]) -> str:
    """Pack a chat as JSON. A context must be one string, and rendering would lose the turns."""
    return f"{_CHAT}{json.dumps(messages, ensure_ascii=False)}}}"


def split_context(context: str, marker: str, separator: str) -> tuple[str, list[str], str]:
    """Return the description, the examples and the query, which join to `context` again.

    The first marker that opens a line starts an example, and later markers must follow `separator`.
    If the marker opens no line, the whole context is the query.
    """
    if not marker:
        return _split_unmarked(context, separator)
    first = re.search(f"^{re.escape(marker)}", context, re.MULTILINE)
    if first is None:
        return "", [], context
    boundary = f"(?<={re.escape(separator)})(?={re.escape(marker)})"
    *examples, query = re.split(boundary, context[first.start() :])
    return context[: first.start()], examples, query


def _split_unmarked(context: str, separator: str) -> tuple[str, list[str], str]:
    """Split by the query's last line, such as "Answer:", which each example repeats."""
    *pieces, query = re.split(f"(?<={re.escape(separator)})(?=\\S)", context)
    if (cue := _cue(query)) is None:
        return "", pieces, query
    description = pieces.pop(0) if pieces and cue not in pieces[0] else ""
    examples = [""]
    for piece in pieces:
        examples[-1] += piece
        if cue in piece:
            examples.append("")
    return description, examples[:-1], examples[-1] + query


def _cue(text: str) -> str | None:
    """Return the last line with the newline before it, or None if there is only one line."""
    earlier, newline, line = text.rstrip().rpartition("\n")
    return newline + line if earlier else None


class ScoredContext(NamedTuple):
    """A tokenized context, and the ids of the continuations that are scored after it."""

    prompt: Prompt
    last: Prompt  # for the query last: no separator follows the answer, as in the official scripts
    answers: list[Ids]
    shots: int  # the number of examples, before any were dropped to make room


@dataclass(frozen=True)
class ContextParser:
    """Turns the harness's contexts, whether plain text or packed chats, into prompts."""

    model: Model
    marker: str
    separator: str
    last_only: bool  # the query stays last, so examples that aren't found do no harm

    def prompt(self, context: str, stop: list[str], gen_length: int) -> tuple[Prompt, list[str]]:
        """Return a prompt that leaves room for the answer, and the output of each example."""
        read = self._chat if context.startswith(_CHAT) else self._plain
        prompt, bare_opening, outputs = read(context)
        prompt = dataclasses.replace(prompt, stop=(*prompt.stop, *stop))
        return self._fitted(prompt, bare_opening, gen_length), outputs

    def scored(self, context: str, texts: list[str]) -> ScoredContext:
        model, bare = self.model, context.rstrip()
        is_chat = context.startswith(_CHAT)
        prompt, bare_opening, outputs = (self._chat if is_chat else self._plain)(bare)
        spaced = [" " * prompt._spaces + context[len(bare) :] + text for text in texts]
        ids = continuations(model.tokenizer, prompt.query, spaced)
        _check_continuations(model, texts, ids)
        end = model.eos_ids[:1] if FAMILIES[model.family].ends_scored else ()
        prompt = self._fitted(prompt, bare_opening, max(map(len, ids)) + len(end))
        last = dataclasses.replace(prompt, after=end, closing=() if is_chat else prompt.closing)
        return ScoredContext(prompt, last, ids, len(outputs))

    def _plain(self, context: str) -> tuple[Prompt, tuple[int, ...], list[str]]:
        """Return the prompt, its opening without the description, and the examples' outputs."""
        model = self.model
        description, examples, query = split_context(context, self.marker, self.separator)
        if context and not (examples or self.last_only):
            self._check_zero_shot(context)
        # Each example's answer follows the word that ends the query, such as "Answer: ".
        cue = query[len(query.rstrip()) - len("".join(query.split()[-1:])) :]
        pairs = [("", example.partition(cue)[2]) for example in examples if cue]
        asked = query.removeprefix(self.marker).removesuffix(cue)
        kept = keeps_space(model.tokenizer, query, pairs, asked.strip())
        asking = query if kept else query.rstrip(" ")
        ids = FewShot(model.tokenizer, description, examples, asking, exact=True)
        outputs = [y for _, y in pairs]
        prompt = Prompt(
            query=ids.query,
            examples=ids.examples,
            after=ids.after(self.separator),
            opening=(*model.opening_ids, *ids.opening),
            joint=ids.joint,
            closing=model.closing_ids,
            _stand_in=self._stand_in(ids, examples[0], outputs[0].strip()) if outputs else (),
            _spaces=unspelled(model.tokenizer, query, ids.query),
        )
        return prompt, model.opening_ids, outputs or examples

    def _stand_in(self, ids: FewShot, example: str, output: str) -> Ids:
        if not output:
            return ()
        head, _, tail = example.rpartition(output)
        return without_outputs(
            lambda x, y: ids.another(x + y + tail), (head, output), self.model.mask_id
        )

    def _signs_of_examples(self, text: str) -> tuple[int, bool]:
        """Return how many lines the marker opens, and whether the last line opens an earlier line.

        The harness doesn't say how many examples it gave, but examples start and end as the query
        does.
        """
        marks = self.marker and re.findall(f"^{re.escape(self.marker)}", text, re.MULTILINE)
        cue = _cue(text)
        return len(marks), cue is not None and text.count(cue) > 1

    def _check_zero_shot(self, context: str) -> None:
        marks, repeats = self._signs_of_examples(context)
        absent = f"no line of the context starts with the marker {self.marker!r}"
        cure = "set marker= to the text that starts each example, or to nothing if they share none"
        if self.marker and not marks and repeats and self.separator in context.rstrip():
            raise ValueError(
                f"{absent}, yet it seems to hold examples; {cure}, or positions=-1 to keep the "
                f"query last. The context ends with {context[-80:]!r}"
            )
        if marks > 1 or repeats:
            warnings.warn(
                f"some contexts seem to hold examples, but none was found by the marker "
                f"{self.marker!r} and the separator {self.separator!r}, so their query stays last "
                "and is not routed; set separator= to the task's fewshot_delimiter, with \\n for a "
                f"newline, and {cure}",
                stacklevel=1,
            )
        elif self.marker and not marks:
            warnings.warn(
                f"{absent}, so it runs zero-shot; if it has examples, {cure}", stacklevel=1
            )

    def _check_one_turn(self, query: str) -> None:
        cure = "pass --fewshot_as_multiturn true, or positions=-1 to keep the query last"
        if self.marker and split_context(query, self.marker, self.separator)[1]:
            raise ValueError(
                f"the examples share the query's turn of the chat, so it can't be routed; {cure}"
            )
        marks, repeats = self._signs_of_examples(query)
        if marks > 1 or repeats:
            warnings.warn(
                f"examples seem to share the query's turn of the chat, so it is not routed; {cure}",
                stacklevel=1,
            )

    def _chat(self, context: str) -> tuple[Prompt, tuple[int, ...], list[str]]:
        """Return what `_plain` does, for a context that `pack_chat` made."""
        (messages,) = json.loads(context).values()
        roles = "".join(f"{message['role']} " for message in messages)
        if not re.fullmatch("(system )?(user assistant )*user (assistant )?", roles):
            raise ValueError(f"a chat's user and assistant must take turns, got {roles:.120}")
        texts = [message["content"] for message in messages]
        instruction = texts.pop(0) if roles.startswith("system") else ""
        begun = texts.pop() if roles.endswith("assistant ") else ""  # the task's gen_prefix
        query, pairs = texts.pop(), list(zip(texts[::2], texts[1::2], strict=True))
        if not (pairs or self.last_only):
            self._check_one_turn(query)
        prompt = Prompt(**chat_fields(self.model, query, pairs, instruction))
        bare = Prompt(**chat_fields(self.model, query, [], "")) if instruction else prompt
        bare_opening = min(tuple(bare.opening), tuple(prompt.opening), key=len)
        return begin_answer(self.model, prompt, begun), bare_opening, texts[1::2]

    def _fitted(self, prompt: Prompt, bare_opening: tuple[int, ...], gen_length: int) -> Prompt:
        """Drop the earliest examples, then the description, then the start of the query."""
        limit = self.model.max_length
        if limit is None or prompt.length + gen_length <= limit:
            return prompt
        excess, examples = prompt.length + gen_length - limit, list(prompt.examples)
        while excess > 0 and examples:
            excess -= len(examples.pop(0)) + len(prompt.joint)
        opening = bare_opening if excess > 0 else prompt.opening
        excess -= len(prompt.opening) - len(opening)
        if excess >= len(prompt.query):
            raise PromptTooLong(
                f"an answer of {gen_length:,} tokens leaves no room for a query in the model's "
                f"{limit:,}; lower gen_length or the task's max_gen_toks"
            )
        warnings.warn(
            f"some contexts leave no room for the answer in the model's {limit:,} tokens, so they "
            "lose their earliest examples and, if that is not enough, the start of their text",
            stacklevel=1,
        )
        query = prompt.query[max(0, excess) :]
        return dataclasses.replace(prompt, query=query, examples=examples, opening=opening)


def _check_continuations(model: Model, texts: list[str], ids: list[tuple[int, ...]]) -> None:
    """Refuse an empty continuation. Others only warn, so one odd document can't end a benchmark."""
    if () in ids:
        raise ValueError(f"the continuation {texts[ids.index(())]!r} is empty: it has no token")
    if any(model.tokenizer.unk_token_id in own for own in ids):
        warnings.warn(
            "some continuations hold the unknown token, which is scored in place of their text",
            stacklevel=1,
        )
    if len(set(ids)) < len(set(texts)):
        warnings.warn("some questions have choices with the same tokens, which tie", stacklevel=1)
