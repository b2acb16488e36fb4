"""What a name stands for: a whole model, an adapter on another, or the two side by side."""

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

_NAME_ONE = "name a whole model with base= or --base"


@dataclass(frozen=True)
class Origin:
    named: Source
    base: Source  # has the config and the weights
    config: Config
    layout: Layout | None  # None for a masked LM
    adapter: lora.Adapter | None

    @classmethod
    def of(cls, name: str, revision: str | None, other_base: str | None) -> Self:
        """What can't be loaded is refused before its weights are downloaded."""
        named = Source(name, revision)
        if not named.has(lora.CONFIG):
            if other_base is not None:
                raise ValueError(f"base is for a LoRA adapter, and {name} has no {lora.CONFIG}")
            return cls(named, named, *_recognise(named, named), None)
        adapter = lora.Adapter(named)
        if other_base is None and named.has("config.json"):  # trainers save it with an adapter too
            config, layout = _recognise(named, named)
            if model_files(named, config):
                return cls(named, named, config, layout, adapter)
        base = lora.base_of(named) if other_base is None else Source(other_base)
        if base.full_name == named.full_name:
            raise ValueError(f"{name} is an adapter whose base is itself; {_NAME_ONE}")
        if base.has(lora.CONFIG):
            raise ValueError(
                f"the base of the adapter {name}, {base.name}, has an adapter too; {_NAME_ONE}"
            )
        return cls(named, base, *_recognise(base, named), adapter)

    def weight_files(self) -> list[Path]:
        if files := model_files(self.base, self.config):
            return files
        raise ValueError(
            f"{self.base.name} has no weights: no model.safetensors or pytorch_model.bin, "
            f"and no index of either{self.base.unreached}"
        )

    @property
    def with_tokenizer(self) -> Source:
        """A fine-tune's own tokenizer, and so its chat template, goes before its base's."""
        return self.named if self.named.has("tokenizer_config.json") else self.base


def _recognise(source: Source, named: Source) -> tuple[Config, Layout | None]:
    if not source.has("config.json"):
        if "gguf" in source.label.lower() or any(source.folder.glob("*.gguf")):
            raise ValueError(f"{source.name} is in GGUF, which is not supported; load the original")
        # PEFT saves a named adapter in a subfolder, and a trainer each checkpoint.
        inner = sorted(
            x for file in (lora.CONFIG, "config.json") for x in source.folder.glob(f"*/{file}")
        )
        hint = f"; try {inner[0].parent}" if inner else source.unreached
        raise ValueError(f"{source.name} has no config.json, so it is not a model's folder{hint}")
    config = source.read("config.json")
    layout, kind = layout_of(config), str(config.get("model_type"))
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
