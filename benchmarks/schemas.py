"""How many of a folder's JSON schemas are taken, and whether every `parsed` is valid.

Each schema is decoded by a model that draws its tokens at random, and leans toward ending its
strings. Such a model tries what no real one would. Plain jsonschema then judges each `parsed`.
"""

import argparse
import json
import re
import time
from collections import Counter
from pathlib import Path
from statistics import median
from typing import Any

import jsonschema
import referencing
import torch

import dllm_fast
from dllm_fast.formats.tables import Table, show

MOST_CHARACTERS = 100_000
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


def is_valid(schema: Any, value: Any) -> bool | None:
    """Return jsonschema's verdict, or None if it can't read the schema."""
    draft = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    formats = jsonschema.FormatChecker(["date", "email", "ipv4", "ipv6", "uuid"])
    try:
        return draft(schema, registry=referencing.Registry(), format_checker=formats).is_valid(value)
    except Exception:  # such as a pattern in JavaScript's syntax
        return None


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="each .json file under it is one schema")
    parser.add_argument("--answers", type=int, default=2, help="for each schema")
    parser.add_argument("--length", type=int, default=256)
    options = parser.parse_args(arguments)
    model, counts, causes, seconds = babbler(), Counter[str](), Counter[str](), []
    prompt = dllm_fast.Prompt([10], [[10]] * (options.answers - 1))
    for path in sorted(options.folder.rglob("*.json")):
        schema = json.loads(path.read_bytes())
        if len(json.dumps(schema, ensure_ascii=False)) > MOST_CHARACTERS:
            continue
        counts["Schemas within the size limit"] += 1
        try:
            began = time.thread_time()
            dllm_fast.route(model, prompt, gen_length=1, schema=schema)
            seconds.append(time.thread_time() - began)
            result = dllm_fast.route(model, prompt, gen_length=options.length, schema=schema)
        except ValueError as error:
            causes[re.sub(r"^schema (at \S+ )?|(; )?got .*", "", str(error))[:70]] += 1
            continue
        counts["Taken"] += 1
        for placement in result.placements:
            counts["Answers"] += 1
            counts["Answers that ended"] += placement.finish_reason != "length"
            if "parsed" in placement.to_dict():
                verdict = is_valid(schema, placement.parsed)
                counts["Answers with parsed"] += 1
                counts["Of those, invalid by jsonschema"] += verdict is False
                counts["Of those, beyond jsonschema"] += verdict is None
                if verdict is False:
                    print(f"{path}: {placement.text!r:.200}")
    notes = [f"Refused, {count}: {cause}" for cause, count in causes.most_common(8)]
    notes.append(f"To compile: {median(seconds):.3f} s at the median, and {max(seconds):.2f} at most.")
    rows = [(name, str(count)) for name, count in counts.items()]
    show(Table(str(options.folder), ("Measure", "Count"), rows, notes))


if __name__ == "__main__":
    main()
