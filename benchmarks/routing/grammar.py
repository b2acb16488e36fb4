"""What a schema costs the host, and the passes that it saves, at LLaDA's vocabulary.

The forward costs nothing: it recites one object of ten fields. The tokenizer is a real one, filled
up to size with joins of its own tokens.
"""

import json
import random
import time
from collections.abc import Iterator
from statistics import median
from typing import Any, NamedTuple
from unittest import mock

import torch
import transformers
from tokenizers import Tokenizer

from benchmarks.figures import Figure, time_ratio
from benchmarks.shapes import MODERNBERT
from dllm_fast import Model, Sampler, ops, route

VALUE = {
    "name": "Ada King",
    "born": 1815,
    "city": "London",
    "occupation": "writer",
    "married": True,
    "children": 3,
    "languages": "English, French",
    "known_for": "a program",
    "height": 1.65,
    "summary": "A pioneer",
}
_FROM_THE_LEFT = Sampler(order="left", stop_early=True)
_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean"}
SCHEMA = {
    "type": "object",
    "properties": {key: {"type": _TYPES[type(value)]} for key, value in VALUE.items()},
    "required": list(VALUE),
}


def filled_up(vocab: int) -> Any:
    base, rng = transformers.AutoTokenizer.from_pretrained(MODERNBERT), random.Random(0)
    spec = json.loads(base.backend_tokenizer.to_str())
    known, merges = spec["model"]["vocab"], spec["model"]["merges"]
    words = [token for token in known if token.isalpha()]
    endings = [word for word in words if word.isascii()]
    known |= {added["content"]: added["id"] for added in spec["added_tokens"]}
    while len(known) < vocab:
        if (left := rng.choice(words)) + (right := rng.choice(endings)) not in known:
            known[left + right] = len(known)
            merges.append([left, right])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(json.dumps(spec)),
        mask_token=base.mask_token,
        eos_token=base.sep_token,
    )


def reciter(tokenizer: Any, answer: list[int], refused: bool) -> Model:
    """If `refused`, it prefers a special token everywhere, so that every pass needs a mask."""
    logits = torch.randn(len(answer), len(tokenizer), generator=torch.Generator().manual_seed(0))
    logits[range(len(answer)), answer] = 20
    if refused:
        ends = tokenizer.mask_token_id, tokenizer.eos_token_id
        added = tokenizer.added_tokens_decoder
        logits[:, next(i for i in added if added[i].special and i not in ends)] = 21
    return Model(
        mask_id=tokenizer.mask_token_id,
        forward=lambda ids, _: logits.expand(len(ids), -1, -1),
        tokenizer=tokenizer,
        eos_ids=(tokenizer.eos_token_id,),
    )


class Cost(NamedTuple):
    host: float  # seconds for a placement's pass
    passes: int  # of a placement
    text: str


def timed(model: Model, length: int, shown: str, **settings: Any) -> Cost:
    """Time one placement of a prompt whose example has the output `shown`.

    The step's one read of all the logits is left out: it is the same for every side.
    """
    settings |= {"template": "{input}\n{output}", "positions": [0]}
    scans, step = [], ops.unmask_step

    def watched(logits: torch.Tensor, *arguments: Any, **keywords: Any) -> torch.Tensor:
        began = time.thread_time()
        trace = step(logits, *arguments, **keywords)
        if logits.shape[1] > 1:  # the draw among the allowed tokens is the grammar's
            scans.append(time.thread_time() - began)
        return trace

    with mock.patch.object(ops, "unmask_step", watched):
        began = time.thread_time()
        result = route(model, "q", [("a", shown)], gen_length=length, **settings)
        seconds = time.thread_time() - began - sum(scans)
    return Cost(seconds / result.forward_passes, result.winner.forward_passes, result.text)


def measure(device: str, vocab: int = 126_000, rounds: int = 5) -> Iterator[Figure]:
    torch.set_num_threads(1)  # so that this thread's clock sees all of the work
    filled, text = filled_up(vocab), json.dumps(VALUE)
    answer = [*filled.encode(text, add_special_tokens=False), *[filled.eos_token_id] * 2]
    agrees, differs = (reciter(filled, answer, refused) for refused in (False, True))
    # The first takes the least time in a pass, and the second takes the fewest passes.
    free, stopping, schema, refused, unseen = sides = {
        "a free decode": (agrees, text, {}),
        "a free decode that stops early": (agrees, text, {"sampler": _FROM_THE_LEFT}),
        "a schema": (agrees, text, {"schema": SCHEMA}),
        "a schema, every proposal refused": (differs, text, {"schema": SCHEMA}),
        "a schema, with no example of JSON": (agrees, "", {"schema": SCHEMA}),
    }
    costs: dict[str, list[Cost]] = {name: [] for name in sides}
    for _ in range(1 + rounds):  # the first compiles
        for name, (model, shown, settings) in sides.items():
            costs[name].append(cost := timed(model, len(answer), shown, **settings))
            if cost.text != text:
                raise RuntimeError(f"{name} changed the answer to {cost.text!r}")
    passes = {name: own[0].passes for name, own in costs.items()}
    for name, target in ((schema, 0.55), (unseen, None)):
        ratio, baseline = passes[name] / passes[stopping], f"{stopping}, {passes[stopping]} passes"
        yield Figure(name, ratio, "x the passes", baseline, at_most=target)
    hosts = {name: median(cost.host for cost in own[1:]) for name, own in costs.items()}
    for name in (schema, refused):
        label = f"the host's part of a pass, {name}"
        yield time_ratio({label: hosts[name], free: hosts[free]}, label, free)
