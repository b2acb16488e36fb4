"""A Hugging Face model as a `Model`, with its head run on the answer rows only."""

import warnings
import weakref
from collections.abc import MutableMapping
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from dllm_fast.models import identity
from dllm_fast.models.checkpoint import LAYOUTS
from dllm_fast.models.model import Model
from dllm_fast.models.parts import take_rows
from dllm_fast.models.tokens import enclosing_ids, encode, end_ids


class AnswerRows:
    """A `Forward` that cuts the hidden states down to the answer rows on their way to the head.

    A hook on `body` does it. The rows live in a context variable, so each call and each thread
    has its own, and the hook does nothing when the model's owner calls the model.
    """

    def __init__(self, net: nn.Module, body: nn.Module | None, shifted: bool) -> None:
        self.net, self.body, self.shifted = net, body, shifted
        rows: ContextVar[Tensor | None] = ContextVar("rows", default=None)
        self._rows = rows

        def select(module: nn.Module, arguments: object, output: Any) -> Any:
            wanted = rows.get()
            if wanted is None:
                return output
            if isinstance(output, MutableMapping):  # a ModelOutput
                first = next(iter(output))
                output[first] = take_rows(output[first], wanted)
                return output
            return (take_rows(output[0], wanted), *output[1:])

        if body is not None:
            weakref.finalize(self, body.register_forward_hook(select).remove)

    def __call__(self, input_ids: Tensor, positions: Tensor) -> Tensor:
        rows = (positions - 1).clamp(min=0) if self.shifted else positions
        previous = self._rows.set(rows)
        try:
            logits = self.net(input_ids=input_ids).logits
        finally:
            self._rows.reset(previous)
        if self.body is None:
            logits = take_rows(logits, rows.to(logits.device))
        return logits.to(input_ids.device)  # a model spread over GPUs ends on another

    def encode(self, input_ids: Tensor) -> Tensor:
        """Every layer on every row, and the head on one."""
        return self(input_ids, torch.zeros_like(input_ids[:, :1]))


@torch.no_grad()
def _checked_forward(net: Any, inner: Any, row: Tensor, shifted: bool) -> AnswerRows:
    """Try one short row: the model must look ahead, and selecting rows must change nothing."""
    name, plain = type(inner).__name__, AnswerRows(net, None, shifted)
    positions = torch.tensor([[2, 1]], device=row.device)
    expected = plain(row, positions)
    changed = row.clone()
    changed[0, 3:] = row[0, 1]
    if torch.equal(plain(changed, positions), expected):
        raise ValueError(f"{name} ignores later tokens, as a causal LM does; it can't fill masks")

    if (body := getattr(inner, "base_model", inner)) is not inner:
        lean = AnswerRows(net, body, shifted)
        try:
            logits = lean(row, positions)
        except (AttributeError, IndexError, RuntimeError, TypeError):
            pass  # the head needs more than the body's first output
        else:
            rounding = max(1e-3, 4 * torch.finfo(expected.dtype).eps) * float(expected.abs().max())
            if logits.shape == expected.shape and torch.allclose(logits, expected, atol=rounding):
                return lean
    warnings.warn(f"{name} runs its head on every position, at a cost in speed", stacklevel=4)
    return plain


def _settings(config: Any) -> dict[str, Any]:
    return config.to_diff_dict() if hasattr(config, "to_diff_dict") else vars(config)


def adapt(net: Any, tokenizer: Any, *, mask_id: int | None = None) -> Model:
    """Wrap a Hugging Face model that is already loaded, be it quantised or wrapped with LoRA.

    The model is put in eval mode and is otherwise unchanged for its owner. LLaDA and Dream are
    known by `config.architectures`; any other model is taken for a masked LM.

    Args:
        net: Called as `net(input_ids=...).logits`.
        tokenizer: Its tokenizer.
        mask_id: Needed only if neither the tokenizer nor the config names the mask token.

    >>> from transformers import AutoModelForMaskedLM, AutoTokenizer
    >>> name = "answerdotai/ModernBERT-base"
    >>> net = AutoModelForMaskedLM.from_pretrained(name)
    >>> adapt(net, AutoTokenizer.from_pretrained(name)).mask_id
    50284
    """
    inner = net.get_base_model() if hasattr(net, "get_base_model") else net  # under PEFT's wrapper
    config = inner.config
    layout = LAYOUTS.get(next(iter(config.architectures or ()), ""))
    known = (mask_id, tokenizer.mask_token_id, getattr(config, "mask_token_id", None))
    mask_id = next((token for token in known if token is not None), None)
    if mask_id is None:
        raise ValueError(f"{type(inner).__name__} has no mask token; pass mask_id if it takes one")

    opening, closing = enclosing_ids(tokenizer)
    if layout and layout.starts_with_bos:
        opening = (tokenizer.bos_token_id,)
    eos_id = tokenizer.sep_token_id if tokenizer.eos_token_id is None else tokenizer.eos_token_id
    context = getattr(config, layout.context_key if layout else "max_position_embeddings", None)
    limits = [n for n in (context, tokenizer.model_max_length) if n and n < 2**31]

    weight = next(net.parameters())
    device = weight.device
    words = encode(tokenizer, "One, two, three, four.")
    row = torch.tensor([[*opening, *words, mask_id, *closing]], device=device)
    family = layout.family if layout else "llada"
    return Model(
        mask_id=mask_id,
        forward=_checked_forward(net.eval(), inner, row, shifted=bool(layout and layout.shifted)),
        tokenizer=tokenizer,
        device=device,
        eos_ids=end_ids(tokenizer, eos_id),
        opening_ids=opening,
        closing_ids=closing,
        max_length=min(limits, default=None),
        trained_length=layout.trained_length if layout else None,
        family=family,
        name=config.name_or_path,
        dtype=str(weight.dtype).removeprefix("torch."),
        fingerprint=identity.fingerprint(identity.of_module(net), _settings(config), tokenizer),
    )
