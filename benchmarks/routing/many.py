"""`route_many` against a loop over `route`, and, at labelling, against a padded batch."""

from collections.abc import Iterator
from typing import Any

import torch
import transformers

import dllm_fast
from benchmarks.figures import Figure, speedup
from benchmarks.measure import finished, medians
from benchmarks.shapes import MODERNBERT
from dllm_fast import Model, Prompt, route, route_many
from dllm_fast.evaluation.selection import select
from dllm_fast.tasks import get_task


def _ciphers(
    model: Model, name: str, shots: int, queries: int, rounds: int, **options: Any
) -> Figure:
    task = get_task("cipher")
    chosen = select(task, shots=shots, limit=queries)
    texts = [query.input for query in chosen.queries]
    options |= dict(examples=chosen.examples, template=task.template, instruction=task.instruction)
    works = {
        f"pocket, {name}": lambda: finished(route_many(model, texts, **options)),
        "a loop over route": lambda: [route(model, text, **options) for text in texts],
    }
    return speedup(medians(works, model.device, rounds), *works)


@torch.no_grad()
def _labelling(device: str, queries: int, rounds: int) -> Figure:
    """The baseline runs its head on the masked position alone."""
    model = dllm_fast.load(MODERNBERT, device)
    net = transformers.AutoModelForMaskedLM.from_pretrained(MODERNBERT).to(device)
    examples = [("A joy.", "positive"), ("Dull and long.", "negative")]
    labels = [label for _, label in examples]
    texts = ["It was " + "very " * (n % 8) + ("good." if n % 3 else "bad.") for n in range(queries)]
    ids = [model.tokenizer.encode(f" {label}", add_special_tokens=False)[0] for label in labels]

    def padded() -> list[str]:
        prompts = (Prompt.from_text(model, text, examples) for text in texts)
        rows = [prompt.row(2, 1, model.mask_id).ids for prompt in prompts]
        batch = model.tokenizer.pad({"input_ids": rows}, return_tensors="pt").to(device)
        hidden = net.model(**batch).last_hidden_state[batch["input_ids"] == model.mask_id]
        return [labels[i] for i in net.decoder(net.head(hidden))[:, ids].argmax(-1).tolist()]

    def ours() -> list[str]:
        results = route_many(model, texts, examples, choices=labels, positions=[-1])
        return [result.text for result in finished(results)]

    if padded() != ours():
        raise RuntimeError("route_many and the padded batch give different labels")
    works = {"ModernBERT-base, two labels": ours, "a padded batch in transformers": padded}
    return speedup(medians(works, device, rounds, warm=False), *works)


def measure(
    device: str, queries: int = 24, rounds: int = 3, gen_length: int = 12
) -> Iterator[Figure]:
    model = dllm_fast.load("pocket", device)
    for name, shots, options in (
        ("1 shot, one placement", 1, dict(positions=[-1])),
        ("4 shots, routed with fast", 4, dict(fast=True)),
        ("4 shots, routed exactly", 4, {}),
    ):
        yield _ciphers(model, name, shots, queries, rounds, gen_length=gen_length, **options)
    yield _labelling(device, queries, rounds)
