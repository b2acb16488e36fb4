"""How many real JSON schemas are taken, and whether every `parsed` is valid.

Each schema is decoded by a model that draws its tokens at random, and leans toward ending its
strings. Such a model tries what no real one would. Plain jsonschema then judges each `parsed`.
"""

import contextlib
import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jsonschema
import referencing
import torch

import dllm_fast
from benchmarks.figures import Figure

MOST_CHARACTERS = 100_000
_LEANINGS = {'"': 7.0, ",": 4.0, "}": 3.0, "]": 3.0, "{": 2.0, " ": -4.0, "\n": -4.0, "\t": -4.0}


def babbler() -> dllm_fast.Model:
    pocket, noise = dllm_fast.load("pocket", "cpu"), torch.Generator().manual_seed(0)
    texts = [pocket.tokenizer.decode([i]) for i in range(len(pocket.tokenizer))]
    leanings = torch.tensor([_LEANINGS.get(x, 0 if x.isascii() else -4.0) for x in texts])

    def forward(_: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        uniform = torch.rand(len(positions), 1, len(texts), generator=noise)
        return (leanings - (-uniform.log()).log()).expand(-1, positions.shape[1], -1)

    facts = {name: getattr(pocket, name) for name in ("mask_id", "tokenizer", "eos_ids")}
    return dllm_fast.Model(forward=forward, **facts)


def verdict(schema: Any, value: Any) -> str | None:
    """Return "Invalid" if jsonschema rejects the value, or "Unjudged" if it can't tell."""
    draft = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    formats = jsonschema.FormatChecker(["date", "email", "ipv4", "ipv6", "uuid"])
    validator = draft(schema, registry=referencing.Registry(), format_checker=formats)
    try:
        return None if validator.is_valid(value) else "Invalid"
    except Exception:  # such as for a pattern in JavaScript's syntax
        return "Unjudged"


def outcomes(model: dllm_fast.Model, schema: Any, answers: int, length: int) -> Iterator[str]:
    """Yield the name of each thing that is counted, or raise if the schema is refused."""
    prompt = dllm_fast.Prompt([10], [[10]] * (answers - 1))
    result = dllm_fast.route(model, prompt, gen_length=length, schema=schema)
    yield "Taken"
    for placement in result.placements:
        if placement.finish_reason != "length":
            yield "Ended"
        if "parsed" in placement.to_dict():
            yield from filter(None, ["Parsed", verdict(schema, placement.parsed)])


def measure(device: str, data: Path, answers: int = 2, length: int = 192) -> Iterator[Figure]:
    """Each folder in `data/schemas` is one source, and each of its JSON files is one schema."""
    model, total = babbler(), Counter[str]()
    for folder in sorted((data / "schemas").iterdir()):
        counts = Counter[str]()
        for path in sorted(folder.rglob("*.json")):
            schema = json.loads(path.read_bytes())
            if len(json.dumps(schema, ensure_ascii=False)) <= MOST_CHARACTERS:
                counts["Schemas"] += 1
                with contextlib.suppress(ValueError):  # the schema is refused
                    counts.update(outcomes(model, schema, answers, length))
        yield Figure(
            f"{folder.name}, taken", counts["Taken"], baseline=f"{counts['Schemas']} schemas"
        )
        total += counts
    share = 100 * total["Taken"] / total["Schemas"]
    yield Figure("all sources, taken", share, "%", f"{total['Schemas']} schemas", at_least=95)
    baseline = "{Parsed} parsed, of {Ended} that ended; {Unjudged} unjudged".format_map(total)
    yield Figure("invalid answers with `parsed`", total["Invalid"], "", baseline, at_most=0)
