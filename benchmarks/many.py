"""`route_many` against a loop over `route`, and, at labelling, against a padded batch."""

import argparse
from collections.abc import Iterator
from functools import partial

import torch
import transformers

import dllm_fast
from benchmarks.measure import medians
from dllm_fast import Prompt, environment, route, route_many
from dllm_fast.evaluation.selection import select
from dllm_fast.formats.tables import Table, show
from dllm_fast.tasks import get_task


def on_pocket(queries: int, rounds: int) -> Iterator[tuple[str, str, float]]:
    model, task = dllm_fast.load("pocket", "cpu"), get_task("cipher")
    own = {name: getattr(task, name) for name in ("template", "instruction", "gen_length")}
    cached = dllm_fast.Sampler(cache="examples")
    for name, shots, others in (
        ("1 shot, one placement", 1, dict(positions=[-1])),
        ("4 shots, one placement, examples cache", 4, dict(positions=[-1], sampler=cached)),
        ("4 shots, five placements", 4, {}),
    ):
        chosen = select(task, shots=shots, limit=queries)
        texts, options = [q.input for q in chosen.queries], own | others
        options["examples"] = chosen.examples

        def loop(texts: list[str] = texts, options: dict = options) -> object:
            return [route(model, text, **options) for text in texts]

        many = partial(
            lambda texts, options: list(route_many(model, texts, **options)), texts, options
        )
        seconds = medians({"loop": loop, "many": many}, "cpu", rounds)
        yield f"pocket, cipher, {name}", "a loop over route()", seconds["loop"] / seconds["many"]


@torch.no_grad()
def labelling(name: str, queries: int, rounds: int) -> tuple[str, str, float]:
    """The baseline runs its head on the masked position alone."""
    model, net = (
        dllm_fast.load(name, "cpu"),
        transformers.AutoModelForMaskedLM.from_pretrained(name),
    )
    examples, labels = (
        [("A joy.", "positive"), ("Dull and long.", "negative")],
        ["positive", "negative"],
    )
    texts = ["It was " + "very " * (n % 8) + ("good." if n % 3 else "bad.") for n in range(queries)]
    ids = [model.tokenizer.encode(f" {label}", add_special_tokens=False)[0] for label in labels]

    def padded() -> list[str]:
        rows = [
            Prompt.from_text(model, text, examples).row(2, 1, model.mask_id).ids for text in texts
        ]
        batch = model.tokenizer.pad({"input_ids": rows}, return_tensors="pt")
        hidden = net.model(**batch).last_hidden_state[batch["input_ids"] == model.mask_id]
        return [labels[i] for i in net.decoder(net.head(hidden))[:, ids].argmax(-1)]

    def ours() -> list[str]:
        return [r.text for r in route_many(model, texts, examples, choices=labels, positions=[-1])]

    if padded() != ours():
        raise SystemExit("route_many and the padded batch give different labels")
    seconds = medians({"padded": padded, "ours": ours}, "cpu", rounds, warm=False)
    return (
        f"{name}, two labels, one placement",
        "a padded batch",
        seconds["padded"] / seconds["ours"],
    )


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--queries", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args(arguments)
    sizes = options.queries, options.rounds
    found = [*on_pocket(*sizes), labelling("answerdotai/ModernBERT-base", *sizes)]
    rows = [(work, against, f"{ratio:.2f}") for work, against, ratio in found]
    notes = ["Targets: 2 on the pocket model's short prompts, and 1 at labelling."]
    show(Table(environment.device_name("cpu"), ("Work", "Against", "Times as fast"), rows, notes))


if __name__ == "__main__":
    main()
