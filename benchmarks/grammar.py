"""What a schema costs the host, and the passes that it saves, at LLaDA's vocabulary.

The forward costs nothing: it recites one object of ten fields. The tokenizer is a real one, filled
up to size with joins of its own tokens.
"""

import argparse
import json
import random
import time
from statistics import median
from typing import Any, NamedTuple
from unittest import mock

import torch
import transformers
from tokenizers import Tokenizer

from dllm_fast import Model, Sampler, environment, ops, route
from dllm_fast.formats.tables import Table, show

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
_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean"}
SCHEMA = {
    "type": "object",
    "properties": {key: {"type": _TYPES[type(value)]} for key, value in VALUE.items()},
    "required": list(VALUE),
}


def filled_up(name: str, vocab: int) -> Any:
    base, rng = transformers.AutoTokenizer.from_pretrained(name), random.Random(0)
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
        mask_token=base.mask_token or base.all_special_tokens[-1],
        eos_token=base.eos_token or base.sep_token,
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
    host: float  # milliseconds for a placement's pass
    passes: int  # of a placement
    text: str


def timed(model: Model, placements: int, length: int, shown: str, **settings: Any) -> Cost:
    """Time a route whose examples all have the output `shown`.

    The step's one read of all the logits is left out: it is the same for every side.
    """
    examples, positions = [("a", shown)] * max(1, placements - 1), range(placements)
    settings |= {"template": "{input}\n{output}", "positions": list(positions)}
    scans, step = [], ops.unmask_step

    def watched(logits: torch.Tensor, *arguments: Any, **keywords: Any) -> torch.Tensor:
        began = time.thread_time()
        trace = step(logits, *arguments, **keywords)
        if logits.shape[1] > 1:  # the draw among the allowed tokens is the grammar's
            scans.append(time.thread_time() - began)
        return trace

    with mock.patch.object(ops, "unmask_step", watched):
        began = time.thread_time()
        result = route(model, "q", examples, gen_length=length, **settings)
        seconds = time.thread_time() - began - sum(scans)
    return Cost(1e3 * seconds / result.forward_passes, result.winner.forward_passes, result.text)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", default="answerdotai/ModernBERT-base")
    parser.add_argument("--vocab", type=int, default=126_000)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--placements", type=int, nargs="+", default=[1, 5])
    options = parser.parse_args(arguments)
    tokenizer, text = filled_up(options.tokenizer, options.vocab), json.dumps(VALUE)

    def encode(text: str) -> list[int]:
        return tokenizer.encode(text, add_special_tokens=False)

    answer = [*encode(text), *[tokenizer.eos_token_id] * 2]
    agrees, differs = (reciter(tokenizer, answer, refused) for refused in (False, True))
    left = Sampler(order="left", stop_early=True)
    sides = {
        "Free": (agrees, text, {}),
        "Free, left, stop_early": (agrees, text, {"sampler": left}),
        "Schema": (agrees, text, {"schema": SCHEMA}),
        "Schema, every proposal refused": (differs, text, {"schema": SCHEMA}),
        "Schema, no example of JSON": (agrees, "", {"schema": SCHEMA}),
    }
    rows = []
    for placements in options.placements:
        rounds = [
            [timed(x, placements, len(answer), shown, **own) for x, shown, own in sides.values()]
            for _ in range(1 + options.rounds)  # the first compiles
        ]
        assert {cost.text for costs in rounds for cost in costs} == {text}
        each = dict(zip(sides, zip(*rounds[1:], strict=True), strict=True))
        hosts = {name: median(cost.host for cost in costs) for name, costs in each.items()}
        passes = {name: costs[0].passes for name, costs in each.items()}
        for name in sides:  # each against the better of the free decodes
            more = hosts[name] - min(hosts[free] for free in sides if "Free" in free)
            ratio = passes[name] / min(passes[free] for free in sides if "Free" in free)
            figures = f"{hosts[name]:.2f}", f"{more:+.2f}", str(passes[name]), f"{ratio:.2f}"
            rows.append((name, str(placements), *figures))
    keys = sum(len(encode(f' "{key}":')) for key in VALUE)
    notes = [
        f"The keys, with their quotes and colons, are {keys} of the {len(encode(text))} tokens.",
        "Targets: at most 0.3 ms more, and with examples at most 0.55 of the passes.",
    ]
    columns = "Decode", "Placements", "Host ms a placement's pass", "More", "Passes", "Ratio"
    title = f"{environment.device_name('cpu')}, {len(tokenizer):,} tokens"
    show(Table(title, columns, rows, notes))


if __name__ == "__main__":
    torch.set_num_threads(1)  # so that this thread's clock sees all of the work
    main()
