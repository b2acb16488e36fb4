"""Steps on a backend: plain, checked against the oracle, and with random arguments."""

import pytest
import torch

from dllm_fast import ops
from tests.ops.oracle import noise, oracle_step

orders = pytest.mark.parametrize("order", ["confidence", "margin", "entropy"])


def bit_tolerance(backend):
    """Our kernels promise the same bits in any batch and at any alignment. torch on a GPU picks
    its order of summation by both, so there the reference promises only float32's rounding."""
    return 2e-6 if (backend.name, backend.device) == ("torch", "cuda") else 0


def run(backend, logits, when=None, k=1, now=0, **settings):
    """The tokens, -7 where none was committed, the unmask steps and the trace, on the CPU."""

    def moved(x):
        return x.to(backend.device) if isinstance(x, torch.Tensor) else x

    tokens = torch.full(logits.shape[:2], -7, device=backend.device)
    when = torch.full_like(tokens, -1) if when is None else moved(when).clone()
    settings = {name: moved(value) for name, value in settings.items()}
    arguments = moved(logits), tokens, when, moved(k), moved(now)
    trace = ops.unmask_step(*arguments, backend=backend.name, **settings)
    return tokens.cpu(), when.cpu(), trace.cpu()


def foresee(logits, when=None, k=1, now=0, **settings):
    """What `run` should return, by the oracle."""
    blank = torch.full(logits.shape[:2], -7)
    when = torch.full_like(blank, -1) if when is None else when
    return oracle_step(logits, blank, when, k, now, **settings)


def step(backend, *arguments, wanted=None, **settings):
    """Take a step, check it against the oracle, and return the tokens and unmask steps.

    The oracle costs more than a step, so backends that take the same one may share `wanted`.
    """
    wanted = wanted or foresee(*arguments, **settings)
    tokens, when, trace = run(backend, *arguments, **settings)
    assert when.tolist() == wanted[1].tolist()
    assert tokens.tolist() == wanted[0].tolist()
    torch.testing.assert_close(trace.double(), wanted[2], rtol=1e-5, atol=0)
    return tokens, when


def one_or_each(rng, batch, values):
    """One of `values` for the whole batch, or a tensor with one for each row."""
    return rng.choice([rng.choice(values), torch.tensor(rng.choices(values, k=batch))])


def random_case(rng, most_rows=3, most_positions=9, vocabs=(11, 300, 1025, 4100)):
    """Logits, and the arguments of `step` that every kind of step takes."""
    batch, length = rng.randint(1, most_rows), rng.randint(1, most_positions)
    vocab = rng.choice(vocabs)
    logits = rng.choice([1, 3, 5]) * noise(rng.getrandbits(32), batch, length, vocab)
    mask_id, *ids = rng.sample(range(vocab), rng.choice([1, 2, 3, 4, 4, 5, 9]))
    for token in (mask_id, *ids):  # often on top, so that the rule has work to do
        logits[..., token] += logits.amax(-1) * noise(token, batch, length).abs()
    cut = rng.randint(0, len(ids))
    return logits, dict(
        when=torch.tensor([rng.choices([-1, -1, 2], k=length) for _ in range(batch)]),
        k=rng.choice([rng.randint(0, 4), torch.tensor(rng.choices(range(12), k=batch))]),
        now=rng.choice([3, torch.tensor(rng.choices(range(3, 99), k=batch))]),
        block_length=rng.choice([None, None, 1, 4, 5000]),
        threshold=rng.choice([None, None, one_or_each(rng, batch, [0.3, 0.9])]),
        mask_id=rng.choice([None, mask_id, mask_id]),
        banned=ids[:cut],
        deferred=ids[cut:],
    )
