"""Decides whether a checkpoint was tuned to chat, and which defaults follow from that.

Having a chat template doesn't settle it, since base models such as LLaDA-Base ship with one too.
"""

import dataclasses
import re
from collections.abc import Collection, Iterable

from dllm_fast.models.checkpoints.layouts import Layout
from dllm_fast.models.model import POCKET, Model
from dllm_fast.models.tokens import END_OF_TURN

_TUNING = re.compile(r"(?<![a-z])(base|instruct|chat|sft|llada.?1[._]5)(?![a-z])")
# Trainers and the hub's cache put the weights in such folders, below the one that names the model.
_UNNAMED = re.compile(r"checkpoint.*|final|snapshots|[0-9a-f]{40}|")
_LLADA_END_OF_TURN = 126348  # the tokenizer of LLaDA-Instruct has this token, and Base's lacks it


def with_chat_defaults(
    model: Model, layout: Layout | None, names: Iterable[str], declared_ends: Collection[int | None]
) -> Model:
    """Return the model with its `chat` and its `block_length` set.

    Args:
        model: As it was read.
        layout: Its layout, or None for a masked LM.
        names: Its hub ids and paths. A fine-tune's come before those of the model it was made from.
        declared_ends: The end tokens that its config files name.
    """
    if not getattr(model.tokenizer, "chat_template", None):
        return model
    for name in map(_own_name, names):
        if name == POCKET:
            return dataclasses.replace(model, chat=True)
        if words := _TUNING.findall(name):
            chat = words[-1] != "base"  # as in ModernBERT-base-chat
            break
    else:
        added = model.tokenizer.get_added_vocab()
        turn_ends = {added[token] for token in END_OF_TURN if token in added}
        ends = {*declared_ends, model.tokenizer.eos_token_id, _LLADA_END_OF_TURN}
        chat = not turn_ends.isdisjoint(ends)
    block_length = layout.chat_block_length if chat and layout else None
    return dataclasses.replace(model, chat=chat, block_length=block_length)


def _own_name(name: str) -> str:
    """Return the part of a hub id or a path that names the model, in lower case.

    >>> _own_name("/data/chat/models--GSAI-ML--LLaDA-8B-Base/checkpoint-500")
    'llada-8b-base'
    """
    parts = reversed(re.split("/|--", name.lower()))
    return next((part for part in parts if not _UNNAMED.fullmatch(part)), "")
