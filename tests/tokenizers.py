"""A small tokenizer of each kind in use, trained on the spot, and a model around it."""

import functools

import torch
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as pre
from transformers import PreTrainedTokenizerFast

from dllm_fast import Model

KINDS = ("byte-level", "gpt2", "sentencepiece", "wordpiece")
SPECIAL = ["<mask>", "<s>", "</s>", "<unk>", "<|user|>", "<|end|>"]
WORDS = ["the", "end", "snow", "snowing", "white", "Peru", "42", "7", "it's", "é", "世", ".", "?"]

_CORPUS = [
    f"Question: {x} {y}?\nAnswer: {y}.{gap}"
    for x in WORDS[:-4]
    for y in WORDS[:-4]
    for gap in ("\n\n", "\n", "\n\n    the  ", " Question:\n\nQuestion")
]
_BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
# Qwen's, LLaDA's and Llama 3's way to split: newlines join one another and the sign before them.
_WORD = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


def _of_bytes(splitter):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = splitter, decoders.ByteLevel()
    tokenizer.post_processor = processors.ByteLevel(trim_offsets=True)
    options = dict(special_tokens=SPECIAL, initial_alphabet=pre.ByteLevel.alphabet())
    tokenizer.train_from_iterator(_CORPUS, trainers.BpeTrainer(show_progress=False, **options))
    return tokenizer


def _sentencepiece():
    """Llama 2's: a newline, and any rare character, falls back on its bytes."""
    tokenizer = Tokenizer(models.BPE(byte_fallback=True))
    tokenizer.pre_tokenizer = pre.Sequence([pre.Metaspace(), pre.Punctuation()])
    trainer = trainers.BpeTrainer(show_progress=False, special_tokens=SPECIAL + _BYTES)
    tokenizer.train_from_iterator("".join(_CORPUS).split("\n"), trainer)
    trained = Tokenizer(tokenizer.model)  # in which the bytes are no special tokens
    trained.pre_tokenizer = pre.Metaspace(prepend_scheme="first", split=False)
    spaces, fused = decoders.Replace("▁", " "), (decoders.ByteFallback(), decoders.Fuse())
    trained.decoder = decoders.Sequence([spaces, *fused, decoders.Strip(" ", 1, 0)])
    return trained


def _unigram():
    """XLM-RoBERTa's: it rewrites text and spaces, and has no bytes to fall back on."""
    pieces = dict.fromkeys([*SPECIAL, "▁", *map(chr, range(33, 127)), "é", "世", "▁the", "cat"])
    tokenizer = Tokenizer(models.Unigram([(x, -1.0) for x in pieces], SPECIAL.index("<unk>")))
    tokenizer.normalizer = normalizers.NFKC()
    tokenizer.pre_tokenizer = pre.Sequence([pre.WhitespaceSplit(), pre.Metaspace()])
    tokenizer.decoder = decoders.Metaspace()
    return tokenizer


def _wordpiece():
    letters = [*map(chr, range(33, 127)), "é", "世"]
    pieces = [*SPECIAL, *letters, *(f"##{x}" for x in letters), "##ing", "Question", "Answer"]
    pieces = dict.fromkeys([*pieces, "the", "end", "snow", "white"])
    tokenizer = Tokenizer(models.WordPiece({x: i for i, x in enumerate(pieces)}, unk_token="<unk>"))
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=False)
    tokenizer.pre_tokenizer, tokenizer.decoder = pre.BertPreTokenizer(), decoders.WordPiece()
    return tokenizer


@functools.cache
def model_of(kind):
    """Its logits are all equal. Replace its forward to have it say something."""
    by_word = pre.Split(Regex(_WORD), "isolated"), pre.ByteLevel(False, use_regex=False)
    backend = {
        "byte-level": lambda: _of_bytes(pre.Sequence(list(by_word))),
        "gpt2": lambda: _of_bytes(pre.ByteLevel(add_prefix_space=False)),
        "sentencepiece": _sentencepiece,
        "unigram": _unigram,
        "wordpiece": _wordpiece,
    }[kind]()
    backend.add_special_tokens(SPECIAL)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="<unk>")
    return Model(
        mask_id=0,
        forward=lambda _, positions: torch.zeros(*positions.shape, len(tokenizer)),
        tokenizer=tokenizer,
        opening_ids=(1,),
        eos_ids=(2,),
    )
