"""Converts a Hugging Face tokenizer for llguidance, which must know the bytes of each token."""

import functools
import json
from typing import Any

from dllm_fast.extras import require


@functools.lru_cache(maxsize=4)
def token_vocabulary(tokenizer: Any, end_id: int) -> Any:
    """Return llguidance's tokenizer. For 126,000 tokens this holds the GIL for seconds."""
    llguidance = require("llguidance", "schema")
    if tokenizer.is_fast:
        spec = json.loads(tokenizer.backend_tokenizer.to_str())
        spec |= {"padding": None, "truncation": None}
        _read_pieces_as_text(spec)
        _read_tags_as_text(spec)
        try:
            return llguidance.LLTokenizer(json.dumps(spec), eos_token=end_id)
        except ValueError:
            pass
    raise ValueError(
        f"schema and regex can't use this model's tokenizer, a {type(tokenizer).__name__}: they "
        "need a fast one whose tokens spell the text, as WordPiece's don't; choices work with any"
    )


@functools.cache
def byte_vocabulary() -> Any:
    return require("llguidance", "schema").LLTokenizer("byte")


def _read_pieces_as_text(spec: dict[str, Any]) -> None:
    """Describe SentencePiece's decoder in the only form that llguidance knows, which is Llama's."""
    if (decoder := spec["decoder"] or {}).get("type") == "Metaspace":
        spaces = {"type": "Replace", "pattern": {"String": decoder["replacement"]}, "content": " "}
        spec["decoder"] = {"type": "Sequence", "decoders": [spaces, {"type": "ByteFallback"}]}
        # Forced text is tokenized too, and these steps would drop its spaces.
        spec |= {"normalizer": None, "pre_tokenizer": decoder}


def _read_tags_as_text(spec: dict[str, Any]) -> None:
    """Move added tokens such as <tool_call> into the vocabulary, or llguidance would bar them."""
    added, vocab = spec["added_tokens"], spec["model"]["vocab"]
    if isinstance(vocab, dict):
        vocab |= {token["content"]: token["id"] for token in added}  # so that all keep their ids
        spec["added_tokens"] = [x for x in added if x["special"] or x["content"][:1] != "<"]
