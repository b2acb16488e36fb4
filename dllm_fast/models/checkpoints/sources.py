"""A folder or a repository on the hub, of which only the files asked for are downloaded."""

import glob
import os
from pathlib import Path

import huggingface_hub

from dllm_fast.models.checkpoints.config import Config

_POCKET = Path(__file__).parents[1] / "pocket"
# Small files that say what a model is. Never code, and nothing from a subfolder.
_DESCRIPTIONS = (
    "config.json",
    "adapter_config.json",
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
    def __init__(self, name: str, revision: str | None = None) -> None:
        if name == _POCKET.name and not os.path.isdir(name):
            name = str(_POCKET)
        self.name, self.revision, self.local = name, revision, os.path.isdir(name)
        self.folder = Path(name)
        if not self.local:
            self.folder = self._download(*_DESCRIPTIONS)
            self.revision = self.folder.name  # its commit, so that a push can't mix two versions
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
            self._download(*files)
        return [self.folder / file for file in files]

    def _download(self, *files: str) -> Path:
        wanted = [glob.escape(file) for file in files]
        try:
            return Path(
                huggingface_hub.snapshot_download(
                    self.name, revision=self.revision, allow_patterns=wanted
                )
            )
        except (OSError, ValueError) as error:
            cause = " ".join(str(error).split())
            raise ValueError(
                f"model {self.name!r} is no folder, and the hub gave: {cause:.300}"
            ) from error
