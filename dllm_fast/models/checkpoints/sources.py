"""A checkpoint's files, in a folder or on the hub. Only those asked for are downloaded or read."""

import os
import pickle
import warnings
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import huggingface_hub
import torch
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError
from safetensors import SafetensorError, safe_open
from torch import Tensor

from dllm_fast.models.checkpoints.config import Config

_POCKET = Path(__file__).parents[1] / "pocket"
_DOWNLOADS = 8  # at once
_CONFIGS = ("config.json", "adapter_config.json")
# Small files that say what a model is. Never code, and nothing from a subfolder.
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
    """Each file is asked for by its name, since a mirror may serve no listing."""

    def __init__(self, name: str, revision: str | None = None) -> None:
        if name == _POCKET.name and not os.path.isdir(name):
            name = str(_POCKET)
        self.name, self.revision, self.local = name, revision, os.path.isdir(name)
        self.folder = Path(name)
        self.unreached = ""  # for an error about a missing file, if only the cache could be asked
        if not self.local:
            self._find_snapshot()
        elif revision is not None:
            raise ValueError(f"revision {revision!r} is for a hub id, and {name} is a folder")

    @property
    def label(self) -> str:
        return self.folder.resolve().name if self.local else self.name

    @property
    def full_name(self) -> str:
        return str(self.folder.resolve()) if self.local else self.name

    def has(self, file: str) -> bool:
        """Of the descriptions, and what has been fetched."""
        return (self.folder / file).is_file()

    def read(self, file: str) -> Config:
        return Config.read(self.folder / file)

    def fetch(self, *files: str) -> list[Path]:
        """Where these files are, if they exist."""
        if not self.local:
            # At a commit the cache is final, about a file that is absent too.
            known = partial(huggingface_hub.try_to_load_from_cache, revision=self.revision)
            with ThreadPoolExecutor(_DOWNLOADS) as threads:
                list(threads.map(self._download, (x for x in files if not known(self.name, x))))
        return [self.folder / file for file in files]

    def _find_snapshot(self) -> None:
        if config := next(filter(None, map(self._download, _CONFIGS)), None):
            self.folder = config.parent
            self.revision = self.folder.name  # its commit, so that a push can't mix two versions
            self.fetch(*_DESCRIPTIONS)
        elif self.unreached:
            raise ValueError(f"model {self.name!r} is no folder{self.unreached}")

    def _download(self, file: str) -> Path | None:
        """None if it can't be had. Whoever needs it will say so."""
        try:
            path = huggingface_hub.hf_hub_download(
                self.name, file, revision=self.revision, local_files_only=bool(self.unreached)
            )
        except LocalEntryNotFoundError as error:
            self._note_failure(file, error)
        except EntryNotFoundError:
            pass
        except (OSError, ValueError) as error:
            cause = " ".join(str(error).split())
            raise ValueError(
                f"model {self.name!r} is no folder, and the hub gave: {cause:.300}"
            ) from error
        else:
            return Path(path)
        return None

    def _note_failure(self, file: str, error: Exception) -> None:
        response = getattr(error.__cause__, "response", None)
        if response is not None and response.status_code in (403, 404):  # a mirror's "no such file"
            return
        if not (self.unreached or huggingface_hub.is_offline_mode()):
            warnings.warn(
                f"the hub gave no answer for {file} of {self.name}, so only the files in its cache "
                "are used",
                stacklevel=1,
            )
        self.unreached = "; the hub is out of reach, and its cache lacks some files"


# In the order that transformers tries them: saving again can leave a stale index behind.
_ENTRIES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_PACKED_BY = {
    "qweight": "GPTQ or AWQ",
    "absmax": "bitsandbytes",
    "SCB": "bitsandbytes",
    "weight_packed": "compressed-tensors",
    "weight_scale": "compressed-tensors",
    "weight_scale_inv": "FP8",
}
_CURE = "load the original weights with quantize='w8a8', 'fp8' or 'int8'"


class Stored(NamedTuple):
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
            raise ValueError(f"{self.path} has {self.name} quantised to {tensor.dtype}; {_CURE}")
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
    """The first of `entries` that exists or, if that is an index, its shards."""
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
    named = config.of_type("transformers_weights", str, "")
    return find_files(source, [named] if named else _ENTRIES)


def locate(files: Iterable[Path]) -> dict[str, Stored]:
    located = {name: Stored(path, name) for path in files for name in _names(path)}
    for path, name in located.values():
        if method := _PACKED_BY.get(name.rpartition(".")[2]):
            raise ValueError(f"{path} has {name}, so it is quantised with {method}; {_CURE}")
    return {name: stored for name, stored in located.items() if not name.endswith("inv_freq")}


def refuse_quantized(config: Config) -> None:
    if settings := config.of_type("quantization_config", dict, {}) or config.get("quantization"):
        # Only MLX and early bitsandbytes don't name themselves.
        method = (
            "MLX" if config.get("quantization") else settings.get("quant_method", "bitsandbytes")
        )
        raise ValueError(
            f"{config.file} says that the weights are quantised with {method}; {_CURE}"
        )
