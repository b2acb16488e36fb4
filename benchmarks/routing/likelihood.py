"""A question's four candidates, against the official method written plainly. Weights are random.

Only our side also finds the greedy flags.
"""

from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F

from benchmarks.figures import Figure, speedup
from benchmarks.measure import medians
from benchmarks.plain import FullForward
from benchmarks.shapes import SHAPES, fastest_dtype, plain_twin, random_model, random_prompt
from dllm_fast import Model, Prompt
from dllm_fast.engine.core import complete
from dllm_fast.routing.estimators import Candidate, Estimator, likelihoods

_BATCH = 8  # rows in each of the official method's passes


@torch.no_grad()
def plain_bound(
    net: FullForward, model: Model, context: list[int], answer: list[int], samples: int
) -> float:
    """Run a whole pass with full logits for each sample. Their counts of masks are spread."""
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
    """Weigh the answers, and return how many rows that took."""
    candidates = [Candidate(Prompt(context), 0, tuple(answer)) for answer in answers]
    estimator = Estimator("bound", samples, greedy=True)
    return sum(complete(model, likelihoods(candidates, estimator, model)).passes)


def _answers(*lengths: int) -> list[list[int]]:
    """They share no token, so the only row that they share is the one with all masked."""
    return [[*range(100 * i, 100 * i + length)] for i, length in enumerate(lengths)]


def measure(device: str, shape: str = "llada-eighth", tokens: int = 250) -> Iterator[Figure]:
    model = random_model(SHAPES[shape], device, fastest_dtype(device))
    net, context = plain_twin(model.forward), list(random_prompt(tokens, 5, shots=0).query)

    def official(answers: list[list[int]], samples: int) -> list[float]:
        return [plain_bound(net, model, context, answer, samples) for answer in answers]

    for length, samples, rounds in ((1, 1, 9), (5, 128, 1)):
        answers = _answers(*[length] * 4)
        own = partial(ours, model, context, answers, 128)
        works = {
            f"four candidates of length {length}, in {own():.0f} rows": own,
            f"the official method, in {4 * samples} rows": partial(official, answers, samples),
        }
        yield speedup(medians(works, device, rounds, warm=samples == 1), *works, at_least=4)
