import math

import pytest
import torch

from dllm_fast import ops
from dllm_fast.ops.backends import get_backend
from dllm_fast.ops.step import DTYPES
from tests.ops.oracle import noise
from tests.ops.steps import bit_tolerance


def random_ids(vocab, *shape):
    return torch.randint(vocab, shape, generator=torch.Generator().manual_seed(vocab))


def run(backend, logits, tokens):
    return ops.log_probability(logits.to(backend.device), tokens.to(backend.device), backend.name)


def check(backend, logits, tokens):
    ours, exact = run(backend, logits, tokens), logits.double().log_softmax(-1)
    assert (ours.dtype, ours.shape) == (torch.float32, tokens.shape)
    exact = exact.gather(-1, tokens if tokens.ndim == logits.ndim else tokens[..., None])
    torch.testing.assert_close(ours.cpu().double(), exact.view(tokens.shape), rtol=1e-5, atol=0)


@pytest.mark.parametrize(
    ("dtype", "vocab"), [*zip(DTYPES, (4097, 126464, 9), strict=True)], ids=str
)
def test_likely_and_unlikely_tokens_match_float64(backend, dtype, vocab):
    logits = (noise(0, 2, vocab) * torch.tensor([[0.01], [3]])).to(dtype)
    tokens = random_ids(vocab, 2, 150)  # more than a block of threads takes
    tokens[:, 0], tokens[:, 1], tokens[:, 2] = logits.argmax(-1), 0, vocab - 1
    check(backend, logits, tokens)


def test_a_probability_that_rounds_to_1_keeps_its_digits(backend):
    leads = torch.tensor([15.0, 30, 50, 70])
    logits = torch.zeros(4, 5001, dtype=torch.bfloat16)
    logits[:, 4321] = leads
    exact = -torch.log1p(5000 * (-leads.double()).exp())
    ours = run(backend, logits, torch.full((4,), 4321))
    torch.testing.assert_close(ours.cpu().double(), exact, rtol=1e-5, atol=0)


def test_a_probability_that_underflows_keeps_its_digits(backend):
    logits = noise(1, 1, 300) + 3e4
    logits[0, :4] -= torch.tensor([120, 1e4, 1e30, math.inf])
    check(backend, logits, torch.arange(4)[None])


@pytest.mark.parametrize("shape", [(), (0,), (2, 1, 3)])
def test_a_row_takes_one_token_or_several_whatever_the_leading_dimensions(backend, shape):
    for several in ((), (0,), (2,)):
        check(backend, noise(2, *shape, 7), random_ids(7, *shape, *several))


def test_views_give_the_bits_of_their_copies(backend):
    logits = (3 * noise(3, 4, 2, 2100)).to(backend.device).transpose(0, 1)[:, ::2, 3:]
    tokens = random_ids(2097, 5).to(backend.device)[::2].expand(2, 2, 3)
    copied = run(backend, logits.contiguous(), tokens.contiguous())
    in_place = run(backend, logits, tokens)
    torch.testing.assert_close(in_place, copied, rtol=bit_tolerance(backend), atol=0)


def test_every_token_of_a_row_with_no_softmax_is_nan(backend):
    logits = noise(4, 4, 20)
    logits[0, 7], logits[1, 7], logits[2] = math.nan, math.inf, -math.inf
    ours = run(backend, logits, torch.tensor([0, 7]).expand(4, 2))
    assert ours.isnan().tolist() == [[True, True]] * 3 + [[False, False]]


def test_a_kernel_gives_nan_for_an_id_out_of_range_and_reads_nothing_there(backend):
    logits = torch.zeros(1, 1, 16, device=backend.device)
    tokens = torch.tensor([[[-1, 16, 2**32 + 3, -(2**40), 15]]], device=backend.device)
    out = logits.new_empty(1, 1, 5)
    get_backend(backend.name, logits.device).log_probability(logits, tokens, out)
    assert out[0, 0, :4].isnan().all()
    assert out[0, 0, 4].item() == pytest.approx(-math.log(16))
