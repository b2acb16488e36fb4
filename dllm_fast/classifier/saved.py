"""The file of a saved classifier: JSON with a version, and no code."""

import json
import os
from pathlib import Path
from typing import Any

import msgspec

from dllm_fast.formats.files import check_replaceable, write_whole

FORMAT, VERSION = "dllm-fast classifier", 1
Label = str | int | float | bool


class _Header(msgspec.Struct):
    format: str = ""
    version: int = 0


class SavedModel(msgspec.Struct):
    """What recognises the model that a classifier was fitted on.

    Attributes:
        probe: The features of a fixed text. They stand in for the fingerprint of a model that was
            built by hand and has none.
    """

    name: str
    fingerprint: str
    dtype: str
    probe: list[float]


class SavedClassifier(msgspec.Struct, kw_only=True):
    """The content of the file. A template or a separator of None stands for the default one."""

    format: str = FORMAT
    version: int = VERSION
    model: SavedModel
    template: str | None
    separator: str | None
    instruction: str
    chat: bool
    examples: list[tuple[str | dict[str, str], str]]
    position: int
    columns: list[str]
    classes: list[Label]
    cv_accuracy: float | None
    tokens: list[int]
    weights: list[list[float]]  # [classes, tokens]
    bias: list[float]

    def __post_init__(self) -> None:
        shapes = {(len(self.weights), len(row)) for row in self.weights}
        if shapes != {(len(self.classes), len(self.tokens))} or len(self.bias) != len(self.classes):
            raise ValueError("its weights don't have a row for each class and a column a token")
        if not 0 <= self.position <= len(self.examples):
            raise ValueError(f"its position {self.position} is not among its examples")


def write(path: str | os.PathLike[str], saved: SavedClassifier) -> None:
    """Write the file. The only file that this replaces is another classifier."""
    check_replaceable(path, rb'\{\s*"format":\s*"%b"' % FORMAT.encode(), "classifier")
    write_whole(path, msgspec.json.encode(saved) + b"\n")


def read(path: str | os.PathLike[str]) -> SavedClassifier:
    try:
        content: Any = json.loads(Path(path).read_bytes())
        header = msgspec.convert(content, _Header)
        if header.format != FORMAT:
            raise ValueError("it was not written by Classifier.save")
        if header.version not in range(1, VERSION + 1):
            raise ValueError(f"it has version {header.version}, and we read up to {VERSION}")
        return msgspec.convert(content, SavedClassifier)
    except (ValueError, msgspec.ValidationError) as error:
        raise ValueError(f"{os.fspath(path)} is no usable classifier: {error}") from error
