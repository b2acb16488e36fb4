"""A Hugging Face model as a `Model`, with its head run on the answer rows only."""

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

# The hook that is to act, and its rows. Each call and each thread has its own, and no hook does
# anything when the model's owner calls the model.
_WANTED: ContextVar[tuple[object, Tensor] | None] = ContextVar("rows", default=None)


def take_rows(x: Tensor, rows: Tensor) -> Tensor:
    """[B, L, width] and [B, G] to [B, G, width]."""
    return x.gather(1, rows[..., None].expand(-1, -1, x.shape[2]))


class _Cut:
    """A hook that keeps the answer rows of a body's output or, `before` it, of a head's input."""

    def __init__(self, module: nn.Module, before: bool) -> None:
        register = module.register_forward_pre_hook if before else module.register_forward_hook
        self.handle = register(self)

    def __call__(self, module: nn.Module, *seen: Any) -> Any:
        wanted, states = _WANTED.get(), seen[-1]
        if wanted is None or wanted[0] is not self:
            return None
        first = next(iter(states)) if isinstance(states, MutableMapping) else 0
        kept = take_rows(states[first], wanted[1].to(states[first].device))
        if first == 0:
            return (kept, *states[1:])
        states[first] = kept  # a ModelOutput
        return states


class AnswerRows:
    """A `Forward` that, given a `cut`, sends only the answer rows' hidden states to the head."""

    def __init__(self, net: nn.Module, cut: _Cut | None, shifted: bool) -> None:
        self.net, self.cut, self.shifted = net, cut, shifted
        if cut is not None:
            weakref.finalize(self, cut.handle.remove)

    def __call__(self, input_ids: Tensor, positions: Tensor) -> Tensor:
        rows = (positions - 1).clamp(min=0) if self.shifted else positions
        previous = _WANTED.set((self.cut, rows))
        try:
            logits = self.net(input_ids=input_ids).logits
        finally:
            _WANTED.reset(previous)
        if self.cut is None:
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

    # A cut after the body spares more, but LLaDA calls its body in a way that skips hooks.
    body = getattr(inner, "base_model", None)
    head = inner.get_output_embeddings() if hasattr(inner, "get_output_embeddings") else None
    for module, before in ((body, False), (head, True)):
        if module is None or module is inner:
            continue
        lean = AnswerRows(net, _Cut(module, before), shifted)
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
    """The module to call, and the model under PEFT's wrapper. Replicas wouldn't see our hook."""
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
    """A model that was never saved has no `architectures`, and a subclass has its own."""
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
    config, layout = inner.config, _layout(inner)
    usual = tokenizer.get_added_vocab().get(layout.mask_token) if layout else None
    known = (mask_id, tokenizer.mask_token_id, getattr(config, "mask_token_id", None), usual)
    mask_id = next((token for token in known if token is not None), None)
    if mask_id is None:
        raise ValueError(f"{type(inner).__name__} has no mask token; pass mask_id if it takes one")

    opening, closing = enclosing_ids(tokenizer)
    raw = layout if layout and not layout.aligns_itself else None
    if raw and raw.starts_with_bos and tokenizer.bos_token_id is not None:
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
    family = layout.family if layout else "llada"
    return Model(
        mask_id=mask_id,
        forward=_checked_forward(net.eval(), inner, row, shifted=bool(raw and raw.shifted)),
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


def load_masked_lm(
    origin: Origin, device: torch.device, dtype: torch.dtype | None, quantize: str | None
) -> Model:
    """Load a masked LM. ModernBERT runs on our transformer, and any other on its own code."""
    base, words = origin.base, origin.with_tokenizer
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
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        words.name, revision=words.revision, trust_remote_code=False
    )
    model = adapt(net.to(device).requires_grad_(False), tokenizer)
    weights = identity.of_folder(base.folder, _shards(base.folder))
    known = identity.fingerprint(weights, origin.config.values, tokenizer)
    if shape is None:
        return dataclasses.replace(model, fingerprint=known)

    ours = modernbert.ModernBert(net)
    model = dataclasses.replace(model, forward=ours, fingerprint=known)
    del net  # so that each plain weight is freed as its packed form is made
    if quantize:
        ours.quantization = quantize
        for block in ours.blocks:
            quantizing.quantize_block(block, quantize)
    prepare(ours, compile=False)
    return model


def _read_net(origin: Origin, config: Any, dtype: torch.dtype | None) -> Any:
    base, files = origin.base, origin.weight_files()
    builder = transformers.MODEL_FOR_MASKED_LM_MAPPING[type(config)]
    # Shown the folder, transformers would apply an adapter in it, but only if PEFT is installed.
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
    """The files that an index names, which stored fingerprints count."""
    indexes = sorted(folder.glob("*.index.json"))[:1]  # safetensors sorts first, and goes first
    maps = (Config.read(index).of_type("weight_map", dict) for index in indexes)
    return [path for files in maps for name in files.values() if (path := folder / name).exists()]
