"""What the forward and the decode loop must not spend."""

import dataclasses

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import dllm_fast
from benchmarks.shapes import SHAPES, TOY, random_model, random_prompt
from dllm_fast import Router, Sampler
from dllm_fast.analysis.flops import Size, count_flops
from dllm_fast.models.forward.transformer import Transformer
from tests.scripted import EXAMPLES, watched
from tests.support import Largest, gpu_backends, tiny


@pytest.mark.parametrize("name", ["llada-8b", "dream-7b"])
def test_a_pass_takes_at_most_94_percent_of_the_official_flops(name):
    net = random_model(SHAPES[name], "meta", torch.bfloat16).forward
    assert round(sum(p.numel() for p in net.parameters()) / 1e8) == (80 if "8b" in name else 76)
    ours, official = (count_flops(Size.of(net.shape), 950, wanted).total for wanted in (256, 950))
    assert 0.85 < ours / official <= 0.94


def test_a_layer_is_four_products_and_an_unmasked_attention(family):
    calls, net = [], Transformer(tiny(family).forward.shape)

    class Calls(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            calls.append((func.__name__, len(args), *(kwargs or {})))
            return func(*args, **kwargs or {})

    with Calls():
        net.encode(torch.zeros(1, 9, dtype=torch.int64))
    assert [call[0] for call in calls].count("linear") == 3 * 4
    assert calls.count(("scaled_dot_product_attention", 3, "enable_gqa")) == 3


def drive(model, router):
    passes = 0
    while not router.done:
        router.advance(model.forward(router.input_ids, router.answer_positions))
        passes += 1
    return passes


PROMPT = random_prompt(40, 8)
SAMPLERS = [Sampler(), Sampler(order="entropy", block_length=3), Sampler(guidance=1)]


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_a_fixed_schedule_reads_no_value_back(family, sampler):
    with FakeTensorMode():
        model = dllm_fast.Model(mask_id=511, forward=Transformer(TOY), family=family)
        assert drive(model, Router(model, PROMPT, 8, sampler=sampler)) > 5
        with pytest.raises(RuntimeError, match="numpy"):  # a search that reads scores is caught
            drive(model, Router(model, PROMPT, 8, sampler=sampler, search="best_first"))


@gpu_backends
@pytest.mark.parametrize("sampler", SAMPLERS)
def test_a_fixed_schedule_never_waits_for_the_gpu(name, sampler):
    model = random_model(TOY, "cuda", torch.bfloat16)
    first, second = (Router(model, PROMPT, 8, sampler=sampler, backend=name) for _ in range(2))
    drive(model, first)  # compiling does wait
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert drive(model, second) == 9
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_max_rows_caps_every_pass_and_changes_no_answer(family):
    model, passes = watched(tiny(family))
    capped = dllm_fast.route(model, "3 + 4", EXAMPLES, 6, max_rows=2)
    assert max(map(len, passes)) == 2
    whole = dllm_fast.route(tiny(family), "3 + 4", EXAMPLES, 6)
    assert [p.tokens for p in capped.placements] == [p.tokens for p in whole.placements]
    assert (capped.position, capped.forward_passes) == (whole.position, whole.forward_passes)


def test_no_tensor_is_length_or_steps_times_vocabulary():
    model = random_model(dataclasses.replace(TOY, vocab=30000), "cpu", torch.float32)
    with Largest() as largest:
        dllm_fast.route(model, random_prompt(300, 8), gen_length=8, max_rows=2)
    assert largest.elements == 2 * 8 * 30000


def test_an_unscored_decode_skips_the_final_pass():
    scored, unscored = (
        dllm_fast.decode(tiny(), "3 + 4", gen_length=6, score=score) for score in ("average", None)
    )
    assert (scored.forward_passes, unscored.forward_passes) == (7, 6)
    assert (unscored.tokens, unscored.average_confidence) == (scored.tokens, None)
