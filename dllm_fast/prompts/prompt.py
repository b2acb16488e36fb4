"""`Prompt` holds a query and its N examples as token ids, and arranges them into N+1 rows."""

import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal
from numbers import Real
from typing import Any, NamedTuple, Self

from dllm_fast.checks import SettingError, check_int
from dllm_fast.declare import settings_of
from dllm_fast.formats.rows import (
    ABSENT,
    Input,
    Pairs,
    columns_among,
    folded,
    look_up,
    texts_of,
    with_columns,
)
from dllm_fast.models.model import Model, check_model
from dllm_fast.models.tokens import Ids, decode, encode, encode_after, unspelled
from dllm_fast.prompts.chat import chat_fields
from dllm_fast.prompts.cutting import CONTEXT, FewShot
from dllm_fast.prompts.masking import ends_with, without_outputs
from dllm_fast.prompts.room import DROP_EXAMPLES, SHORTEN_INSTRUCTION, SHORTEN_QUERY, refuse_huge
from dllm_fast.prompts.wording import (
    SEPARATOR,
    TEMPLATE,
    Wording,
    check_columns,
    checked_blanks,
    emptied,
    fill,
    fixed_start,
    other_names,
    split_template,
)

Example = Sequence[Any] | Mapping[str, Any]


class Row(NamedTuple):
    """The token ids of one placement, and the positions of its query, answer and examples."""

    ids: list[int]
    query: range
    answer: Sequence[int]  # in rising order, without the fixed text between blanks
    examples: list[range]

    @property
    def span(self) -> range:
        """The positions from the answer's first to its last, with any fixed text between them."""
        return range(self.answer[0], self.answer[-1] + 1)


class Blank(NamedTuple):
    """A named run of masks in the answer."""

    name: str
    length: int
    stop: tuple[str, ...]  # the strings that end only this blank
    lead: str  # the fixed text between the previous blank and this blank
    lead_ids: tuple[int, ...]


@dataclass(frozen=True)
class Prompt:
    """A few-shot prompt in token ids. `from_text` builds one; with your own ids, build it directly.

    A row is `opening`, then the examples and the query joined by `joint`, then `closing`. The
    query is followed by the answer's masks and `after`. So all N+1 rows have one length.

    In a prompt from `from_text`, the separator or the end of turn is left off the row's last item.
    So the row with the query last ends at its masks, as in LLaDA's and Dream's own scripts.

    Attributes:
        stop: Strings at which the answer's text ends.
        end_ids: Tokens at which the answer ends, besides the model's `eos_ids`.
        blanks: Set by `from_text`, where the masks come in several runs. They set the length.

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
    blanks: Sequence[Blank] = ()
    # The separator's length. It ends both the last example and `after`, and is cut off a row's end.
    _trim: int = field(default=0, repr=False)
    # Takes the query's place while a shared prompt is prefilled. It is the first example with its
    # output masked, or else an empty query.
    _stand_in: tuple[int, ...] = field(default=(), repr=False, compare=False)
    # How many spaces end the query's text but are missing from its ids. The answer may bring them.
    _spaces: int = field(default=0, repr=False, compare=False)

    def __post_init__(self) -> None:
        for name in ("query", "after", "opening", "joint", "closing", "end_ids"):
            object.__setattr__(self, name, _token_ids(getattr(self, name)))
        object.__setattr__(self, "examples", tuple(map(_token_ids, self.examples)))
        object.__setattr__(self, "stop", _stop_strings(self.stop))
        if not all(isinstance(blank, Blank) for blank in self.blanks):
            raise ValueError("a Prompt gets its blanks from Prompt.from_text(..., blanks=...)")

    @property
    def length(self) -> int:
        """The number of tokens in a row, without the answer's masks."""
        pieces = (self.opening, self.query, self.after, *self.examples, self.closing)
        between = sum(len(blank.lead_ids) for blank in self.blanks)
        return sum(map(len, pieces)) + between + len(self.joint) * len(self.examples) - self._trim

    @property
    def _ends_at_masks(self) -> bool:
        """Whether nothing follows the masks in the row that has the query last."""
        return len(self.after) == self._trim and not self.closing

    def row(self, position: int, gen_length: int, mask_id: int) -> Row:
        """Return the row that has the query after the first `position` examples."""
        with_masks = list(self.query)
        runs = []  # where `with_masks` has each run of masks
        for lead, length in [(b.lead_ids, b.length) for b in self.blanks] or [((), gen_length)]:
            with_masks += [*lead, *[mask_id] * length]
            runs.append(slice(len(with_masks) - length, len(with_masks)))
        items = list(self.examples)
        items.insert(position, [*with_masks, *self.after])
        items[-1] = items[-1][: len(items[-1]) - self._trim]
        ids, spans = list(self.opening), []
        for i, item in enumerate(items):
            ids += self.joint if i else ()
            spans.append(range(len(ids), len(ids) + len(item)))
            ids += item
        own = spans.pop(position)
        answer = [i for run in runs for i in own[run]] if self.blanks else own[runs[0]]
        return Row([*ids, *self.closing], own[: len(self.query)], answer, spans)

    @classmethod
    def from_text(
        cls,
        model: Model,
        query: Input,
        examples: Iterable[Example] = (),
        *,
        template: str = TEMPLATE,
        blanks: Mapping[str, int] | None = None,
        separator: str = SEPARATOR,
        instruction: str = "",
        stop: str | Sequence[str] | None = None,
        chat: bool | None = None,
    ) -> Self:
        """Tokenize the whole text, and cut it into pieces. The arguments are those of `route`."""
        given = locals()
        wording = Wording(**{setting.name: given[setting.name] for setting in settings_of(Wording)})
        return cls._from_wording(model, query, examples, wording)

    @classmethod
    def _from_wording(
        cls,
        model: Model,
        query: Input,
        examples: Iterable[Example],
        wording: Wording,
        keep_space: bool | None = None,
    ) -> Self:
        """Build the prompt that `from_text` returns.

        `keep_space` says whether the query keeps the space before its answer. If it is None, the
        examples decide.
        """
        check_model(model)
        wording = wording.for_model(model)
        tokenizer, template, stop = model.tokenizer, wording.template, wording.stop
        if tokenizer is None:
            raise ValueError("this model has no tokenizer; give the query as a Prompt of token ids")
        blanks = checked_blanks(template, wording.blanks)
        shown = read_examples(examples, template, blanks)
        query = _read_query(model, query, template, blanks, shown)
        instruction = _text("instruction", wording.instruction)
        separator = _text("separator", wording.separator)
        parts = {
            SHORTEN_QUERY: [*texts_of(query).values()],
            SHORTEN_INSTRUCTION: [instruction],
            DROP_EXAMPLES: [x for each in shown for part in each for x in texts_of(part).values()],
        }
        refuse_huge(model, parts, len(shown))

        def stop_variants(strings: str | Sequence[str]) -> list[str]:
            """Add each string as the tokenizer decodes it. WordPiece drops newlines and case."""
            strings = _stop_strings(strings)
            echoes = (decode(tokenizer, encode(tokenizer, string)) for string in strings)
            return list(dict.fromkeys([*strings, *filter(str.strip, echoes)]))

        if wording.chat:
            if (template, separator) != (TEMPLATE, SEPARATOR):
                message = "with chat, the chat template replaces template and separator"
                raise SettingError("chat", message)
            if blanks:
                raise ValueError("blanks stand in a template, and chat=True replaces that")
            stop = None if stop is None else _stop_strings(stop)
            fields = chat_fields(model, texts_of(query)["input"], shown, instruction, stop)
            fields["stop"] = stop_variants(fields["stop"])
            return cls(**fields)

        # Each output has a lead, which is the template's text since the previous output.
        *leads, after = split_template(template, blanks)
        ending = fixed_start(after, query) or separator + fixed_start(leads[0], query).rstrip(" ")
        default_stop = stop_variants([ending] if ending and stop is None else [])

        def example(x: Input, *outputs: str) -> str:
            filled = (fill(lead, x) + y for lead, y in zip(leads, outputs, strict=True))
            return "".join(filled) + fill(after, x) + separator

        def query_lead(i: int) -> str:
            """Return the text before output i, without any spaces that the answer is to bring."""
            kept = keep_space
            if kept is None:
                kept = keeps_space(tokenizer, leads[i], [(x, ys[i]) for x, *ys in shown], query)
            return fill(leads[i] if kept else leads[i].rstrip(" "), query)

        def blank(i: int, name: str, length: int) -> Blank:
            following = [fixed_start(lead, query) for lead in leads[i + 1 : i + 2]]
            ends = tuple(stop_variants(_stop_at(following[0])) if following else default_stop)
            lead_ids = encode_after(tokenizer, (), query_lead(i)) if i else ()
            return Blank(name, length, ends, fill(leads[i], query) if i else "", lead_ids)

        description = instruction + separator if instruction else ""
        texts = [example(*values) for values in shown]
        ids = FewShot(tokenizer, description, texts, query_lead(0), exact=False)

        def another(*own: str) -> Ids:
            return ids.another(example(*own))

        stand_in = shown[0] if shown else (emptied(query), *["a"] * len(leads))  # outputs get masks
        example_ids, after_ids = list(ids.examples), ids.after(fill(after, query) + separator)
        # A masked LM needs text after its masks, so its rows keep their last separator.
        trimmed = () if model._is_masked_lm else ids.after(separator)
        if trimmed and texts:
            example_ids[-1] = ids.detached(texts[-1], separator)
        if not ends_with(after_ids, trimmed):
            after_ids = encode_after(tokenizer, (), fill(after, query)) + trimmed
        return cls(
            query=ids.query,
            examples=example_ids,
            after=after_ids,
            opening=(*model.opening_ids, *ids.opening),
            joint=ids.joint,
            closing=model.closing_ids,
            stop=stop_variants(stop) if stop is not None else () if blanks else default_stop,
            blanks=tuple(blank(i, *item) for i, item in enumerate((blanks or {}).items())),
            _trim=len(trimmed),
            _stand_in=without_outputs(another, stand_in, model.mask_id),
            _spaces=unspelled(tokenizer, fill(leads[0], query), ids.query),
        )


def begin_answer(model: Model, prompt: Prompt, text: str) -> Prompt:
    """Return `prompt` with `text` as the fixed start of its answer."""
    if not text:
        return prompt
    ids = (*prompt.query, *encode_after(model.tokenizer, prompt.query, " " * prompt._spaces + text))
    return replace(prompt, query=ids, _spaces=unspelled(model.tokenizer, text, ids))


def _stop_at(text: str) -> list[str]:
    """Return the stop strings of a blank that this fixed text follows.

    A blank ends where it writes that text, unless the text is only spaces. A line's label counts
    without its last space. A word keeps the space, since " and" also starts " android".
    """
    return [text.rstrip(" ") if "\n" in text else text] if text.strip(" ") else []


def _read_query(
    model: Model, given: object, template: str, blanks: Collection[str] | None, shown: Pairs
) -> Input:
    """Return the query's checked input. The empty query "" leaves every column empty."""
    query = read_input("query", given, template, blanks)
    if query == "" and shown:
        query = emptied(shown[0][0])
    if shown:
        check_columns({"the query": query, "example 0": shown[0][0]})
    texts = texts_of(query)
    refuse_huge(model, {SHORTEN_QUERY: [*texts.values()]})
    if texts["input"] and "{input}" not in template:
        raise ValueError('the template has no {input} to hold the query; add it, or pass ""')
    mask = model.tokenizer.convert_ids_to_tokens(model.mask_id)
    if mask and any(mask in text for text in texts.values()):
        warnings.warn(
            f"{mask} in a query is plain text, and is not filled in; for that, write {{name}} in "
            'the template and pass blanks={"name": length} (--blank name=length)',
            stacklevel=1,
        )
    return query


def read_input(
    name: str, given: object, template: str, blanks: Collection[str] | None = None
) -> Input:
    """Return an input's text, with those other keys of a mapping that the template names."""
    if not isinstance(given, Mapping):
        return _text(name, given)
    if "input" not in given and "{input}" in template:
        raise ValueError(f"{name} is a mapping, so it needs an 'input', got {given!r:.80}")
    columns = {}
    for key in columns_among(other_names(template, blanks), given):
        value = given[key] if key in given else look_up(folded(given.items()), key)
        if value is ABSENT:
            raise ValueError(f"{name} has no {key!r:.40}, which the template names")
        columns[key] = _text(f"{name}'s {key:.40}", value)
    return with_columns(_text(name, given.get("input", "")), columns)


def keeps_space(tokenizer: Any, before: str, pairs: Sequence[Sequence[str]], query: Input) -> bool:
    """Return whether the query keeps the spaces that end `before`, the template up to {output}.

    Most tokenizers join a space to the word after it, and then the answer must bring its own space.
    Some never join a space to a digit, and then the space would waste one of the answer's
    positions. The examples' outputs show which case holds. Without any, a query that has no letter
    stands in for its answer.
    """
    if not before.endswith(" "):
        return False
    text = texts_of(query)["input"]
    answers = [y for _, y in pairs if y] or ([] if any(map(str.isalpha, text)) else [text])
    if any(answer[:1].isalpha() for answer in answers):
        answers.append("the")  # the examples' words may be rare ones, and the answer a common one
    lead = fill(before, query)[-CONTEXT:]
    spaced = encode(tokenizer, lead)
    return any(answers) and all(
        encode(tokenizer, lead + answer[:CONTEXT])[: len(spaced)] == spaced for answer in answers
    )


def answer_lead(tokenizer: Any, template: str, pairs: Sequence[Sequence[str]], query: str) -> str:
    """Return the spaces that the query leaves for its answer to bring."""
    before = split_template(template)[0]
    return "" if keeps_space(tokenizer, before, pairs, query) else before[len(before.rstrip(" ")) :]


def read_examples(
    examples: Iterable[Example], template: str = TEMPLATE, blanks: Collection[str] | None = None
) -> Pairs:
    """Return each example's input and output, or its input and the text of each checked blank."""
    if isinstance(examples, str | Mapping) or not isinstance(examples, Iterable):
        raise ValueError(
            f"examples must be a list of (input, output) pairs, got {type(examples).__name__}"
        )
    template = _text("template", template)
    names, shown = ("input", *(blanks or ["output"])), []
    for i, example in enumerate(examples):
        values: object = example
        if isinstance(example, Mapping):
            own = example if "{input}" in template else {"input": "", **example}
            if absent := [name for name in blanks or () if name not in own]:
                raise ValueError(f"example {i} lacks the blank {absent[0]!r}: {example!r:.80}")
            values = [own if name == "input" else own[name] for name in names if name in own]
        if isinstance(values, str) or not isinstance(values, Sequence) or len(values) != len(names):
            raise ValueError(
                f"example {i} must be an ({', '.join(names)}) {'tuple' if blanks else 'pair'} or a "
                f"mapping with those keys, got {example!r:.80}"
            )
        given = read_input(f"example {i}'s input", values[0], template, blanks)
        each = zip(names[1:], values[1:], strict=True)
        shown.append((given, *(_text(f"example {i}'s {name}", value) for name, value in each)))
    check_columns({f"example {i}": x for i, (x, *_) in enumerate(shown)})
    return shown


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
        message = f"stop must be a non-empty string or a list of them, got {stop!r}"
        raise SettingError("stop", message)
    return tuple(strings)
