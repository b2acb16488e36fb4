"""`fast` on a long answer, against Fast-dLLM's method written plainly, on a CPU.

The model is a LLaDA an eighth as wide as the real one, with random weights.
"""

import argparse
import dataclasses
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from benchmarks.measure import Work, medians
from benchmarks.plain import plain_cached_decode
from benchmarks.shapes import LLADA_8B, TASKS, TOY, plain_twin, random_model, random_prompt
from dllm_fast import Prompt, Sampler, decode, environment, route
from dllm_fast.decoding.schedule import commit_counts
from dllm_fast.formats.tables import Table, show
from dllm_fast.models.forward.transformer import Shape

EIGHTH = dataclasses.replace(
    LLADA_8B, width=512, layers=4, heads=4, kv_heads=4, mlp=1536, vocab=LLADA_8B.vocab // 8
)


class Case(NamedTuple):
    tokens: int
    length: int
    steps: int
    block: int
    cache: str
    query: int = 26  # tokens. At 250 and G = 24, each example is then a query and its answer.


def prompt_of(case: Case, shots: int = 4) -> Prompt:
    ids = random_prompt(case.tokens, case.length, shots=0).query
    return Prompt(ids[: case.query], [ids[case.query + k :: shots] for k in range(shots)])


def measure(shape: Shape, case: Case, rounds: int) -> Table:
    """Static decodes skip the scoring pass, as their users would. All follow one fixed schedule."""
    model, prompt = random_model(shape, "cpu", torch.float32), prompt_of(case)
    size = dict(gen_length=case.length, steps=case.steps)
    static = partial(decode, model, prompt, score=None, **size)
    routed = partial(route, model, prompt, **size)
    blocks = Sampler(block_length=case.block)

    def anew(call: Callable[..., object]) -> None:
        model.forward.shared_prompts.trim(0)
        call(fast=True, sampler=blocks)

    row = prompt.row(4, case.length, model.mask_id)
    counts = commit_counts(model.family, case.length, case.steps, case.block)
    plain = plain_twin(model.forward), row, counts, "cpu", "block", case.block
    works: dict[tuple[str, str], Work] = {
        ("the plain dual cache", "one"): partial(plain_cached_decode, *plain),
        ("block cache", "one"): partial(static, sampler=dataclasses.replace(blocks, cache="block")),
        ("fast, prefilled anew", "one"): partial(anew, static),
        ("fast, prefilled anew", "five"): partial(anew, routed),
        ("fast", "one"): partial(static, fast=True, sampler=blocks),
        ("fast", "five"): partial(routed, fast=True, sampler=blocks),
        ("fast", "five, none dropped"): partial(
            routed, fast=True, sampler=blocks, search="exhaustive"
        ),
    }
    routed(steps=1)  # one pass warms a CPU, and whole decodes are long there
    seconds = medians(works, "cpu", rounds, warm=False)
    baseline = next(iter(seconds.values()))
    rows = [
        (setting, placements, f"{span / baseline:.2f}", f"{span / seconds[setting, 'one']:.2f}")
        for (setting, placements), span in seconds.items()
    ]
    columns = "Setting", "Placements", "Over the plain dual cache", "Over one with that setting"
    notes = [f"The plain dual cache takes {baseline:.3g} s."]
    return Table(environment.device_name("cpu"), columns, rows, notes)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--toy", action="store_true", help="every row, tiny")
    options = parser.parse_args(arguments)
    case = Case(40, 8, 4, 4, "nested") if options.toy else Case(*TASKS["gsm8k"], 128, 32, "nested")
    show(measure(TOY if options.toy else EIGHTH, case, options.rounds))


if __name__ == "__main__":
    main()
