"""Cached decoding and routing, against exact and plain static decodes. The weights are random.

On a CPU it runs a LLaDA an eighth as wide as the real one; on a GPU, the real shape.
"""

import argparse
import dataclasses
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from benchmarks.measure import Work, medians
from benchmarks.plain import plain_cached_decode, plain_decode
from benchmarks.shapes import LLADA_8B, TASKS, TOY, plain_twin, random_model, random_prompt
from dllm_fast import Model, Prompt, Sampler, decode, environment, route
from dllm_fast.decoding.pool import Entry
from dllm_fast.decoding.schedule import commit_counts
from dllm_fast.engine.passes import Runner
from dllm_fast.formats.tables import Table, show
from dllm_fast.models.forward.flat import Line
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


class Result(NamedTuple):
    work: str
    against: str
    ratio: float  # of the times, unless `against` says otherwise
    target: str = ""


def prompt_of(case: Case) -> Prompt:
    ids = random_prompt(case.tokens, case.length, shots=0).query
    return Prompt(ids[: case.query], [ids[case.query + k :: 4] for k in range(4)])


def _ours(model: Model, case: Case) -> dict[str, Work]:
    """Static decodes skip the scoring pass, as their users would."""
    prompt, size = prompt_of(case), dict(gen_length=case.length, steps=case.steps)
    exact = Sampler(block_length=case.block)
    cached = dataclasses.replace(exact, cache=case.cache)
    return {
        "exact static": partial(decode, model, prompt, sampler=exact, score=None, **size),
        "cached static": partial(decode, model, prompt, sampler=cached, score=None, **size),
        "exact route": partial(route, model, prompt, sampler=exact, **size),
        "cached route": partial(route, model, prompt, sampler=cached, **size),
    }


def _plain(model: Model, case: Case) -> dict[str, Work]:
    row = prompt_of(case).row(4, case.length, model.mask_id)
    counts = commit_counts(model.family, case.length, case.steps, case.block)
    work = plain_twin(model.forward), row, counts, model.device
    return {
        "plain static": partial(plain_decode, *work),
        "plain dual-cache static": partial(plain_cached_decode, *work, "block", case.block),
    }


def time_case(model: Model, case: Case, wanted: list[str], rounds: int) -> dict[str, float]:
    works, device = _ours(model, case) | _plain(model, case), model.device
    if device == "cpu":  # one pass warms a CPU, and whole decodes are long there
        decode(model, prompt_of(case), gen_length=case.length, steps=1)
    return medians({name: works[name] for name in wanted}, device, rounds, warm=device != "cpu")


def _ratio(
    seconds: dict[str, float], label: str, work: str, against: str, goal: str = ""
) -> Result:
    return Result(f"{work}, {label}", against, seconds[work] / seconds[against], goal)


def on_cpu(shape: Shape, long: Case, short: Case, rounds: int) -> list[Result]:
    model = random_model(shape, "cpu", torch.float32)
    names = ["exact static", "cached static", "plain dual-cache static"]
    ratio = partial(
        _ratio, time_case(model, long, names, 2 * rounds + 1), f"block, {long.steps} steps"
    )
    found = [
        ratio("cached static", "exact static", "at most 0.143"),
        ratio("cached static", "plain dual-cache static"),
    ]
    longer = long._replace(steps=long.length)
    seconds = time_case(
        model, longer, ["exact static", "cached route", "plain static", names[-1]], rounds
    )
    ratio = partial(_ratio, seconds, f"block, {longer.steps} steps")
    found += [
        ratio("cached route", "exact static", "at most 0.5"),
        ratio("cached route", names[-1]),
        ratio("cached route", "plain static"),
    ]
    seconds = time_case(model, short, ["exact static", "cached route", "exact route"], 3 * rounds)
    ratio = partial(_ratio, seconds, f"examples, {short.tokens} tokens")
    return [
        *found,
        ratio("cached route", "exact static", "at most 1.6"),
        ratio("exact route", "exact static"),
    ]


def nested(shape: Shape, case: Case, rounds: int) -> list[Result]:
    """Every ratio is from one run. The plain decode is float32, whatever it is set against."""
    model, rounded = (random_model(shape, "cpu", torch.float32, kind) for kind in (None, "w8a8"))
    nesting, plain = case._replace(cache="nested"), "plain dual-cache static, float32"
    by_nested, by_block = _ours(model, nesting), _ours(model, case._replace(cache="block"))
    works = {
        "nested route, float32": by_nested["cached route"],
        "block route, float32": by_block["cached route"],
        plain: _plain(model, case)["plain dual-cache static"],
        "nested route, w8a8": _ours(rounded, nesting)["cached route"],
        "nested static, float32": by_nested["cached static"],
        "block static, float32": by_block["cached static"],
        "exact static, float32": by_block["exact static"],
    }
    seconds = medians(works, "cpu", rounds, warm=False)
    routed, block, _, eight_bits, static, block_static, exact = seconds
    ratio = partial(_ratio, seconds, f"{case.steps} steps")
    return [
        Result(plain, "a second", seconds[plain]),
        ratio(routed, block, "at most 0.65"),
        ratio(routed, plain, "at most 1.3"),
        ratio(eight_bits, plain, "at most 1"),
        *(ratio(name, plain) for name in (block, static, block_static, exact)),
        ratio(routed, static),
        ratio(routed, exact),
        ratio(block_static, exact),
    ]


def window_pass(runner: Runner, case: Case, rows: int) -> Work:
    """The forward of one block's window for `rows` placements, as the engine runs it."""
    ids, block = np.zeros(case.tokens, np.int64), range(case.block)
    leases = runner.lease(rows, case.tokens, 6 * case.tokens) or []
    for window in (None, block):
        entries = [Entry((Line(ids, np.array(block), window, at),), None) for at in leases]
        runner.run(entries)
    return partial(runner.run, entries)


def on_gpu(shape: Shape, case: Case, device: str, rounds: int) -> list[Result]:
    model = random_model(shape, device, torch.bfloat16)
    net, runner = model.forward, Runner(model)
    passes = {rows: window_pass(runner, case, rows) for rows in (1, 5)}
    source = torch.ones(2**28 if device == "cuda" else 2**16, device=device)
    seconds = medians(
        {"one": passes[1], "five": passes[5], "read": source.sum}, device, 10 * rounds
    )
    weights = sum(x.nbytes for x in net.parameters()) - net.embedding.weight.nbytes
    read = weights + 5 * shape.layers * 2 * shape.kv_width * case.tokens * 2
    bandwidth, five = source.nbytes / seconds["read"], "window pass of five placements"
    return [
        Result(five, "a millisecond", 1e3 * seconds["five"]),
        Result(five, "one placement", seconds["five"] / seconds["one"], "at most 1.25"),
        Result(
            five, "bytes over the bandwidth", read / seconds["five"] / bandwidth, "at least 0.7"
        ),
    ]


def measure(
    device: str,
    toy: bool = False,
    rounds: int = 1,
    vocab: int | None = None,
    only_nested: bool = False,
) -> list[Result]:
    if toy:
        case = Case(40, 8, 4, 4, "block")
        short = case._replace(cache="examples")
        return [*on_cpu(TOY, case, short, 1), *nested(TOY, case, 1), *on_gpu(TOY, case, device, 1)]
    if device != "cpu":
        return on_gpu(LLADA_8B, Case(*TASKS["gsm8k"], 80, 32, "block"), device, 3 * rounds)
    shape = dataclasses.replace(EIGHTH, vocab=vocab or EIGHTH.vocab)
    long, short = (
        Case(*TASKS["gsm8k"], 128, 32, "block"),
        Case(*TASKS["sudoku"], 24, 24, "examples"),
    )
    return nested(shape, long, rounds) if only_nested else on_cpu(shape, long, short, rounds)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--vocab", type=int, help=f"on a CPU; by default {EIGHTH.vocab}")
    parser.add_argument("--toy", action="store_true", help="every row, tiny")
    parser.add_argument("--nested", action="store_true", help="on a CPU, the nested cache's rows")
    options = parser.parse_args(arguments)
    found = measure(options.device, options.toy, options.rounds, options.vocab, options.nested)
    rows = [(r.work, r.against, f"{r.ratio:.3f}", r.target) for r in found]
    show(
        Table(environment.device_name(options.device), ("Work", "Against", "Ratio", "Target"), rows)
    )


if __name__ == "__main__":
    main()
