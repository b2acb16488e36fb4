"""Computes and compares fingerprints, by which runs and calibrations recognise their model.

A fingerprint is a digest of the weights, then a `+part:digest` for each other thing that decides
the model's answers. Runs and calibrations of format version 1 hold the first digest alone.
"""

import hashlib
import json
import re
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from itertools import pairwise
from pathlib import Path
from typing import Any

from dllm_fast.models.tokens import encode

_SAMPLES = 256
_PIECES, _PIECE = 32, 1024  # the samples of one tensor in a file, and the bytes of each
_PART = re.compile(r"\+(\w+):(\w+)")
_UNKNOWN_TO_VERSION_1 = ("config", "tokenizer", "files")
# Earlier releases didn't record these, so each is compared only if both fingerprints have it.
_LATER = ("tensors", "adapter_tensors", "ends")
# What a message calls a part, where that is not the part's own name.
_PART_NAMES = {
    "files": "weights",
    "tensors": "weights",
    "adapter_tensors": "adapter",
    "ends": "end tokens",
    "rounding": "w8a8 rounding, which depends on the release and on whether the CPU has VNNI",
}
# Saving a model again rewrites these, and none changes an answer. The dtype has its own check.
_INCIDENTAL = ("_name_or_path", "transformers_version", "dtype", "torch_dtype", "use_cache")
_PROBE = " Caf\u00e9 AU lait,\tit's 1234.5!\r\n\n  \uff21\u4e16\u754c "  # shows how text is split


def _digest(chunks: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for chunk in chunks:
        digest.update(chunk)
    return digest.hexdigest()[:16]


def _of_value(value: object) -> str:
    return _digest([json.dumps(value, sort_keys=True, default=str).encode()])


def of_files(paths: Iterable[Path]) -> str:
    """Return a digest of evenly spaced samples of the files, 1 MiB from each file."""

    def samples(path: Path) -> Iterator[bytes]:
        with path.open("rb") as file:
            for sample in range(_SAMPLES):
                file.seek(sample * path.stat().st_size // _SAMPLES)
                yield file.read(4096)

    return _digest(chunk for path in sorted(paths) for chunk in samples(path))


def of_tensors(paths: Iterable[Path]) -> str:
    """Return a digest of 32 KiB from each tensor in the files, which is all of a small tensor.

    `of_files` can miss a tensor that lies between two of its samples.
    """

    def samples(path: Path) -> Iterator[bytes]:
        with path.open("rb", buffering=0) as file:
            for start, stop in pairwise(_boundaries(path)):
                count = min(_PIECES, -((start - stop) // _PIECE))
                size = min(_PIECE, stop - start)
                for piece in range(count):  # the first and the last piece touch the tensor's ends
                    file.seek(start + piece * (stop - start - size) // max(1, count - 1))
                    yield file.read(size)

    return _digest(chunk for path in sorted(paths) for chunk in samples(path))


def _boundaries(path: Path) -> list[int]:
    """Return the offset at which each tensor of a weight file starts, and then the file's size."""
    size = path.stat().st_size
    starts: Iterable[int]
    if path.suffix == ".safetensors":
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(length))
        header.pop("__metadata__", None)
        starts = (8 + length + entry["data_offsets"][0] for entry in header.values())
    elif zipfile.is_zipfile(path):  # torch.save gives each tensor a member of its own
        with zipfile.ZipFile(path) as archive:
            starts = [member.header_offset for member in archive.infolist()]
    else:  # the format of torch before 1.6 has no index, so no part of it can be skipped
        starts = range(0, size, _PIECES * _PIECE)
    return sorted({*starts, size})


def of_folder(folder: Path, read: Iterable[Path]) -> str:
    """Return the digest of a checkpoint's weights, of which the files `read` were loaded.

    Files with unusual names get a part of their own, so that the first digest stays comparable with
    a fingerprint of version 1.
    """
    usual = set(folder.glob("model*.safetensors")) or set(folder.glob("pytorch_model*"))
    others = set(read) - usual
    if others:
        return f"{of_files(usual)}+files:{of_files(others)}"
    return of_files(usual)


def of_module(net: Any) -> str:
    """Return the digest of a model in memory, from evenly spaced values of each tensor."""

    def samples(value: Any) -> Iterator[bytes]:
        if isinstance(value, tuple):  # torch's packed weight and bias
            for part in value:
                yield from samples(part)
        elif hasattr(value, "__tensor_flatten__"):  # a quantised tensor's values and scales
            yield from samples(tuple(getattr(value, n) for n in value.__tensor_flatten__()[0]))
        elif hasattr(value, "is_meta") and not value.is_meta:
            flat = (value.dequantize() if value.is_quantized else value).detach().reshape(-1)
            stride = (len(flat) // _SAMPLES) | 1  # odd, so that it meets every column
            yield flat[::stride].cpu().double().numpy().tobytes()

    # PEFT keeps which adapters are on, and how strongly, outside the tensors.
    switches = ("scaling", "active_adapters", "disable_adapters")
    layers = (layer for layer in net.modules() if hasattr(layer, "base_layer"))
    adapters = [[getattr(layer, name, None) for name in switches] for layer in layers]
    return _digest([*samples(tuple(net.state_dict().values())), _of_value(adapters).encode()])


def fingerprint(weights: str, config: Mapping[str, Any], tokenizer: Any) -> str:
    """Return a model's fingerprint: the digest `weights`, then its config's and tokenizer's."""
    settings = {key: value for key, value in config.items() if key not in _INCIDENTAL}
    backend = getattr(tokenizer, "backend_tokenizer", None)
    behaviour = {
        "vocabulary": tokenizer.get_vocab(),
        "merges": backend and json.loads(backend.to_str())["model"].get("merges"),
        "special": [getattr(tokenizer, f"{n}_token_id") for n in ("bos", "eos", "sep", "mask")],
        "chat": tokenizer.chat_template,
        "probe": encode(tokenizer, _PROBE),
    }
    return f"{weights}+config:{_of_value(settings)}+tokenizer:{_of_value(behaviour)}"


def part(name: str, value: object) -> str:
    """Return the text to append to a fingerprint for one more thing that decides the answers."""
    return f"+{name}:{_of_value(value)}"


def _parts(fingerprint: str) -> dict[str, str]:
    return {"weights": _PART.sub("", fingerprint), **dict(_PART.findall(fingerprint))}


def differing_part(stored_name: str, stored: str, name: str, given: str) -> str | None:
    """Return the first part in which a model differs from a stored one, or None if they match.

    `stored` and `given` are the two fingerprints. If either is missing, the names are compared.
    """
    if not (stored and given):
        return None if stored_name == name else "name"
    then, now = _parts(stored), _parts(given)
    if "config" not in then:
        if then["weights"] == of_files([]) and stored_name != name:  # version 1 saw no file
            return "name"
        now = {key: value for key, value in now.items() if key not in _UNKNOWN_TO_VERSION_1}
    compared = [key for key in then | now if key not in _LATER or (key in then and key in now)]
    first = next((key for key in compared if then.get(key) != now.get(key)), None)
    return first and _PART_NAMES.get(first, first)
