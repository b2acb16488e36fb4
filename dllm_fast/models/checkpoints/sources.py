"""Finds a checkpoint's files, in a folder or on the hub, and fetches only those that are needed."""

import os
import pickle
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import huggingface_hub
import torch
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError
from safetensors import SafetensorError, safe_open
from torch import Tensor

from dllm_fast.models.checkpoints.config import Config
from dllm_fast.models.model import POCKET

_POCKET = Path(__file__).parents[1] / POCKET
_DOWNLOADS = 8  # files that are downloaded at once
_CONFIGS = ("config.json", "adapter_config.json")
# The small files that describe a model. None is code, and none lies in a subfolder.
_DESCRIPTIONS = (
    *_CONFIGS,
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "vocab.json",
    "merges.txt",
)


class Source:
    """The files of one checkpoint: a local folder, or one commit of a repository on the hub.

    Each file is asked for by its name, since a mirror may serve no listing.
    """

    def __init__(self, name: str, revision: str | None = None) -> None:
        if name == POCKET and not os.path.isdir(name):
            name = str(_POCKET)
        self.name = name
        self.revision = revision
        self.local = os.path.isdir(name)
        self.folder = Path(name)
        if not self.local:
            self._find_snapshot()
        elif revision is not None:
            raise ValueError(f"revision {revision!r} is for a hub id, and {name} is a folder")

    @property
    def label(self) -> str:
        """The short name that runs record: the hub id, or the last part of the folder's path."""
        return self.folder.resolve().name if self.local else self.name

    @property
    def full_name(self) -> str:
        """The name that loads this source from any working directory."""
        return str(self.folder.resolve()) if self.local else self.name

    def has(self, file: str) -> bool:
        """Return whether a file is on the disk. A hub's weights are there only after `fetch`."""
        return (self.folder / file).is_file()

    def read(self, file: str) -> Config:
        return Config.read(self.folder / file)

    def fetch(self, *files: str) -> list[Path]:
        """Download the files if needed, and return their paths, which may not exist."""
        if not self.local:
            # A commit never changes, so the cache's word is final, even that a file is absent.
            unknown = [file for file in files if not self._cache_knows(file)]
            with ThreadPoolExecutor(_DOWNLOADS) as threads:
                list(threads.map(self._download, unknown))
        return [self.folder / file for file in files]

    def refuse_gguf(self) -> None:
        """Raise if a source that has no config looks like a checkpoint in GGUF."""
        if "gguf" in self.label.lower() or any(self.folder.glob("*.gguf")):
            raise ValueError(f"{self.name} is in GGUF, which is not supported; load the original")

    def _find_snapshot(self) -> None:
        """Download the config, pin its commit, and download the other small files from there."""
        config = next(filter(None, map(self._download, _CONFIGS)), None)
        if config is None:
            self.refuse_gguf()
            raise ValueError(
                f"model {self.name!r} is no folder, and neither the hub nor its cache gave a "
                "config.json for it"
            )
        self.folder = config.parent
        self.revision = self.folder.name  # the commit, so that a push can't mix two versions
        self.fetch(*_DESCRIPTIONS)

    def _cache_knows(self, file: str) -> bool:
        """Return whether the cache holds the file, or the hub's earlier word that it is absent."""
        return bool(huggingface_hub.try_to_load_from_cache(self.name, file, revision=self.revision))

    def _download(self, file: str) -> Path | None:
        """Return a file's path in the cache, or None if neither the hub nor the cache has it."""
        try:
            return Path(huggingface_hub.hf_hub_download(self.name, file, revision=self.revision))
        except EntryNotFoundError as error:
            if _hub_failed(error) and not self._cache_knows(file):
                raise ValueError(
                    f"model {self.name!r} is no folder, and the hub gave no answer for its {file}; "
                    "try again or, if the cache holds the whole model, set HF_HUB_OFFLINE=1"
                ) from error
            return None
        except (OSError, ValueError) as error:
            cause = " ".join(str(error).split())
            raise ValueError(
                f"model {self.name!r} is no folder, and the hub gave: {cause:.300}"
            ) from error


def _hub_failed(error: EntryNotFoundError) -> bool:
    """Return whether a file may exist although the hub didn't give it.

    huggingface_hub raises the same error for an outage as for a mirror's plain 403 or 404. Most
    files are optional, so an outage could otherwise drop an adapter or an end token in silence.
    """
    if not isinstance(error, LocalEntryNotFoundError) or huggingface_hub.is_offline_mode():
        return False
    response = getattr(error.__cause__, "response", None)
    return response is None or response.status_code not in (403, 404)


# Files of weights, in the order that transformers tries them. The order matters, since saving a
# model again can leave a stale index behind.
_WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
# The last part of a tensor's name that gives away a method of quantisation.
_PACKED_BY = {
    "qweight": "GPTQ or AWQ",
    "absmax": "bitsandbytes",
    "SCB": "bitsandbytes",
    "weight_packed": "compressed-tensors",
    "weight_scale": "compressed-tensors",
    "weight_scale_inv": "FP8",
}
_ADVICE = "load the original weights with quantize='w8a8', 'fp8' or 'int8'"


class Stored(NamedTuple):
    """A tensor on the disk, given by its file and its name in that file."""

    path: Path
    name: str

    def read(self) -> Tensor:
        # Mapped afresh for each tensor: an open shard would keep every page read so far resident.
        if self.path.suffix == ".safetensors":
            with safe_open(self.path, "pt") as shard:
                tensor = shard.get_tensor(self.name)
        else:
            tensor = _unpickle(self.path)[self.name]
        if tensor.element_size() == 1:
            raise ValueError(f"{self.path} has {self.name} quantised to {tensor.dtype}; {_ADVICE}")
        return tensor


def _unpickle(path: Path) -> dict[str, Tensor]:
    try:
        tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError as error:
        raise ValueError(
            f"{path} holds more than tensors, and reading it could run code"
        ) from error
    if not isinstance(tensors, dict) or not all(isinstance(x, Tensor) for x in tensors.values()):
        raise ValueError(f"{path} is not a dictionary of tensors")
    return tensors


def _names(path: Path) -> Iterable[str]:
    try:
        if path.suffix != ".safetensors":
            return list(_unpickle(path))
        with safe_open(path, "pt") as shard:
            return shard.keys()
    except (OSError, RuntimeError, SafetensorError) as error:
        cause = str(error).partition("\n")[0]
        raise ValueError(f"{path} is missing or damaged ({cause:.120}); fetch it again") from error


def find_files(source: Source, entries: Sequence[str]) -> list[Path]:
    """Fetch and return the first of `entries` that exists or, if that is an index, its shards."""
    for entry in entries:
        (path,) = source.fetch(entry)
        if path.is_file() and not entry.endswith(".json"):
            return [path]
        if path.is_file():
            shards = Config.read(path).of_type("weight_map", dict).values()
            if not shards or not all(isinstance(shard, str) for shard in shards):
                raise ValueError(f"weight_map in {path} must give the file of each tensor")
            return source.fetch(*sorted(set(shards)))
    return []


def model_files(source: Source, config: Config) -> list[Path]:
    """Fetch and return the files of a model's weights, or an empty list if there are none."""
    named = config.of_type("transformers_weights", str, "")
    return find_files(source, [named] if named else _WEIGHT_FILES)


def locate(files: Iterable[Path]) -> dict[str, Stored]:
    """Return where each tensor is stored, by name, and refuse weights that are quantised."""
    located = {name: Stored(path, name) for path in files for name in _names(path)}
    for path, name in located.values():
        if method := _PACKED_BY.get(name.rpartition(".")[2]):
            raise ValueError(f"{path} has {name}, so it is quantised with {method}; {_ADVICE}")
    return {name: stored for name, stored in located.items() if not name.endswith("inv_freq")}


def refuse_quantized(config: Config) -> None:
    if settings := config.of_type("quantization_config", dict, {}) or config.get("quantization"):
        # Only MLX and early bitsandbytes don't name themselves.
        method = (
            "MLX" if config.get("quantization") else settings.get("quant_method", "bitsandbytes")
        )
        raise ValueError(
            f"{config.file} says that the weights are quantised with {method}; {_ADVICE}"
        )
