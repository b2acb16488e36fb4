"""Wraps a Hugging Face model as a `Model`, whose head runs on the answer's positions only."""

import dataclasses
import warnings
import weakref
from collections.abc import MutableMapping
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from dllm_fast.models import identity
from dllm_fast.models.checkpoints.chatting import with_chat_defaults
from dllm_fast.models.checkpoints.config import Config
from dllm_fast.models.checkpoints.layouts import (
    LAYOUTS,
    Layout,
    layout_of,
    layout_of_type,
    refuse_block_causal,
)
from dllm_fast.models.checkpoints.origin import Origin
from dllm_fast.models.checkpoints.sources import locate
from dllm_fast.models.forward import modernbert, quantizing
from dllm_fast.models.forward.preparing import prepare
from dllm_fast.models.model import Model
from dllm_fast.models.tokens import enclosing_ids, encode, end_ids

# The hook that acts in the current call, and the rows that it keeps. Each call and each thread has
# its own value, so no hook does anything when the model's owner calls the model.
_ACTIVE: ContextVar[tuple[object, Tensor] | None] = ContextVar("rows", default=None)


def take_rows(x: Tensor, rows: Tensor) -> Tensor:
    """Gather the positions `rows` [B, G] of `x` [B, L, width] into [B, G, width]."""
    return x.gather(1, rows[..., None].expand(-1, -1, x.shape[2]))


class _RowHook:
    """A hook that keeps the answer's positions in a module's output, or its input if `before`."""

    def __init__(self, module: nn.Module, before: bool) -> None:
        register = module.register_forward_pre_hook if before else module.register_forward_hook
        self.handle = register(self)

    def __call__(self, module: nn.Module, *seen: Any) -> Any:
        active = _ACTIVE.get()
        if active is None or active[0] is not self:
            return None
        rows = active[1]
        states = seen[-1]  # a pre-hook's inputs, or a hook's output
        first = next(iter(states)) if isinstance(states, MutableMapping) else 0
        kept = take_rows(states[first], rows.to(states[first].device))
        if first == 0:
            return (kept, *states[1:])
        states[first] = kept  # a ModelOutput
        return states


class AnswerRows:
    """A `Forward` that calls a Hugging Face model and returns the logits of the answer's positions.

    With a `hook`, only those positions' hidden states reach the head. If the model is `shifted`,
    its row i - 1 predicts position i.
    """

    def __init__(self, net: nn.Module, hook: _RowHook | None, shifted: bool) -> None:
        self.net = net
        self.hook = hook
        self.shifted = shifted
        if hook is not None:
            weakref.finalize(self, hook.handle.remove)

    def __call__(self, input_ids: Tensor, positions: Tensor) -> Tensor:
        rows = (positions - 1).clamp(min=0) if self.shifted else positions
        previous = _ACTIVE.set((self.hook, rows))
        try:
            logits = self.net(input_ids=input_ids).logits
        finally:
            _ACTIVE.reset(previous)
        if self.hook is None:
            logits = take_rows(logits, rows.to(logits.device))
        return logits.to(input_ids.device)  # a model spread over GPUs ends on another

    def encode(self, input_ids: Tensor) -> Tensor:
        """Run every layer on every position, and the head on the first position only."""
        return self(input_ids, torch.zeros_like(input_ids[:, :1]))


@torch.no_grad()
def _checked_forward(net: Any, inner: Any, row: Tensor, shifted: bool) -> AnswerRows:
    """Return the fastest forward that gives the model's own logits on the short `row`.

    A model that ignores later tokens is refused.
    """
    name = type(inner).__name__
    plain = AnswerRows(net, None, shifted)
    positions = torch.tensor([[2, 1]], device=row.device)
    expected = plain(row, positions)
    changed = row.clone()
    changed[0, 3:] = row[0, 1]
    if torch.equal(plain(changed, positions), expected):
        raise ValueError(f"{name} ignores later tokens, as a causal LM does; it can't fill masks")

    # A hook after the body saves more work, but LLaDA calls its body in a way that skips hooks.
    body = getattr(inner, "base_model", None)
    head = inner.get_output_embeddings() if hasattr(inner, "get_output_embeddings") else None
    for module, before in ((body, False), (head, True)):
        if module is None or module is inner:
            continue
        lean = AnswerRows(net, _RowHook(module, before), shifted)
        try:
            logits = lean(row, positions)
        except (AttributeError, IndexError, RuntimeError, TypeError):
            continue  # the head needs more than these rows
        rounding = max(1e-3, 4 * torch.finfo(expected.dtype).eps) * float(expected.abs().max())
        if logits.shape == expected.shape and torch.allclose(logits, expected, atol=rounding):
            return lean
    warnings.warn(f"{name} runs its head on every position, at a cost in speed", stacklevel=4)
    return plain


def _settings(config: Any) -> dict[str, Any]:
    return config.to_diff_dict() if hasattr(config, "to_diff_dict") else vars(config)


def _unwrap(net: Any) -> tuple[Any, Any]:
    """Return the module to call, and the model inside PEFT's wrapper if there is one.

    Data-parallel wrappers are taken off, since their replicas wouldn't see our hook.
    """
    while isinstance(net, nn.DataParallel | nn.parallel.DistributedDataParallel):
        net = net.module
    inner = net.get_base_model() if hasattr(net, "get_base_model") else net
    if not isinstance(net, nn.Module) or not hasattr(inner, "config"):
        raise ValueError(
            f"adapt takes a Hugging Face model, which has a config, got {type(inner).__name__}; "
            "for any other, build a Model(mask_id=..., forward=...)"
        )
    return net, inner


def _layout(inner: Any) -> Layout | None:
    """Return the layout of a loaded diffusion model, or None for a masked LM.

    The class is tried before the config, since a model that was never saved has no `architectures`,
    and a subclass is saved under its own name.
    """
    kind = getattr(inner.config, "model_type", None)  # a class attribute, so not among the vars
    config = Config({**vars(inner.config), "model_type": kind}, "the model's config")
    classes = [base.__name__ for base in type(inner).__mro__]
    by_class = next((LAYOUTS[name] for name in classes if name in LAYOUTS), None)
    layout = by_class or layout_of(config) or layout_of_type(config)
    refuse_block_causal(config, layout, [getattr(inner.config, "name_or_path", "")])
    return layout


def adapt(net: Any, tokenizer: Any, *, mask_id: int | None = None) -> Model:
    """Wrap a Hugging Face model that is already loaded, be it quantised or wrapped with LoRA.

    The model is put in eval mode and is otherwise unchanged for its owner. A diffusion family is
    known by its class, `architectures` or `model_type`; any other model is taken for a masked LM.
    `DataParallel` and `DistributedDataParallel` are taken off.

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
    net, inner = _unwrap(net)
    config = inner.config
    layout = _layout(inner)
    usual = tokenizer.get_added_vocab().get(layout.mask_token) if layout else None
    known = (mask_id, tokenizer.mask_token_id, getattr(config, "mask_token_id", None), usual)
    mask_id = next((token for token in known if token is not None), None)
    if mask_id is None:
        raise ValueError(f"{type(inner).__name__} has no mask token; pass mask_id if it takes one")

    opening, closing = enclosing_ids(tokenizer)
    # Unless the model's own class adds the BOS and undoes the shift, both are left to us.
    unaligned = layout if layout and not layout.aligns_itself else None
    if unaligned and unaligned.starts_with_bos and tokenizer.bos_token_id is not None:
        opening = (tokenizer.bos_token_id,)
    eos_id = tokenizer.sep_token_id if tokenizer.eos_token_id is None else tokenizer.eos_token_id
    declared = getattr(config, "eos_token_id", None) if layout else None
    declared = declared if isinstance(declared, list) else [declared]
    ends = end_ids(tokenizer, [eos_id, *declared], padding=layout is not None)
    context = getattr(config, layout.keys.context if layout else "max_position_embeddings", None)
    limits = [n for n in (context, tokenizer.model_max_length) if n and n < 2**31]

    weight = next(net.parameters())
    device = weight.device
    words = encode(tokenizer, "One, two, three, four.")
    row = torch.tensor([[*opening, *words, mask_id, *closing]], device=device)
    shifted = unaligned is not None and unaligned.shifted
    family = layout.family if layout else "llada"
    model = Model(
        mask_id=mask_id,
        forward=_checked_forward(net.eval(), inner, row, shifted),
        tokenizer=tokenizer,
        device=device,
        eos_ids=tuple(token for token in ends if token != mask_id),
        opening_ids=opening,
        closing_ids=closing,
        max_length=min(limits, default=None),
        trained_length=layout.trained_length if layout else None,
        family=family,
        name=getattr(config, "name_or_path", ""),
        dtype=str(weight.dtype).removeprefix("torch."),
        fingerprint=identity.fingerprint(identity.of_module(net), _settings(config), tokenizer),
    )
    return with_chat_defaults(model, layout, [model.name], declared)


def load_masked_lm(
    origin: Origin, device: torch.device, dtype: torch.dtype | None, quantize: str | None
) -> Model:
    """Load a masked LM. ModernBERT runs on our transformer, and any other on its own code."""
    base = origin.base
    config = transformers.AutoConfig.from_pretrained(base.folder, trust_remote_code=False)
    shape = modernbert.shape_of(config) if device.type in ("cpu", "cuda") else None
    if quantize and shape is None:
        raise ValueError(
            "quantize is for diffusion models, and for ModernBERT on a CPU or CUDA; "
            f"{origin.named.name} is a masked LM that runs on its own code"
        )
    if quantize and shape:
        quantizing.check_usable(quantize, shape, device)

    net = _read_net(origin, config, dtype)
    if origin.adapter:
        origin.adapter.merge_into(net)
    source = origin.with_tokenizer
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        source.name, revision=source.revision, trust_remote_code=False
    )
    model = adapt(net.to(device).requires_grad_(False), tokenizer)
    weights = identity.of_folder(base.folder, _shards(base.folder))
    fingerprint = identity.fingerprint(weights, origin.config.values, tokenizer)
    if shape is None:
        return dataclasses.replace(model, fingerprint=fingerprint)

    ours = modernbert.ModernBert(net)
    model = dataclasses.replace(model, forward=ours, fingerprint=fingerprint)
    del net  # so that each plain weight is freed as its packed form is made
    if quantize:
        ours.quantization = quantize
        for block in ours.blocks:
            quantizing.quantize_block(block, quantize)
    prepare(ours, compile=False)
    return model


def _read_net(origin: Origin, config: Any, dtype: torch.dtype | None) -> Any:
    base = origin.base
    files = origin.weight_files()
    builder = transformers.MODEL_FOR_MASKED_LM_MAPPING[type(config)]
    # Given a folder that also holds an adapter, transformers would apply the adapter, but only if
    # PEFT is installed. So such a folder's tensors are passed instead.
    beside = origin.adapter and base is origin.named
    net, report = builder.from_pretrained(
        None if beside else base.folder,
        config=config,
        state_dict={name: x.read() for name, x in locate(files).items()} if beside else None,
        dtype=dtype or "auto",
        # Naming the attention keeps config.json from naming a kernel on the hub.
        attn_implementation="sdpa" if builder._supports_sdpa else "eager",
        use_kernels=False,
        output_loading_info=True,
    )
    if missing := sorted(report["missing_keys"]):
        raise ValueError(
            f"{base.name} has no weights for {missing[0]}, so it is no whole masked LM"
        )
    return net


def _shards(folder: Path) -> list[Path]:
    """Return the files that the folder's index names, which a masked LM's fingerprint covers."""
    indexes = sorted(folder.glob("*.index.json"))[:1]  # as in loading, safetensors comes first
    maps = (Config.read(index).of_type("weight_map", dict) for index in indexes)
    return [path for files in maps for name in files.values() if (path := folder / name).exists()]
