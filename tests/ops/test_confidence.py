import math
import random

import pytest
import torch

from dllm_fast import ops
from dllm_fast.ops.step import DTYPES
from tests.ops.oracle import noise
from tests.ops.steps import bit_tolerance

dtypes = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def check(logits, backend):
    """`logits` is already on the device, with the strides under test."""
    confidence, token = (x.cpu() for x in ops.confidence(logits, backend.name))
    exact = logits.cpu().double()
    assert (confidence.dtype, token.dtype) == (torch.float32, torch.int64)
    assert token.equal(exact.argmax(-1))
    torch.testing.assert_close(confidence.double(), exact.softmax(-1).amax(-1), rtol=1e-5, atol=0)


@dtypes
def test_vocabularies_around_every_vector_and_tile_size(backend, dtype):
    for vocab in (1, 2, 7, 8, 9, 15, 17, 63, 65, 255, 1023, 1025, 4095, 4096, 4097, 8193, 32771):
        check((4 * noise(vocab, 2, vocab)).to(backend.device, dtype), backend)


def test_a_row_that_is_a_whole_number_of_tiles(backend):
    check(noise(0, 1, 8192).to(backend.device), backend)


@dtypes
@pytest.mark.parametrize("vocab", [126464, 152064])
def test_real_vocabularies_from_flat_to_peaked(backend, dtype, vocab):
    scales = torch.tensor([[0.01], [3], [12]])
    check((noise(0, 3, vocab) * scales).to(backend.device, dtype), backend)


@dtypes
def test_unaligned_and_strided_rows_give_the_bits_of_a_copy(backend, dtype):
    rng = random.Random(1)
    base = (3 * noise(1, 2, 4, 9100)).to(backend.device, dtype)
    views = [base[:, 1::2, start : rng.randrange(4200, 9100)] for start in (0, 1, 3, 8)]
    views += [base[..., ::3], base[:, :2].transpose(0, 1), base[0, 0].expand(2, -1), base[1, 1]]
    for view in views:
        check(view, backend)
        copied = ops.confidence(view.clone(memory_format=torch.contiguous_format), backend.name)
        in_place = ops.confidence(view, backend.name)[0]
        torch.testing.assert_close(in_place, copied[0], rtol=bit_tolerance(backend), atol=0)


@pytest.mark.parametrize("shape", [(0, 5), (3, 0, 5), (2, 1, 3, 5)])
def test_leading_dimensions_are_kept_even_when_empty(backend, shape):
    check(noise(2, *shape).to(backend.device), backend)


@dtypes
def test_long_runs_of_minus_infinity(backend, dtype):
    logits = 3 * noise(3, 5, 20000)
    logits[0, :19990] = logits[1, 3:] = logits[2, 100:17000] = logits[3, ::2] = -math.inf
    logits[4] = -math.inf
    logits[4, 12345] = -7
    check(logits.to(backend.device, dtype), backend)


@dtypes
def test_ties_go_to_the_lowest_id(backend, dtype):
    rng, logits = random.Random(4), noise(4, 8, 10007)
    for row in logits[:6]:
        row[rng.sample(range(10007), rng.choice([2, 3, 40]))] = 9
    logits[6] = 1.5
    logits[7] = -logits[7].abs() - 1
    logits[7, [70, 9000]] = torch.tensor([-0.0, 0.0])
    check(logits.to(backend.device, dtype), backend)


@dtypes
def test_huge_logits(backend, dtype):
    top, x = torch.finfo(dtype).max, noise(5, 5000)
    rows = [3 * x + 3e4, 3 * x - 3e4, x / 6 * top, x.sign() * top, torch.full_like(x, -top)]
    check(torch.stack(rows).to(backend.device, dtype), backend)


@dtypes
def test_rising_and_falling_rows(backend, dtype):
    ramp = torch.linspace(-8, 8, 40000)  # every tile brings a new maximum
    check(torch.stack([ramp, -ramp, ramp / 1000]).to(backend.device, dtype), backend)


@dtypes
def test_a_row_with_no_softmax_is_nan_and_spares_its_neighbours(backend, dtype):
    logits = noise(6, 8, 9000)
    logits[0, 0] = logits[1, 5000] = logits[2, -1] = logits[3] = math.nan
    logits[4, 77], logits[5], logits[6] = math.inf, -math.inf, -math.inf
    logits[6, 8000] = math.nan
    confidence, token = ops.confidence(logits.to(backend.device, dtype), backend.name)
    assert confidence.isnan().tolist() == [True] * 7 + [False]
    assert token.tolist() == [0] * 7 + [int(logits[7].to(dtype).argmax())]


def test_offsets_past_32_bits(backend):
    stride = 2**31 + 64  # only the two rows' pages are ever touched
    storage = torch.empty(stride + 5000, dtype=torch.bfloat16, device=backend.device)
    logits = storage.as_strided((2, 1, 5000), (stride, 5000, 1))
    logits.copy_(3 * noise(7, 2, 1, 5000))
    check(logits, backend)
    check(logits.transpose(0, 1), backend)


def test_a_rows_bits_do_not_depend_on_the_batch_the_run_or_the_threads(backend):
    logits, threads = (3 * noise(8, 5, 20000)).to(backend.device), torch.get_num_threads()
    alone = torch.cat([ops.confidence(row[None], backend.name)[0] for row in logits])
    try:
        for count in (1, 2, 7):
            torch.set_num_threads(count)
            together = ops.confidence(logits, backend.name)[0]
            torch.testing.assert_close(together, alone, rtol=bit_tolerance(backend), atol=0)
    finally:
        torch.set_num_threads(threads)
