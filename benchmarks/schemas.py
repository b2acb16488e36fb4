"""How many of some folders' JSON schemas are taken, and whether every `parsed` is valid.

Each schema is decoded by a model that draws its tokens at random, and leans toward ending its
strings. Such a model tries what no real one would. Plain jsonschema then judges each `parsed`.
"""

import argparse
import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jsonschema
import referencing
import torch

import dllm_fast
from dllm_fast.formats.tables import Table, show

MOST_CHARACTERS = 100_000
COUNTS = "Schemas", "Taken", "Answers", "Ended", "Parsed", "Invalid", "Unjudged"
_LEANINGS = {'"': 7.0, ",": 4.0, "}": 3.0, "]": 3.0, "{": 2.0, " ": -4.0, "\n": -4.0, "\t": -4.0}


def babbler() -> dllm_fast.Model:
    pocket, noise = dllm_fast.load("pocket"), torch.Generator().manual_seed(0)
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
    """Yield a name in `COUNTS` for each time that it applies, or raise if the schema is refused."""
    prompt = dllm_fast.Prompt([10], [[10]] * (answers - 1))
    result = dllm_fast.route(model, prompt, gen_length=length, schema=schema)
    yield "Taken"
    for placement in result.placements:
        yield "Answers"
        if placement.finish_reason != "length":
            yield "Ended"
        if "parsed" in placement.to_dict():
            yield from filter(None, ["Parsed", verdict(schema, placement.parsed)])


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", type=Path, nargs="+", help="each .json file is one schema")
    parser.add_argument("--answers", type=int, default=3, help="for each schema")
    parser.add_argument("--length", type=int, default=256)
    options = parser.parse_args(arguments)
    model, causes = babbler(), Counter[str]()
    counts = {folder.name: Counter[str]() for folder in options.folders}
    for folder in options.folders:
        for path in sorted(folder.rglob("*.json")):
            schema, own = json.loads(path.read_bytes()), counts[folder.name]
            if len(json.dumps(schema, ensure_ascii=False)) > MOST_CHARACTERS:
                continue
            own["Schemas"] += 1
            try:
                own.update(outcomes(model, schema, options.answers, options.length))
            except ValueError as error:
                causes[re.sub(r"^schema (at \S+ )?|(; )?got .*", "", str(error))[:70]] += 1
    counts["All"] = sum(counts.values(), Counter())
    rows = [(name, *(str(own[count]) for count in COUNTS)) for name, own in counts.items()]
    notes = [f"Refused, {count}: {cause}" for cause, count in causes.most_common(8)]
    show(Table("Schemas, and the answers under them", ("Folder", *COUNTS), rows, notes))


if __name__ == "__main__":
    main()
