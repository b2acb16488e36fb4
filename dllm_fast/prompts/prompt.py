"""A query and its N examples as token ids, and their N+1 arrangements."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from numbers import Real
from typing import Any, NamedTuple, Self

from dllm_fast.checks import check_bool, check_int
from dllm_fast.models.model import Model, check_model
from dllm_fast.models.tokens import decode, encode
from dllm_fast.prompts.chat import read_chat
from dllm_fast.prompts.template import split_template, warn_of_unfilled
from dllm_fast.prompts.wording import SEPARATOR, TEMPLATE

_MAX_CHARACTERS_A_TOKEN = 100  # text past this times the context is refused untokenized
_CONTEXT = 32  # characters on either side that may decide how a space is tokenized

Example = Sequence[Any] | Mapping[str, Any]


class PromptTooLong(ValueError):
    pass


class Row(NamedTuple):
    ids: list[int]
    query: range
    answer: range
    examples: list[range]


@dataclass(frozen=True)
class Prompt:
    """A few-shot prompt in token ids. `from_text` builds one; with your own ids, build it directly.

    A row is `opening`, then the examples and the query joined by `joint`, then `closing`. The
    query is followed by the answer's masks and `after`. So all N+1 rows have one length.

    Attributes:
        stop: Strings at which the answer's text ends.
        end_ids: Tokens at which the answer ends, besides the model's `eos_ids`.

    >>> Prompt(query=[1], examples=[[2, 3], [4, 5]], after=[9]).row(1, 2, mask_id=0).ids
    [2, 3, 1, 0, 0, 9, 4, 5]
    """

    query: Sequence[int]
    examples: Sequence[Sequence[int]] = ()
    after: Sequence[int] = ()
    opening: Sequence[int] = ()
    joint: Sequence[int] = ()
    closing: Sequence[int] = ()
    stop: Sequence[str] = ()
    end_ids: Sequence[int] = ()

    def __post_init__(self) -> None:
        for name in ("query", "after", "opening", "joint", "closing", "end_ids"):
            object.__setattr__(self, name, _token_ids(getattr(self, name)))
        object.__setattr__(self, "examples", tuple(map(_token_ids, self.examples)))
        object.__setattr__(self, "stop", _stop_strings(self.stop))

    @property
    def length(self) -> int:
        """Tokens in a row, without the answer."""
        pieces = (self.opening, self.query, self.after, *self.examples, self.closing)
        return sum(map(len, pieces)) + len(self.joint) * len(self.examples)

    def row(self, position: int, gen_length: int, mask_id: int) -> Row:
        """The row with the query after the first `position` examples, and where its parts lie."""
        items = list(self.examples)
        items.insert(position, [*self.query, *[mask_id] * gen_length, *self.after])
        ids, spans = list(self.opening), []
        for i, item in enumerate(items):
            ids += self.joint if i else ()
            spans.append(range(len(ids), len(ids) + len(item)))
            ids += item
        own, n = spans.pop(position), len(self.query)
        return Row([*ids, *self.closing], own[:n], own[n : n + gen_length], spans)

    @classmethod
    def from_text(
        cls,
        model: Model,
        query: str,
        examples: Iterable[Example] = (),
        *,
        template: str = TEMPLATE,
        separator: str = SEPARATOR,
        instruction: str = "",
        stop: str | Sequence[str] | None = None,
        chat: bool = False,
    ) -> Self:
        """Tokenize each piece alone. The arguments are those of `route`."""
        check_model(model)
        check_bool("chat", chat)
        tokenizer = model.tokenizer
        if tokenizer is None:
            raise ValueError("this model has no tokenizer; give the query as a Prompt of token ids")
        query, pairs = _text("query", query), read_examples(examples, template)
        instruction, separator = _text("instruction", instruction), _text("separator", separator)
        _refuse_huge(model, [query, instruction, *(text for pair in pairs for text in pair)])

        def plain(text: str) -> tuple[int, ...]:
            return encode(tokenizer, text)

        def as_written(strings: str | Sequence[str]) -> list[str]:
            """Also as this tokenizer gives them back: WordPiece drops newlines and case."""
            strings = _stop_strings(strings)
            echoes = (decode(tokenizer, plain(string)) for string in strings)
            return list(dict.fromkeys([*strings, *filter(str.strip, echoes)]))

        if chat:
            if (template, separator) != (TEMPLATE, SEPARATOR):
                raise ValueError("with chat, the chat template replaces template and separator")
            stop = None if stop is None else _stop_strings(stop)
            turns = read_chat(model, query, pairs, instruction, stop)
            return cls(**turns._replace(stop=as_written(turns.stop))._asdict())

        before, after = split_template(template)
        if stop is None:
            ending = after.split("{input}")[0] or separator + before.split("{input}")[0].rstrip(" ")
            stop = [ending] if ending else []

        def fill(part: str, text: str) -> str:
            return part.replace("{input}", text)

        lead = before if keeps_space(tokenizer, before, pairs, query) else before.rstrip(" ")
        return cls(
            query=plain(fill(lead, query)),
            examples=[plain(fill(before, x) + y + fill(after, x) + separator) for x, y in pairs],
            after=plain(fill(after, query) + separator),
            opening=(*model.opening_ids, *plain(instruction + separator if instruction else "")),
            closing=model.closing_ids,
            stop=as_written(stop),
        )


def keeps_space(tokenizer: Any, before: str, pairs: Sequence[tuple[str, str]], query: str) -> bool:
    """Whether the query keeps the spaces that end `before`, the template up to {output}.

    Most tokenizers join a space to the word after it, and then the answer must bring its own.
    Some never join one to a digit, and then it would waste one of the answer's positions. The
    examples show which; without any, a query that has no letter stands in for its answer.
    """
    if not before.endswith(" "):
        return False
    answers = [y for _, y in pairs if y] or ([] if any(map(str.isalpha, query)) else [query])
    if any(answer[:1].isalpha() for answer in answers):
        answers.append("the")  # the examples' words may be rare ones, and the answer a common one
    lead = before.replace("{input}", query)[-_CONTEXT:]
    spaced = encode(tokenizer, lead)
    return any(answers) and all(
        encode(tokenizer, lead + answer[:_CONTEXT])[: len(spaced)] == spaced for answer in answers
    )


def answer_lead(tokenizer: Any, template: str, pairs: Sequence[tuple[str, str]], query: str) -> str:
    """The spaces that the query leaves for its answer to bring."""
    before = split_template(template)[0]
    return "" if keeps_space(tokenizer, before, pairs, query) else before[len(before.rstrip(" ")) :]


def read_examples(examples: Iterable[Example], template: str = TEMPLATE) -> list[tuple[str, str]]:
    if isinstance(examples, str | Mapping) or not isinstance(examples, Iterable):
        raise ValueError(
            f"examples must be a list of (input, output) pairs, got {type(examples).__name__}"
        )
    pairs = []
    keys: set[object] = set()
    for i, example in enumerate(examples):
        if isinstance(example, Mapping) and {"input", "output"} <= example.keys():
            keys.update(example)
            example = example["input"], example["output"]
        if isinstance(example, str) or not isinstance(example, Sequence) or len(example) != 2:
            raise ValueError(
                f"example {i} must be an (input, output) pair or a mapping with those keys, "
                f"got {example!r:.80}"
            )
        x, y = example
        pairs.append((_text(f"example {i}'s input", x), _text(f"example {i}'s output", y)))
    warn_of_unfilled(_text("template", template), keys)
    return pairs


def _text(name: str, value: object) -> str:
    if isinstance(value, bool) or not isinstance(value, str | Real | Decimal):
        raise ValueError(f"{name} must be text or a number, got {value!r:.80}")
    if not isinstance(value, str) and str(value).lower() == "nan":
        raise ValueError(f"{name} is NaN, which is how pandas reads an empty cell; fill or drop it")
    return str(value)


def _token_ids(piece: Sequence[int]) -> tuple[int, ...]:
    if not isinstance(piece, Sequence):
        raise ValueError(f"a Prompt holds lists of token ids, got {type(piece).__name__}")
    for token in piece:
        if type(token) is not int or token < 0:
            check_int("a token id of a Prompt", token, 0)
    return tuple(map(int, piece))


def _stop_strings(stop: str | Sequence[str]) -> tuple[str, ...]:
    strings = [stop] if isinstance(stop, str) else stop
    if not isinstance(strings, Sequence) or not all(s and isinstance(s, str) for s in strings):
        raise ValueError(f"stop must be a non-empty string or a list of them, got {stop!r}")
    return tuple(strings)


def _refuse_huge(model: Model, texts: list[str]) -> None:
    characters, limit = sum(map(len, texts)), model.max_length
    if limit and (characters > _MAX_CHARACTERS_A_TOKEN * limit or len(texts) > 2 * limit):
        raise PromptTooLong(
            f"a prompt of {characters:,} characters and {len(texts) // 2 - 1:,} examples exceeds "
            f"the model's {limit:,} tokens; drop examples or shorten the query"
        )
