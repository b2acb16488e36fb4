"""Loads a diffusion model's checkpoint as a `Model` that runs on our own transformer."""

from typing import Any

import torch
import transformers

from dllm_fast.checks import check_int
from dllm_fast.models import identity
from dllm_fast.models.checkpoints.chatting import with_chat_defaults
from dllm_fast.models.checkpoints.layouts import Layout, read_shape
from dllm_fast.models.checkpoints.origin import Origin
from dllm_fast.models.checkpoints.sources import Source, locate
from dllm_fast.models.checkpoints.tensors import read_transformer
from dllm_fast.models.forward import quantizing
from dllm_fast.models.forward.preparing import prepare
from dllm_fast.models.model import Model
from dllm_fast.models.tokens import enclosing_ids, end_ids


def load_diffusion(
    origin: Origin,
    layout: Layout,
    device: torch.device,
    dtype: torch.dtype | None,
    compile: bool | None,
    quantize: str | None,
) -> Model:
    base, config = origin.base, origin.config
    shape = read_shape(layout, config)
    context = config.size(layout.keys.context)
    tokenizer = _read_tokenizer(origin.with_tokenizer, layout)
    mask_id = _mask_id(origin, layout, tokenizer, shape.vocab)
    opening = _opening_ids(origin, layout, tokenizer)
    mask = tokenizer.added_tokens_decoder.get(mask_id)
    if mask and not mask.special:
        tokenizer.add_tokens(mask.content, special_tokens=True)  # or users' text could spell it
    declared = _declared_ends(origin, shape.vocab)
    ends = end_ids(tokenizer, declared, padding=True)  # some models end their answers with padding
    if quantize:
        quantizing.check_usable(quantize, shape, device)

    files = origin.weight_files()
    net = read_transformer(
        base.folder, locate(files), layout, shape, device, dtype, origin.adapter, quantize
    )
    prepare(net, compile)
    weights = identity.of_folder(base.folder, files)
    model = Model(
        mask_id=mask_id,
        forward=net,
        tokenizer=tokenizer,
        device=device,
        eos_ids=tuple(token for token in ends if token != mask_id and token < shape.vocab),
        opening_ids=opening,
        max_length=context,
        trained_length=layout.trained_length,
        family=layout.family,
        dtype=str(net.embedding.weight.dtype).removeprefix("torch."),
        fingerprint=identity.fingerprint(weights, config.values, tokenizer),
    )
    return with_chat_defaults(model, layout, origin.names, declared)


def _read_tokenizer(source: Source, layout: Layout) -> Any:
    if not (source.has("tokenizer.json") or source.has("vocab.json")):
        raise ValueError(f"{source.name} has no tokenizer: neither tokenizer.json nor vocab.json")
    if not source.has("tokenizer_config.json"):
        raise ValueError(f"{source.name} has no tokenizer_config.json to name its special tokens")
    source.read("tokenizer_config.json")  # so that damage to it is reported by its name
    try:
        return getattr(transformers, layout.tokenizer_class).from_pretrained(source.folder)
    except Exception as error:  # tokenizers raises nothing narrower
        cause = " ".join(str(error).split())
        raise ValueError(
            f"the tokenizer of {source.name} is damaged ({cause}); fetch it again"
        ) from error


def _mask_id(origin: Origin, layout: Layout, tokenizer: Any, vocab: int) -> int:
    mask_id = origin.config.get("mask_token_id")
    where = f"mask_token_id in {origin.config.file}"
    if mask_id is None:
        mask_id = tokenizer.get_added_vocab().get(layout.mask_token, tokenizer.mask_token_id)
        if mask_id is None:
            raise ValueError(f"there is no {where}, and no {layout.mask_token} in the tokenizer")
        where = f"the mask token's id in the tokenizer of {origin.with_tokenizer.name}"
    check_int(where, mask_id, 0, vocab - 1)
    return mask_id


def _opening_ids(origin: Origin, layout: Layout, tokenizer: Any) -> tuple[int, ...]:
    if layout.bos_token:
        bos = tokenizer.get_added_vocab().get(layout.bos_token)
        if bos is None:
            name = origin.with_tokenizer.name
            raise ValueError(f"the tokenizer of {name} lacks {layout.bos_token}, the model's BOS")
        return (bos,)
    if layout.starts_with_bos and tokenizer.bos_token_id is not None:
        return (tokenizer.bos_token_id,)
    return enclosing_ids(tokenizer)[0]


def _declared_ends(origin: Origin, vocab: int) -> list[int]:
    """Return every end token that any of the model's config files names."""
    declared = origin.config.token_ids("eos_token_id", vocab)
    for source in (origin.base, origin.named):
        if source.has("generation_config.json"):
            generation = source.read("generation_config.json")
            declared = [*declared, *generation.token_ids("eos_token_id", vocab)]
    return declared
