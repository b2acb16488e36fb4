"""`route_many` against a loop over `route`, and, at labelling, against a padded batch."""

import argparse
import mmap
import random
from collections.abc import Iterator
from functools import partial
from pathlib import Path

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


def resident(queries: int, warm: int = 200) -> tuple[float, float]:
    """MB after `warm` queries of varied lengths, and the most after that."""
    model, draw, sizes = dllm_fast.load("pocket", "cpu"), random.Random(0), []
    samplers = [dllm_fast.Sampler(cache=x, block_length=4) for x in (None, "examples", "block")]

    def query() -> dict:
        ids, *examples = ([7] * draw.randint(4, 60) for _ in range(draw.randint(1, 4)))
        settings = dict(gen_length=draw.randint(4, 12), steps=3, sampler=draw.choice(samplers))
        return {"input": Prompt(ids, examples), "settings": settings}

    for result in route_many(model, (query() for _ in range(queries))):
        if isinstance(result, Exception):
            raise result
        sizes.append(int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE / 1e6)
    return sizes[warm - 1], max(sizes[warm:])


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--queries", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--labeller", default="answerdotai/ModernBERT-base", help="a ModernBERT")
    parser.add_argument("--resident", type=int, metavar="QUERIES", help="watch memory instead")
    options = parser.parse_args(arguments)
    if options.resident:
        print("{:.0f} MB after 200 queries, and at most {:.0f}".format(*resident(options.resident)))
        return
    sizes = options.queries, options.rounds
    found = [*on_pocket(*sizes), labelling(options.labeller, *sizes)]
    rows = [(work, against, f"{ratio:.2f}") for work, against, ratio in found]
    show(Table(environment.device_name("cpu"), ("Work", "Against", "Times as fast"), rows))


if __name__ == "__main__":
    main()
