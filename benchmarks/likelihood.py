"""A question's four candidates, against the official method written plainly. Weights are random.

The model is that of `benchmarks.caches`. Only our side also finds the greedy flags.
"""

import argparse
from functools import partial

import torch
import torch.nn.functional as F

from benchmarks.caches import EIGHTH
from benchmarks.measure import medians, peak_bytes
from benchmarks.plain import FullForward
from benchmarks.shapes import LLADA_8B, TASKS, TOY, plain_twin, random_model, random_prompt
from dllm_fast import Model, Prompt, environment
from dllm_fast.engine.core import complete
from dllm_fast.formats.tables import Table, show
from dllm_fast.routing.estimators import Candidate, Estimator, likelihoods

_BATCH = 8  # rows in each of the official method's passes


@torch.no_grad()
def plain_bound(
    net: FullForward, model: Model, context: list[int], answer: list[int], samples: int
) -> float:
    """A whole pass with full logits for each sample, whose count of masks is evenly spread."""
    length, total = len(answer), 0.0
    row = torch.tensor([*context, *answer], device=model.device)
    counts = (torch.randint(length, ()) + torch.arange(samples) * length // samples) % length + 1
    for count in counts.to(row.device).split(_BATCH):
        ranks = torch.rand(len(count), length, device=row.device).argsort(1)
        masked = F.pad(ranks < count[:, None], (len(context), 0))
        logits = net(row.masked_fill(masked, model.mask_id))[masked]
        losses = F.cross_entropy(logits.float(), row.expand_as(masked)[masked], reduction="none")
        total -= float((losses * length / count.repeat_interleave(count)).sum())
    return total / samples


def ours(model: Model, context: list[int], answers: list[list[int]], samples: int) -> float:
    """Returns how many rows it took."""
    candidates = [Candidate(Prompt(context), 0, tuple(answer)) for answer in answers]
    estimator = Estimator("bound", samples, greedy=True)
    return sum(complete(model, likelihoods(candidates, estimator, model)).passes)


def _answers(*lengths: int) -> list[list[int]]:
    """They share no token, so the only row that they share is the one with all masked."""
    return [[*range(100 * i, 100 * i + length)] for i, length in enumerate(lengths)]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--toy", action="store_true", help="every row, tiny")
    options = parser.parse_args(arguments)
    device, on_cpu = options.device, options.device == "cpu"
    shape = TOY if options.toy else EIGHTH if on_cpu else LLADA_8B
    model = random_model(shape, device, torch.float32 if on_cpu else torch.bfloat16)
    net = plain_twin(model.forward)
    long, short = (
        list(random_prompt(TASKS["toy" if options.toy else task][0], 5, shots=0).query)
        for task in ("gsm8k", "sudoku")
    )

    def official(context: list[int], answers: list[list[int]], samples: int) -> list[float]:
        return [plain_bound(net, model, context, answer, samples) for answer in answers]

    rows = []
    for context, samples, rounds, cases in (
        (long, 1, 5, [(1, 1, 1, 1)]),
        (short, 1, 9, [(1, 1, 1, 1)]),
        (short, 128, 1, [(5, 5, 5, 5), (2, 3, 4, 5)]),  # the official's time is the same for both
    ):
        works = {str(x): partial(ours, model, context, _answers(*x), 128) for x in cases}
        counts = {name: work() for name, work in works.items()}
        works["official"] = partial(official, context, _answers(*cases[0]), samples)
        seconds = medians(works, device, rounds, warm=samples == 1)
        for name, count in counts.items():
            ratio = f"{seconds['official'] / seconds[name]:.1f}x"
            rows.append((name, str(len(context)), str(4 * samples), f"{count:.0f}", ratio))
    few, many = (
        peak_bytes(partial(ours, model, short, _answers(20), samples), device)
        for samples in (16, 64)
    )
    heads = "Candidates' tokens", "Context", "Official rows", "Our rows", "As fast"
    notes = ["The target is 4x.", f"Peak memory at 64 samples is {many / few:.2f}x that at 16."]
    show(Table(environment.device_name(device), heads, rows, notes))


if __name__ == "__main__":
    main()
