"""Works out what a model's name stands for: a whole model, an adapter, or both in one folder."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from dllm_fast.models.checkpoints import lora
from dllm_fast.models.checkpoints.config import Config
from dllm_fast.models.checkpoints.layouts import (
    LAYOUTS,
    Layout,
    architecture_of,
    layout_of,
    refuse_block_causal,
)
from dllm_fast.models.checkpoints.sources import Source, model_files, refuse_quantized

_ADVICE = "name a whole model with base= or --base"


@dataclass(frozen=True)
class Origin:
    """The sources that a model is loaded from, with its config, layout and LoRA adapter."""

    named: Source  # the source that the user named
    base: Source  # the source that has the config and the weights
    config: Config
    layout: Layout | None  # None for a masked LM
    adapter: lora.Adapter | None

    @classmethod
    def of(cls, name: str, revision: str | None, other_base: str | None) -> Self:
        """Return the origin of `name`, or refuse the model before its weights are downloaded."""
        named = Source(name, revision)
        if not named.has(lora.CONFIG):
            if other_base is not None:
                raise ValueError(f"base is for a LoRA adapter, and {name} has no {lora.CONFIG}")
            return cls(named, named, *_recognise(named, named), None)
        adapter = lora.Adapter(named)
        # Some trainers save config.json with a bare adapter, so only weights show a whole model.
        if other_base is None and named.has("config.json"):
            config, layout = _recognise(named, named)
            if model_files(named, config):
                return cls(named, named, config, layout, adapter)
        base = lora.base_of(named) if other_base is None else Source(other_base)
        if base.full_name == named.full_name:
            raise ValueError(f"{name} is an adapter whose base is itself; {_ADVICE}")
        if base.has(lora.CONFIG):
            raise ValueError(
                f"the base of the adapter {name}, {base.name}, has an adapter too; {_ADVICE}"
            )
        return cls(named, base, *_recognise(base, named), adapter)

    def weight_files(self) -> list[Path]:
        if files := model_files(self.base, self.config):
            return files
        hint = "" if self.base.local else "; if the hub is out of reach, they must be in its cache"
        raise ValueError(
            f"{self.base.name} has no weights: no model.safetensors or pytorch_model.bin, "
            f"and no index of either{hint}"
        )

    @property
    def names(self) -> list[str]:
        """Every hub id and path that the model is known by, starting with the user's."""
        saved_from = str(self.config.get("_name_or_path", ""))
        return [self.named.full_name, self.base.full_name, saved_from]

    @property
    def with_tokenizer(self) -> Source:
        """The source of the tokenizer and chat template: a fine-tune's own, or else its base."""
        return self.named if self.named.has("tokenizer_config.json") else self.base


def _recognise(source: Source, named: Source) -> tuple[Config, Layout | None]:
    """Return a source's config and layout, or raise if the model is of an unsupported kind."""
    if not source.has("config.json"):
        source.refuse_gguf()
        # PEFT saves a named adapter in a subfolder, and a trainer does so with each checkpoint.
        inner = sorted(
            x for file in (lora.CONFIG, "config.json") for x in source.folder.glob(f"*/{file}")
        )
        hint = f"; try {inner[0].parent}" if inner else ""
        raise ValueError(f"{source.name} has no config.json, so it is not a model's folder{hint}")
    config = source.read("config.json")
    layout = layout_of(config)
    kind = str(config.get("model_type"))
    refuse_block_causal(config, layout, [source.full_name, named.full_name])
    if layout:
        refuse_quantized(config)
        return config, layout
    architecture = architecture_of(config) or kind
    causal = config.get("is_decoder") or architecture.endswith("ForCausalLM")
    if causal or kind not in MODEL_FOR_MASKED_LM_MAPPING_NAMES:
        raise ValueError(
            f"{source.name} is a {architecture}, which is not supported; "
            f"use a diffusion model ({', '.join(LAYOUTS)}) or a Hugging Face masked LM"
        )
    return config, None
