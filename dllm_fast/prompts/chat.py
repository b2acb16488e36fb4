"""Tokenizes a conversation into turns that can be put in any order."""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

from dllm_fast.checks import SettingError
from dllm_fast.models.model import FAMILIES, Model
from dllm_fast.models.tokens import Ids, encode, encode_after, encode_between, unspelled
from dllm_fast.prompts.markup import Markup
from dllm_fast.prompts.masking import ends_with, without_outputs


def chat_fields(
    model: Model,
    query: str,
    pairs: Sequence[Sequence[str]],
    instruction: str,
    stop: Sequence[str] | None = None,
    *,
    last_only: bool = False,
) -> dict[str, Any]:
    """Return the fields of the `Prompt` for a query, and for examples that are pairs of turns.

    With the query last, the ids before the masks are those of `apply_chat_template`. The exception
    is an end of turn that is plain text, and that shares a token with the last example's output.
    That token is split so that all rows have one length, unless the query is `last_only`.
    """
    tokenizer = model.tokenizer
    if not tokenizer.chat_template:
        raise SettingError(
            "chat", f"chat=True needs a chat template, and {model.name or 'this model'} has none"
        )
    markup = Markup(tokenizer, bool(instruction), len(pairs))
    lead, trail = markup.margins()

    written = cache(markup.written)
    # Any rare character may become the unknown token, so only its spelling shows that it was typed.
    special = markup.special.keys() - {tokenizer.unk_token_id}
    unknown = markup.special.get(tokenizer.unk_token_id)

    def specials(ids: Ids) -> list[int]:
        return [token for token in ids if token in special]

    @cache
    def specials_in(text: str) -> list[int]:
        return specials(encode(tokenizer, text, markup=True))

    def ids_of(before: str, *parts: str) -> Ids:
        """Return the ids of `parts`, which alternate markup and users' text, after `before`.

        The parts are tokenized in one piece, unless a user's text spells a special token.
        """
        whole = encode_between(tokenizer, before, "".join(parts), markup=True)
        whole = encode(tokenizer, "".join(parts), markup=True) if whole is None else whole
        meant = [token for part in parts[::2] for token in specials_in(part)]
        if specials(whole) == meant and not (unknown and any(unknown in x for x in parts[1::2])):
            return whole
        ids = start = encode(tokenizer, before, markup=True)
        for i, part in enumerate(parts):
            own = partial(encode_after, tokenizer, ids) if ids else partial(encode, tokenizer)
            ids += own(part, markup=i % 2 == 0)
        return ids[len(start) :]

    between = markup.joint[len(trail) :].removesuffix(lead)
    head = markup.head.removesuffix(lead)
    joint = ids_of(trail, between)
    # The markup before each turn, with the query last.
    *befores, before_query = [head, *[trail + between] * len(pairs)]

    def turn(x: str, y: str) -> tuple[str, ...]:
        return lead, written("user", x), markup.reply, written("assistant", y)

    def example(before: str, x: str, y: str) -> Ids:
        """Return a pair's ids as they are before the joint, which decides how whitespace splits."""
        ids = ids_of(before, *turn(x, y), trail + between)
        length = len(ids) - len(joint)
        return ids[:length] if ids[length:] == joint else ids_of(before, *turn(x, y), trail)

    system = written("system", instruction) if instruction else ""
    opening = ids_of("", markup.before_system, system, head)
    if FAMILIES[model.family].opens_chats:
        opening = model.opening_ids + opening

    if stop is None:
        stop = [] if markup.end_tag or not markup.joint else [markup.joint.rstrip() or markup.joint]
    if markup.end_tag and markup.end_tag not in markup.special.values():
        stop = [markup.end_tag, *stop]

    def ask(text: str) -> Ids:
        return ids_of(before_query, lead, written("user", text, last=True), markup.ask)

    query_ids, mask_id = ask(query), model.mask_id
    another = partial(example, before_query)
    examples = [example(before, *pair) for before, pair in zip(befores, pairs, strict=True)]
    end_of_turn = encode_after(tokenizer, (), trail, markup=True)
    if pairs and not (last_only or ends_with(examples[-1], end_of_turn)):
        examples[-1] = ids_of(befores[-1], *turn(*pairs[-1])) + end_of_turn
    return dict(
        query=query_ids,
        examples=examples,
        opening=opening,
        joint=joint,
        after=end_of_turn,
        end_ids=specials_in(markup.joint)[:1],
        stop=stop,
        _trim=len(end_of_turn),
        _stand_in=without_outputs(another, pairs[0], mask_id) if pairs else (*ask(""), mask_id),
        _spaces=unspelled(tokenizer, markup.ask, query_ids),
    )
