"""Reads a LoRA adapter as PEFT saves it, and merges it into each weight as the weight loads."""

import math
import re
from collections.abc import Collection

import torch
from torch import Tensor, nn

from dllm_fast.checks import check_real
from dllm_fast.models import identity
from dllm_fast.models.checkpoints.config import Config
from dllm_fast.models.checkpoints.sources import Source, Stored, find_files, locate

CONFIG = "adapter_config.json"
_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_FACTOR = re.compile(r"(.+)\.lora_(?:([AB])\.weight|embedding_([AB]))")
# What PEFT's wrappers and torch's add to the names of the base model's tensors.
_WRAPPERS = re.compile(r"\b(base_layer|modules_to_save|_orig_mod|_\w+_wrapped_module)\.")
_MERGE_FIRST = "merge the adapter with PEFT's merge_and_unload, and load the result"
_GATHER_FIRST = "after training with DeepSpeed or FSDP, gather the parameters before saving"
_SCALING = ("lora_alpha", "alpha_pattern", "use_rslora")
# Any other option must be off, so one that a later PEFT adds is refused too.
_UNDERSTOOD = {
    *_SCALING,
    *("peft_type", "init_lora_weights", "base_model_name_or_path", "revision"),
    # These decide which tensors were saved, and the tensors are what we go by.
    *("r", "rank_pattern", "target_modules", "exclude_modules", "modules_to_save", "bias"),
    *("layers_to_transform", "layers_pattern", "ensure_weight_tying"),
    # These change nothing in a trained linear layer or embedding.
    *("auto_mapping", "peft_version", "task_type", "inference_mode", "lora_dropout"),
    *("fan_in_fan_out", "megatron_core", "qalora_group_size", "eva_config", "runtime_config"),
}
# Other initialisations, such as PiSSA and LoftQ, also change the base weights.
_INITIALISATIONS = (True, False, "gaussian", "eva", "orthogonal")


def _check_options(config: Config) -> None:
    config.require({"peft_type": "LORA"})
    unknown = [key for key, value in config.values.items() if value and key not in _UNDERSTOOD]
    if config.get("init_lora_weights", True) not in _INITIALISATIONS:
        unknown.insert(0, "init_lora_weights")
    if unknown:
        raise ValueError(
            f"{config.file} has {unknown[0]}={config.get(unknown[0])!r:.60}, which is not "
            f"supported; {_MERGE_FIRST}"
        )


def base_of(source: Source) -> Source:
    """Return the source of the base model that an adapter's config names."""
    config = source.read(CONFIG)
    key = "base_model_name_or_path"
    advice = "name the base model with base= or --base"
    name = config.of_type(key, str, "")
    if not name:
        raise ValueError(f"there is no {key} in {config.file}; {advice}")
    try:
        return Source(name, config.get("revision"))
    except ValueError as error:
        raise ValueError(f"{key} in {config.file}: {error}; {advice}") from error


class Adapter:
    """A LoRA adapter's tensors, keyed by the name of the base model's tensor that each changes."""

    def __init__(self, source: Source) -> None:
        self.config = source.read(CONFIG)
        _check_options(self.config)
        self.files = find_files(source, _FILES)
        if not self.files:
            raise ValueError(f"{source.name} has {CONFIG}, but neither {' nor '.join(_FILES)}")
        self._whole: dict[str, Stored] = {}
        self._factors: dict[str, dict[str, Stored]] = {}
        for key, stored in locate(self.files).items():
            if ".original_module." in key:  # PEFT's copy of a base module that was retrained
                continue
            name = _WRAPPERS.sub("", key).removeprefix("base_model.model.")
            if match := _FACTOR.fullmatch(name):
                self._factors.setdefault(f"{match[1]}.weight", {})[match[2] or match[3]] = stored
            else:
                self._whole[name] = stored
        self.targets = self._whole.keys() | self._factors.keys()
        if not self.targets:
            raise ValueError(f"{self.files[0]} holds no tensors; {_GATHER_FIRST}")

    def fingerprint(self) -> str:
        scaling = [self.config.get(key) or None for key in _SCALING]
        files = identity.part("adapter", [identity.of_files(self.files), scaling])
        return files + identity.part("adapter_tensors", identity.of_tensors(self.files))

    def check_targets(self, names: Collection[str]) -> None:
        if stray := sorted(self.targets.difference(names)):
            raise ValueError(
                f"{self.files[0]} changes {stray[0]}, which the base model lacks; name the right "
                f"base with base= or --base, or {_MERGE_FIRST}"
            )

    def merge(self, name: str, weight: Tensor) -> None:
        """Apply the adapter to the base's tensor `name`, in place.

        The result is W + scale * B A, formed in float32 and rounded once. A tensor that the adapter
        saved whole replaces W first.
        """
        if name in self._whole:
            whole = self._whole[name].read()
            self._check_fit(name, list(whole.shape), weight)
            weight.copy_(whole)
        factors = self._factors.get(name)
        if not factors:
            return
        if len(factors) < 2:
            raise ValueError(f"{self.files[0]} has only one of lora_A and lora_B for {name}")
        a, b = (factors[side].read().to(weight.device, torch.float32) for side in "AB")
        if a.ndim != 2 or b.ndim != 2:
            raise ValueError(
                f"{self.files[0]} has only a shard of {name}'s factors; {_GATHER_FIRST}"
            )
        if b.shape[1:] != a.shape[:1]:
            raise ValueError(f"{self.files[0]} has lora_A and lora_B of unlike ranks for {name}")
        scale = self._scale(name.removesuffix(".weight"), rank=len(a))
        left, right = (a.T, b.T) if "lora_embedding" in factors["A"].name else (b, a)
        self._check_fit(name, [len(left), right.shape[1]], weight)
        weight.copy_(weight.float().addmm_(left, right, alpha=scale))

    def merge_into(self, net: nn.Module) -> None:
        """Apply the adapter to a loaded Hugging Face model.

        Each changed weight becomes a copy, so that a weight tied to it stays as it was.
        """
        self.check_targets(net.state_dict())
        for name in self.targets:
            owner, _, attribute = name.rpartition(".")
            weight = net.get_parameter(name).detach().clone()
            self.merge(name, weight)
            setattr(net.get_submodule(owner), attribute, nn.Parameter(weight, requires_grad=False))

    def _scale(self, module: str, rank: int) -> float:
        # A tied head borrows the embedding's factors, and is scaled by a rank of its own.
        tied = self.config.flag("ensure_weight_tying")
        divisor = self._setting(module, "rank_pattern", "r", 1) if tied else rank
        alpha = self._setting(module, "alpha_pattern", "lora_alpha", 0)
        return alpha / (math.sqrt(divisor) if self.config.flag("use_rslora") else divisor)

    def _setting(self, module: str, by_pattern: str, usual: str, least: int) -> float:
        """Return a module's rank or alpha: its first match in `by_pattern`, or else `usual`."""
        config = self.config
        patterns = config.of_type(by_pattern, dict, {}).items()
        try:
            own = [value for key, value in patterns if re.fullmatch(rf"(.*\.)?({key})", module)]
        except re.error as error:
            raise ValueError(f"{by_pattern} in {config.file} has a bad pattern: {error}") from error
        value = own[0] if own else config.get(usual, 8)
        check_real(f"{by_pattern if own else usual} in {config.file}", value, least)
        return value

    def _check_fit(self, name: str, sizes: list[int], weight: Tensor) -> None:
        if sizes != list(weight.shape):
            raise ValueError(
                f"{self.files[0]} makes {name} {sizes}, but the base's is {list(weight.shape)}; "
                f"name the right base with base= or --base or, if it was resized, {_MERGE_FIRST}"
            )
