"""Ways to weigh labels of different lengths, on a file of labelled texts. The query stands last."""

import argparse
import random
from collections import Counter, defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

import dllm_fast
from dllm_fast import Model, Prompt
from dllm_fast.formats.records import read_pairs
from dllm_fast.formats.tables import Table, show
from dllm_fast.models.tokens import encode


@torch.no_grad()
def designs(model: Model, prompt: Prompt, ids: Sequence[Sequence[int]]) -> dict[str, Tensor]:
    """Each label's weight under each design."""
    under = {}
    for length in {1, *map(len, ids)}:
        row = prompt.row(len(prompt.examples), length, model.mask_id)
        logits = model.forward(
            *(torch.tensor([x], device=model.device) for x in (row.ids, row.answer))
        )
        under[length] = logits[0].float().log_softmax(-1).cpu()
    own = [under[len(label)][range(len(label)), label] for label in ids]
    firsts = [label[0] for label in ids]
    return {
        "one mask, first token": under[1][0, firsts],
        "the longest label's masks, first token": under[max(under)][0, firsts],
        "own masks, mean of the tokens": torch.stack([x.mean() for x in own]),
        "own masks, all tokens": torch.stack([x.sum() for x in own]),
    }


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("data", help="a file of inputs and outputs")
    add("--model", default="answerdotai/ModernBERT-base")
    add("--rename", nargs=2, metavar=("OLD", "NEW"), default=("", ""))
    add("--seeds", type=int, nargs="+", default=[10, 11, 12], help="each draws an example a label")
    add("--per-label", type=int, default=8, help="queries, for each seed")
    options = parser.parse_args(arguments)
    model, by_label = dllm_fast.load(options.model), defaultdict(list)
    for text, label in read_pairs(options.data):
        by_label[dict([options.rename]).get(label, label)].append(text)
    labels = sorted(by_label)
    ids = [list(encode(model.tokenizer, f" {label}")) for label in labels]

    picks = defaultdict(list)  # (picked, right), by design
    for rng in map(random.Random, options.seeds):
        drawn = {label: rng.sample(by_label[label], 1 + options.per_label) for label in labels}
        examples = rng.sample([(texts.pop(), label) for label, texts in drawn.items()], len(labels))
        empty = designs(model, Prompt.from_text(model, "", examples), ids)
        for label, text in ((own, text) for own in labels for text in drawn[own]):
            weights = designs(model, Prompt.from_text(model, text, examples), ids)
            weights |= {
                f"{name}, less an empty query": w - empty[name] for name, w in weights.items()
            }
            for name, weight in weights.items():
                picks[name].append((labels[weight.argmax()], label))

    rows = []
    for name, pairs in picks.items():
        counts, right = Counter(picked for picked, _ in pairs), sum(a == b for a, b in pairs)
        rows.append((name, f"{right / len(pairs):.0%}", *(str(counts[label]) for label in labels)))
    heads = (f"{label} ({len(own)})" for label, own in zip(labels, ids, strict=True))
    title = f"{len(pairs)} queries, as many of each label; how often each is picked (its tokens)"
    show(
        Table(
            title,
            ("Design", "Accuracy", *heads),
            rows,
            ["choices= takes own masks, the mean of the tokens, less an empty query."],
        )
    )


if __name__ == "__main__":
    main()
