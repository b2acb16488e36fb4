"""Defines `Model`, which holds everything that decoding needs to know about a model."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

import torch
from torch import Tensor

from dllm_fast.checks import check_bool, check_choice, check_int
from dllm_fast.models.tokens import enclosing_ids

POCKET = "pocket"  # the name of the small model that comes with the package


@dataclass(frozen=True, kw_only=True)
class Family:
    """The ways in which the official sampler of one family of models differs from the others."""

    schedule: str  # a key of `decoding.schedule.SCHEDULES`
    ranks_tempered: bool  # positions are ranked after the temperature, not before it
    opens_chats: bool  # the model's `opening_ids` go before its chat template too
    ends_scored: bool = False  # in lm-eval, an EOS follows a scored answer that ends the row


FAMILIES = {
    "llada": Family(schedule="even", ranks_tempered=False, opens_chats=False),
    "dream": Family(schedule="timed", ranks_tempered=True, opens_chats=False, ends_scored=True),
    "dqwen": Family(schedule="even", ranks_tempered=False, opens_chats=True),
}


class Forward(Protocol):
    """A model's forward pass, which computes logits only at the positions that are asked for."""

    def __call__(self, input_ids: Tensor, positions: Tensor, /) -> Tensor:
        """Return logits [B, G, V] for token rows [B, L] and answer positions [B, G], both int64.

        logits[b, g] predicts the token at input_ids[b, positions[b, g]]. No row is padded.
        """


@dataclass(frozen=True, kw_only=True)
class Model:
    """A model's forward pass, with its tokenizer, special tokens and limits.

    `load` and `adapt` return a `Model`, and you can also build one yourself.

    Attributes:
        mask_id: The mask token.
        forward: Needed by `route` and `decode`. With a `Router` you run the forward yourself.
        tokenizer: A Hugging Face tokenizer. Without one, prompts and answers are token ids.
        device: Where token rows are kept, and logits are expected.
        eos_ids: The end-of-text token, then any end-of-turn tokens. An answer ends at any of them.
        opening_ids: Tokens that start every text prompt, such as BOS. A chat has its template's.
        closing_ids: Tokens that end every text prompt but a chat, such as [SEP].
        max_length: Longer rows are refused.
        trained_length: Longer rows draw a warning.
        family: Whose sampler to follow, "llada" or "dream". It sets the unmasking schedule, and
            whether temperature changes the order of positions (only for "dream"). "dqwen" is
            "llada" with the `opening_ids` before a chat too.
        chat: Whether the model was tuned to chat, so that prompts use its chat template by default.
        block_length: Long answers are decoded in blocks of this length by default.
        name: Recorded in runs and calibrations.
        dtype: The weights' type, recorded in runs and calibrations.
        fingerprint: Identifies the weights, config, tokenizer, adapter and quantisation in runs
            and calibrations.
        loading: The arguments with which `load` gives this model again, on any device. Recorded in
            runs, and empty if `load` didn't make it.

    >>> uniform = Model(mask_id=0, forward=lambda ids, positions: torch.zeros(*positions.shape, 8))
    """

    mask_id: int
    forward: Forward | None = field(default=None, repr=False)
    tokenizer: Any = field(default=None, repr=False)
    device: torch.device | str = "cpu"
    eos_ids: tuple[int, ...] = ()
    opening_ids: tuple[int, ...] = ()
    closing_ids: tuple[int, ...] = ()
    max_length: int | None = None
    trained_length: int | None = None
    family: str = "llada"
    chat: bool = False
    block_length: int | None = None
    name: str = ""
    dtype: str = ""
    fingerprint: str = ""
    loading: dict[str, str] = field(default_factory=dict, repr=False, compare=False)

    def __post_init__(self) -> None:
        check_int("mask_id", self.mask_id, 0)
        check_choice("family", self.family, FAMILIES)
        check_bool("chat", self.chat)
        if self.block_length is not None:
            check_int("block_length", self.block_length, 1)

    @cached_property
    def _is_masked_lm(self) -> bool:
        """Whether its texts end with a token such as [SEP]. Such a model fills every mask."""
        separator = getattr(self.tokenizer, "sep_token_id", None)
        if self.closing_ids or separator is None:
            return bool(self.closing_ids)
        return separator in enclosing_ids(self.tokenizer)[1]


def check_model(model: object) -> None:
    if not isinstance(model, Model):
        raise ValueError(
            f"model must be a dllm_fast.Model, got {type(model).__name__}; get one from "
            "load(hub id or folder), adapt(model, tokenizer) or Model(mask_id=..., forward=...)"
        )
