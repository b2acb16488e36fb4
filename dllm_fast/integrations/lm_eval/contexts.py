"""Takes apart a few-shot context that lm-evaluation-harness has worded, and builds a `Prompt`."""

import dataclasses
import json
import re
import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from dllm_fast.models.model import FAMILIES, Model
from dllm_fast.models.tokens import Ids, unspelled
from dllm_fast.prompts.chat import chat_fields
from dllm_fast.prompts.choices import continuations
from dllm_fast.prompts.cutting import FewShot
from dllm_fast.prompts.masking import without_outputs
from dllm_fast.prompts.prompt import Prompt, begin_answer, keeps_space
from dllm_fast.prompts.room import PromptTooLong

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


def _without_own_lines(text: str, doc: object) -> str:
    """Join the lines of each field of the query's document, since they are no sign of examples."""
    for value in doc.values() if isinstance(doc, Mapping) else ():
        if isinstance(value, str) and "\n" in (value := value.strip()):
            text = text.replace(value, " ".join(value.split()))
    return text.strip()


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
    may_cut: bool = False  # the user gave `max_length`, so a long context may lose its start

    def check_found(self, requests: Iterable[Any]) -> None:
        """Raise if a request's context may hold examples that can't be found, and so not routed.

        The harness doesn't say how many examples it gave. A context in which none is found passes
        only if its text shows that it has none.
        """
        unsplit = defaultdict[tuple[str, bool], list[str]](list)  # by task, and by being a chat
        for request in () if self.last_only else requests:
            context, doc = request.args[0], getattr(request, "doc", None)
            if text := self._if_unsplit(context):
                task = getattr(request, "task_name", ""), context.startswith(_CHAT)
                unsplit[task].append(_without_own_lines(text, doc))
        for (_, is_chat), texts in unsplit.items():
            same_ending = len(set(map(_cue, texts))) == 1
            for text in texts:
                if not self._is_zero_shot(text, same_ending):
                    raise self._unroutable(text, is_chat)

    def prompt(self, context: str, stop: list[str], gen_length: int) -> tuple[Prompt, list[str]]:
        """Return a prompt that leaves room for the answer, and the output of each example."""
        prompt, bare_opening, outputs = self._read(context, self.last_only)
        prompt = dataclasses.replace(prompt, stop=(*prompt.stop, *stop))
        return self._fitted(prompt, bare_opening, gen_length), outputs

    def scored(self, context: str, texts: list[str]) -> ScoredContext:
        model, bare = self.model, context.rstrip()
        prompt, bare_opening, outputs = self._read(bare, last_only=True)
        spaced = [" " * prompt._spaces + context[len(bare) :] + text for text in texts]
        ids = continuations(model.tokenizer, prompt.query, spaced)
        _check_continuations(model, texts, ids)
        end = model.eos_ids[:1] if FAMILIES[model.family].ends_scored else ()
        prompt = dataclasses.replace(prompt, _trim=0)  # scored rows needn't have one length
        prompt = self._fitted(prompt, bare_opening, max(map(len, ids)) + len(end))
        return ScoredContext(prompt, dataclasses.replace(prompt, after=end), ids, len(outputs))

    def _read(self, context: str, last_only: bool) -> tuple[Prompt, tuple[int, ...], list[str]]:
        """Return the prompt, its opening without the description, and the examples' outputs.

        With `last_only`, no token is split to give all rows one length.
        """
        return (self._chat if context.startswith(_CHAT) else self._plain)(context, last_only)

    def _plain(self, context: str, last_only: bool) -> tuple[Prompt, tuple[int, ...], list[str]]:
        model = self.model
        description, examples, query = split_context(context, self.marker, self.separator)
        # Each example's answer follows the word that ends the query, such as "Answer: ".
        cue = query[len(query.rstrip()) - len("".join(query.split()[-1:])) :]
        pairs = [("", example.partition(cue)[2]) for example in examples if cue]
        asked = query.removeprefix(self.marker).removesuffix(cue)
        kept = keeps_space(model.tokenizer, query, pairs, asked.strip())
        asking = query if kept else query.rstrip(" ")
        ids = FewShot(model.tokenizer, description, examples, asking, exact=True)
        outputs = [y for _, y in pairs]
        example_ids, after = list(ids.examples), ids.after(self.separator)
        if examples and not (last_only or model._is_masked_lm):
            example_ids[-1] = ids.detached(examples[-1], self.separator)
        prompt = Prompt(
            query=ids.query,
            examples=example_ids,
            after=after,
            opening=(*model.opening_ids, *ids.opening),
            joint=ids.joint,
            closing=model.closing_ids,
            _trim=0 if model._is_masked_lm else len(after),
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

    def _if_unsplit(self, context: str) -> str:
        """Return a context in which no example is found, or a chat's only question, or else ""."""
        if not context.startswith(_CHAT):
            return "" if split_context(context, self.marker, self.separator)[1] else context
        (messages,) = json.loads(context).values()
        asked = [message["content"] for message in messages if message["role"] == "user"]
        return asked[0] if len(asked) == 1 else ""

    def _is_zero_shot(self, text: str, same_ending: bool) -> bool:
        """Return whether `text` is one line, or shows a part of the task's template just once.

        Each example would repeat that part: the marker, or a last line such as "Answer:". A last
        line is the template's if all the task's contexts have the `same_ending`, and if it is not
        the whole of the last paragraph.
        """
        marks = self.marker and re.findall(f"^{re.escape(self.marker)}", text, re.MULTILINE)
        if (cue := _cue(text)) is None:
            return True
        if len(marks) > 1 or f"\n{text}".count(cue) > 1:
            return False
        return bool(marks) or (same_ending and "\n" in text.rpartition(self.separator)[2])

    def _unroutable(self, text: str, is_chat: bool) -> ValueError:
        cause = (
            f"a context may hold examples, but the marker {self.marker!r} and the separator "
            f"{self.separator!r} find none, so its query can't be routed; set marker= to the "
            "text that starts each example, or to nothing if they share none, and separator= "
            "to the task's fewshot_delimiter, with \\n for a newline"
        )
        if is_chat:
            cause = (
                "examples may share the query's turn of the chat, so it can't be routed; pass "
                "--fewshot_as_multiturn true"
            )
        return ValueError(
            f"{cause}. For a zero-shot task, or to keep the query last, give positions=-1. The "
            f"context ends with {text[-80:]!r}"
        )

    def _chat(self, context: str, last_only: bool) -> tuple[Prompt, tuple[int, ...], list[str]]:
        """Read a context that `pack_chat` made."""
        (messages,) = json.loads(context).values()
        roles = "".join(f"{message['role']} " for message in messages)
        if not re.fullmatch("(system )?(user assistant )*user (assistant )?", roles):
            raise ValueError(f"a chat's user and assistant must take turns, got {roles:.120}")
        texts = [message["content"] for message in messages]
        instruction = texts.pop(0) if roles.startswith("system") else ""
        begun = texts.pop() if roles.endswith("assistant ") else ""  # the task's gen_prefix
        query, pairs = texts.pop(), list(zip(texts[::2], texts[1::2], strict=True))
        prompt = Prompt(**chat_fields(self.model, query, pairs, instruction, last_only=last_only))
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
        if not self.may_cut:
            raise PromptTooLong(
                f"a context of {prompt.length:,} tokens and an answer of {gen_length:,} exceed the "
                f"model's {limit:,}; lower --num_fewshot or gen_length, or give max_length={limit} "
                "to cut the start of such contexts"
            )
        query = prompt.query[max(0, excess) :]
        return dataclasses.replace(prompt, query=query, examples=examples, opening=opening)


def _check_continuations(model: Model, texts: list[str], ids: list[tuple[int, ...]]) -> None:
    """Refuse a continuation that has no likelihood, since the tokenizer can't spell it."""
    if () in ids:
        raise ValueError(f"the continuation {texts[ids.index(())]!r} is empty: it has no token")
    for text, own in zip(texts, ids, strict=True):
        if model.tokenizer.unk_token_id in own:
            raise ValueError(
                f"the continuation {text!r:.80} has a character that this tokenizer doesn't know, "
                "so it can't be scored; use a model whose tokenizer can spell the task"
            )
    if len(set(ids)) < len(set(texts)):
        warnings.warn("some questions have choices with the same tokens, which tie", stacklevel=1)
