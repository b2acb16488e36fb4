import functools
import math
import random
import subprocess

import pytest
import torch

from dllm_fast import Prompt, Sampler, ops, route
from dllm_fast.ops.backends import get_backend
from dllm_fast.ops.step import DTYPES, Rule, Step
from tests.ops.oracle import noise, oracle_step
from tests.ops.steps import foresee, orders, random_case, step
from tests.scripted import fixed
from tests.support import ROOT


@functools.cache
def random_rules(dtype, order, count):
    rng = random.Random(f"{dtype} {order}")
    cases = [random_case(rng) for _ in range(count)]
    return [(x.to(dtype), rule, foresee(x.to(dtype), order=order, **rule)) for x, rule in cases]


@orders
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_random_rules_match_float64(backend, dtype, order):
    for logits, rule, wanted in random_rules(dtype, order, 4 if backend.emulated else 40):
        step(backend, logits, order=order, wanted=wanted, **rule)


@orders
def test_rows_cut_into_pieces(backend, order):
    logits = 3 * noise(0, 1, 4, 40000)
    logits[0, 1, 39999], logits[0, 2, 8192] = 30, 30
    step(backend, logits.bfloat16(), k=2, order=order, mask_id=39999, banned=[8192])


@orders
def test_very_confident_rows_keep_the_order_of_float64(backend, order):
    logits = noise(1, 1, 8, 300)
    logits[0, :, 17] = torch.tensor([27, 31, 25, 30, 26, 32, 28, 29])
    logits, when = logits.bfloat16(), None
    assert (logits.float().softmax(-1).amax(-1) == 1).all()
    for now in range(3):
        _, when = step(backend, logits, when, 2, now, order=order)
    assert when.tolist() == [[2, 0, -1, 1, -1, 0, 2, 1]]


@orders
def test_tied_positions_go_left_to_right(backend, order):
    _, when = step(backend, noise(2, 50).expand(1, 6, 50), k=3, order=order)
    assert when.tolist() == [[0, 0, 0, -1, -1, -1]]


def test_the_mask_on_top_yields_the_best_other_token_at_its_true_probability(backend):
    logits = torch.tensor([[[90.0, 9, 1], [10, 30, 60], [50, 10, 40]]]).log()
    tokens, _ = step(backend, logits, k=2, mask_id=0)
    assert tokens.tolist() == [[-7, 2, 2]]  # renormalised, position 0 would lead with 0.9


def test_a_threshold_that_nothing_passes_still_commits_one(backend):
    _, when = step(backend, noise(3, 2, 5, 40), k=0, threshold=1.0)
    assert (when == 0).sum(1).tolist() == [1, 1]


def test_a_threshold_of_zero_commits_the_open_block_alone(backend):
    when = torch.tensor([[0, 0, -1, -1, -1], [0, 0, 0, 0, -1], [0, 0, 0, 0, 0]])
    _, when = step(backend, noise(4, 3, 5, 40), when, now=1, threshold=0.0, block_length=2)
    assert when.tolist() == [[0, 0, 1, 1, -1], [0, 0, 0, 0, 1], [0, 0, 0, 0, 0]]


def test_suppressing_eos_changes_the_order(backend):
    logits = torch.tensor([[[95.0, 3, 2], [20, 70, 10]]]).log()
    assert step(backend, logits)[0].tolist() == [[0, -7]]
    assert step(backend, logits, deferred=[0])[0].tolist() == [[-7, 1]]
    assert step(backend, logits, k=2, deferred=[0])[0].tolist() == [[0, 1]]
    assert step(backend, logits, k=2, banned=[0])[0].tolist() == [[1, 1]]


@pytest.mark.parametrize("sampling", [{}, dict(temperature=0.5, seed=1)], ids=["greedy", "drawn"])
def test_eight_ids_are_banned_or_deferred_wherever_they_lie(backend, sampling):
    ids = [8299, 0, 4096, 5, 8191, 4, 2049, 6007]
    logits = noise(9, 1, 3, 8300)
    logits[0, :, 77], logits[0, :, ids[:6]], logits[0, :, ids[6:]] = 14, 12, 40
    logits[0, 0, ids[3]], logits[0, 2, ids[5]] = 30, 30
    rule = dict(mask_id=9, deferred=ids[:6], banned=ids[6:], **sampling)
    assert step(backend, logits, k=2, **rule)[0].tolist() == [[ids[3], 77, -7]]


def test_route_defers_every_end_token_of_a_model_with_five(backend):
    logits = 9 * torch.eye(7)[[5, 4, 6]] + torch.tensor([[0] * 7, [0] * 7, [0, 0, 0, 0, 0, 0, -6]])
    model = fixed(logits, backend.device, eos_ids=(1, 2, 3, 4, 5))
    for defer_eos, turn in ((False, 2), (True, 0)):
        options = dict(gen_length=3, sampler=Sampler(defer_eos=defer_eos), backend=backend.name)
        (placement,) = route(model, Prompt([6]), **options).placements
        assert (placement.tokens, placement.unmask_step[2]) == ([5, 4, 6], turn)


def test_a_short_list_of_suppressed_ids_in_cpp_does_not_suppress_token_0():
    program = """#include <dllm_fast/kernels.h>
    using namespace dllm_fast;
    constexpr Rule none, two = {Order::kMargin, 8, 0.5f, 3, {4, 5}};
    static_assert(none.suppressed[0].value == -1 && two.suppressed[1].value == 5);
    static_assert(two.suppressed[2].value == -1 && two.suppressed[kMaxSuppressed - 1].value == -1);
    """
    command = ["g++", "-std=c++17", "-fsyntax-only", f"-I{ROOT}/kernels/include", "-xc++", "-"]
    assert subprocess.run(command, input=program, text=True).returncode == 0


def test_answers_longer_than_a_thread_block(backend):
    length = 300 if backend.emulated else 4096
    when = torch.full((1, length), -1)
    when[0, : length - 40] = 0
    logits = 3 * noise(5, 1, length, 9)
    step(backend, logits, k=length // 3)
    if not backend.emulated:
        step(backend, logits, when, 5, 1, block_length=length - 20)


def test_views_are_written_in_place_and_nothing_around_them(backend):
    logits = (3 * noise(6, 2, 9, 70)).to(backend.device)[:, 2:7]
    sequence = torch.full((2, 12), -7, device=backend.device)
    when = torch.full((5, 2), -1, device=backend.device).T
    traces = torch.zeros(2, 3, 10, device=backend.device)
    k = torch.tensor([1, 9, 3, 9], device=backend.device)[::2]
    wanted = oracle_step(logits, sequence[:, 4:9], when, k, 4)
    ops.unmask_step(
        logits, sequence[:, 4:9], when, k, 4, trace=traces[:, 1, ::2], backend=backend.name
    )
    assert sequence.tolist() == [[-7] * 4 + row + [-7] * 3 for row in wanted[0].tolist()]
    assert when.tolist() == wanted[1].tolist()
    assert traces.count_nonzero() == traces[:, 1, ::2].count_nonzero() == 10


@orders
def test_positions_with_nothing_to_choose_go_last_with_a_valid_token(backend, order):
    logits = noise(7, 1, 5, 20)
    logits[0, 0, 9], logits[0, 1, 0], logits[0, 2, 1:] = math.nan, math.nan, -math.inf
    tokens, when = torch.full((2, 1, 5), -1, device=backend.device)
    logits, rule = logits.to(backend.device), dict(order=order, mask_id=0, backend=backend.name)
    for now, k in enumerate((2, 3)):
        trace = ops.unmask_step(logits, tokens, when, k, now, **rule)
    assert trace.isnan().tolist() == [[True, True, False, False, False]]
    assert when.tolist() == [[1, 1, 1, 0, 0]]
    assert all(0 < token < 20 for token in tokens[0].tolist())


def test_a_kernel_takes_a_negative_step_for_0_so_that_a_commit_is_no_mask(backend):
    logits = noise(8, 2, 1, 9).to(backend.device)
    tokens, when = torch.full((2, 2, 1), -1, device=backend.device)
    now, trace = torch.tensor([-1, 4], device=backend.device), logits.new_empty(2, 1)
    arguments = Step(tokens, when, trace, 1, now, Rule())
    get_backend(backend.name, logits.device).unmask_step(logits, arguments)
    assert when.tolist() == [[0], [4]]


@pytest.mark.parametrize("shape", [(0, 4), (3, 0)])
def test_an_empty_batch_is_no_work(backend, shape):
    tokens = torch.zeros(shape, dtype=torch.int64, device=backend.device)
    logits = torch.zeros(*shape, 9, device=backend.device)
    assert ops.unmask_step(logits, tokens, tokens - 1, backend=backend.name).shape == shape
