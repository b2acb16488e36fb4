"""A conversation as token ids, in turns that can be put in any order."""

from collections.abc import Sequence
from typing import NamedTuple

from dllm_fast.models.model import FAMILIES, Model
from dllm_fast.models.tokens import encode
from dllm_fast.prompts.markup import Markup
from dllm_fast.prompts.masking import Ids, without_outputs


class Chat(NamedTuple):
    """The fields of a `Prompt`."""

    query: Ids
    examples: list[Ids]
    after: Ids
    opening: Ids
    joint: Ids
    closing: Ids
    end_ids: Ids
    stop: Sequence[str]
    stand_in: Ids


def read_chat(
    model: Model,
    query: str,
    pairs: Sequence[tuple[str, str]],
    instruction: str,
    stop: Sequence[str] | None,
) -> Chat:
    """With the query last, the ids before the masks are those of `apply_chat_template`."""
    tokenizer = model.tokenizer
    if not tokenizer.chat_template:
        raise ValueError(
            f"chat=True needs a chat template, and {model.name or 'this model'} has none"
        )
    markup = Markup(tokenizer, bool(instruction), len(pairs))
    lead, trail = markup.margins()

    def specials(ids: Ids) -> list[int]:
        return [token for token in ids if token in markup.special]

    def ids_of(*parts: str) -> Ids:
        """Markup and users' text by turns: in one piece, unless the text spells a special token."""
        each = (encode(tokenizer, part, markup=i % 2 == 0) for i, part in enumerate(parts))
        apart, whole = sum(each, ()), encode(tokenizer, "".join(parts), markup=True)
        return whole if specials(whole) == specials(apart) else apart

    between = markup.joint[len(trail) :].removesuffix(lead)
    joint = ids_of(between)

    def example(x: str, y: str) -> Ids:
        """With the joint in view, since whitespace is split by what follows it."""
        turn = lead, markup.written("user", x), markup.reply, markup.written("assistant", y)
        ids = ids_of(*turn, trail + between)
        length = len(ids) - len(joint)
        return ids[:length] if ids[length:] == joint else ids_of(*turn, trail)

    system = markup.written("system", instruction) if instruction else ""
    opening = ids_of(markup.before_system, system, markup.head.removesuffix(lead))
    # With no examples the row ends at the masks, as in the official samplers.
    after, closing = (ids_of(trail), ids_of(markup.tail[len(trail) :])) if pairs else ((), ())

    if FAMILIES[model.family].opens_chats:
        opening = model.opening_ids + opening

    end_ids = tuple(specials(ids_of(markup.joint))[:1])
    if stop is None:
        stop = [] if markup.end_tag or not markup.joint else [markup.joint.rstrip() or markup.joint]
    if markup.end_tag and markup.end_tag not in markup.special.values():
        stop = [markup.end_tag, *stop]

    def asking(text: str) -> Ids:
        return ids_of(lead, markup.written("user", text, last=True), markup.ask)

    mask_id = model.mask_id
    return Chat(
        query=asking(query),
        examples=[example(x, y) for x, y in pairs],
        after=after,
        opening=opening,
        joint=joint,
        closing=closing,
        end_ids=end_ids,
        stop=stop,
        stand_in=without_outputs(example, pairs[0], mask_id) if pairs else (*asking(""), mask_id),
    )
