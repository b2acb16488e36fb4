"""Paths, markers and small models that several test modules share."""

import contextlib
import copy
import dataclasses
import importlib.util
import json
import resource
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import dllm_fast
from dllm_fast.models.forward.packed_batch import BatchRow, PackedBatch, pack_rows, upload

ROOT = Path(__file__).parents[1]


FIXTURES = ROOT / "tests" / "fixtures"


DATA = ROOT.parent / "shared" / "data"


needs_data = pytest.mark.skipif(not DATA.is_dir(), reason="../shared/data is absent")


MODERNBERT = "answerdotai/ModernBERT-base"


needs_gpu = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]


_no_extension = importlib.util.find_spec("dllm_fast._cuda") is None


needs_cuda = [*needs_gpu, pytest.mark.skipif(_no_extension, reason="built with no nvcc")]


gpu_backends = pytest.mark.parametrize(
    "name", [pytest.param("triton", marks=needs_gpu), pytest.param("cuda", marks=needs_cuda)]
)


LOADED = {}


def tiny(family="llada", device="cpu"):
    if (family, device) not in LOADED:
        LOADED[family, device] = dllm_fast.load(FIXTURES / f"tiny-{family}", device, compile=False)
    return LOADED[family, device]


def expected(family, file="expected.json"):
    return json.loads((FIXTURES / f"tiny-{family}" / file).read_text())


def prompt_of(family, case):
    """A route of the fixtures as token ids, whose rows all end with the separator."""
    model = tiny(family)
    texts = [f"Q: {x}\nA: {y}\n\n" for x, y in case["examples"]]
    *examples, query, after = model.tokenizer([*texts, f"Q: {case['query']}\nA:", "\n\n"]).input_ids
    return dllm_fast.Prompt(query, examples, after, model.opening_ids)


MODEL = ["--model", FIXTURES / "tiny-llada", "--device", "cpu", "--gen-length", 6]


@contextlib.contextmanager
def full_disk(room):
    """No file may grow past `room` bytes. Python would leave a module's bytecode cut short."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with mock.patch.object(sys, "dont_write_bytecode", True):
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


# The shapes of the two Instruct models' templates. Dream's supplies a default system turn.
TEMPLATES = {
    "llada": (
        "{{ bos_token }}{% for m in messages %}<|start_header_id|>{{ m.role }}<|end_header_id|>"
        "\n\n{{ m.content }}<|eot_id|>{% endfor %}"
    ),
    "dream": (
        "{% if messages[0].role != 'system' %}<|im_start|>system\nBe kind.<|im_end|>\n{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    ),
}


END_OF_TURN = {"llada": "<|eot_id|>", "dream": "<|im_end|>"}


def chatting(family, template=None):
    tokenizer = copy.deepcopy(tiny(family).tokenizer)
    tokenizer.add_tokens(END_OF_TURN[family], special_tokens=True)  # Base tokenizers may lack it
    tokenizer.chat_template = template or TEMPLATES[family]
    return dataclasses.replace(tiny(family), tokenizer=tokenizer)


def text_of(model, ids):
    return model.tokenizer.decode(ids).replace(model.tokenizer.decode([model.mask_id]), "_")


def with_cache(net, rows, length):
    """A forward that takes a `Router`'s window and cache rows too, as a user's engine would."""
    kv_cache = net.new_kv_cache(rows * length)
    slots = kv_cache.allocate(rows, length)

    def forward(ids, positions, window, cache_rows):
        spans = [None] * len(ids) if window is None else [range(w[0], w[-1] + 1) for w in window]
        each = zip(ids.tolist(), positions.tolist(), spans, cache_rows, strict=True)
        lines = [BatchRow(np.array(x), np.array(at), span, slots[row]) for x, at, span, row in each]
        *arrays, attention_groups = pack_rows(lines, net.shifted)
        batch = PackedBatch(*upload(arrays, ids.device), attention_groups)
        return net.packed(batch, kv_cache).unflatten(0, positions.shape)

    return forward


SMALL = dict(vocab_size=448, hidden_size=32, num_hidden_layers=2, num_attention_heads=2)


def small(kind, auto=transformers.AutoModelForMaskedLM, **options):
    torch.manual_seed(0)
    return auto.from_config(transformers.AutoConfig.for_model(kind, **SMALL, **options)).eval()


class Largest(TorchDispatchMode):
    """The most elements of any tensor that an op makes."""

    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        sizes = [x.numel() for x in tree_leaves(result) if isinstance(x, torch.Tensor)]
        self.elements = self.elements if func.is_view else max([self.elements, *sizes])
        return result
