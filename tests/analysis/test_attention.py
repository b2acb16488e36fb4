"""Attention flow against whole attention matrices, kept for every step, layer and head."""

import dataclasses
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import dllm_fast
from dllm_fast.evaluation.attention import attention_flow, attention_record
from dllm_fast.models.forward.modernbert import ModernBert
from dllm_fast.models.forward.transformer import Transformer
from dllm_fast.prompts.prompt import Prompt

FIXTURES = Path(__file__).parents[1] / "fixtures"
PROMPT = Prompt(query=[5, 6, 7], examples=[[8, 9], [10, 11, 12, 13]], opening=[3], after=[4])
LENGTH = 3
# By position, with the row's one opening token, three masks and one token after them.
QUERY = [slice(1, 4), slice(3, 6), slice(7, 10)]
EXAMPLES = [
    [slice(8, 10), slice(10, 14)],
    [slice(1, 3), slice(10, 14)],
    [slice(1, 3), slice(3, 7)],
]


@pytest.fixture(scope="module")
def llada():
    return dllm_fast.load(FIXTURES / "tiny-llada", device="cpu")


def written_out(net):
    """Attention of our transformer from its weights, in float64: [layers, heads, L, L]."""
    weights, net = net.state_dict(), Transformer(net.shape).double()
    net.load_state_dict(weights)
    shape, half = net.shape, net.shape.head_size // 2

    def attention(ids):
        inputs = []
        hooks = [
            b.attention_norm.register_forward_hook(lambda *a: inputs.append(a[2]))
            for b in net.blocks
        ]
        net(ids, torch.zeros(1, 1, dtype=torch.int64))
        for hook in hooks:
            hook.remove()
        speeds = shape.rope_theta ** (-torch.arange(half).double() / half)
        turns = torch.exp(1j * torch.arange(ids.shape[1])[:, None, None] * speeds)
        layers = []
        for block, x in zip(net.blocks, inputs, strict=True):
            heads = block.qkv(x).unflatten(1, (-1, 2 * half))
            turned = torch.complex(heads[..., :half], heads[..., half:]) * turns
            q, k, _ = turned.split([shape.heads, shape.kv_heads, shape.kv_heads], 1)
            k = k.repeat_interleave(shape.heads // shape.kv_heads, 1)
            scores = torch.einsum("ihd,jhd->hij", q, k.conj()).real / (2 * half) ** 0.5
            layers.append(scores.softmax(-1))
        return torch.stack(layers)

    return attention


def masked_lm(kind, implementation):
    sizes = dict(hidden_size=32, num_hidden_layers=3, num_attention_heads=2, intermediate_size=48)
    sizes |= dict(vocab_size=448, initializer_range=0.3, pad_token_id=0)
    if kind == "modernbert":  # its window is shorter than the row
        sizes |= {f"{name}_token_id": 1 for name in ("bos", "eos", "cls", "sep")}
        sizes["local_attention"] = 6
    config = transformers.AutoConfig.for_model(kind, **sizes)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        net = transformers.AutoModelForMaskedLM.from_config(
            config, attn_implementation=implementation
        )
    return net.eval().requires_grad_(False)


def reported_by(net):
    return lambda ids: torch.cat(net(ids, output_attentions=True).attentions).double()


def assert_flow_is_naive(model, attention, steps):
    for placement in dllm_fast.route(model, PROMPT, gen_length=LENGTH, steps=steps).placements:
        query, examples = QUERY[placement.position], EXAMPLES[placement.position]
        ids, kept = list(placement.input_ids), []
        for step in range(steps):
            kept.append(attention(torch.tensor([ids])).numpy())
            for i in np.flatnonzero(np.equal(placement.unmask_step, step)):
                ids[query.stop + i] = placement.tokens[i]
        weights = np.array(kept)  # [steps, layers, heads, L, L]
        by_layer = [weights[..., query, span].mean((0, 2, 3, 4)) for span in examples]
        mixed = (weights.mean(2) + np.eye(len(ids))) / 2
        rolled = np.array([np.linalg.multi_dot(list(layers[::-1])) for layers in mixed])

        flow = attention_flow(model, PROMPT, placement)
        np.testing.assert_allclose(flow.by_layer.T, by_layer, atol=1e-5)
        rollout = [rolled[:, query, span].mean() for span in examples]
        np.testing.assert_allclose(flow.rollout, rollout, atol=1e-5)


@pytest.mark.parametrize("steps", [2, 3, 7], ids=["few steps", "a token a step", "idle steps"])
@pytest.mark.parametrize("name", ["tiny-llada", "tiny-dream"])
@pytest.mark.slow
def test_flow_of_a_diffusion_model_is_the_naive_mean(name, steps):
    model = dllm_fast.load(FIXTURES / name, device="cpu")
    assert_flow_is_naive(model, written_out(model.forward), steps)


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
@pytest.mark.parametrize("kind", ["bert", "modernbert"])
@pytest.mark.slow
def test_flow_of_a_masked_lm_is_the_mean_of_what_transformers_reports(llada, kind, implementation):
    model = dllm_fast.adapt(masked_lm(kind, implementation), llada.tokenizer, mask_id=2)
    assert_flow_is_naive(model, reported_by(masked_lm(kind, "eager")), LENGTH)


def test_flow_of_the_lean_modernbert_is_the_mean_of_what_transformers_reports():
    model = dllm_fast.Model(mask_id=2, forward=ModernBert(masked_lm("modernbert", "sdpa")))
    assert_flow_is_naive(model, reported_by(masked_lm("modernbert", "eager")), LENGTH)


def test_a_dropped_placement_is_recorded_as_none(llada):
    result = dllm_fast.route(llada, PROMPT, gen_length=LENGTH, positions=[1])
    record = attention_record(llada, PROMPT, result)
    assert [np.shape(flow) for flow in record["by_layer"]] == [(), (3, 2), ()]
    assert record["rollout"][0] is None
    with pytest.raises(ValueError, match="placement 0 was dropped"):
        attention_flow(llada, PROMPT, result.placements[0])


def test_no_examples_give_an_empty_flow(llada):
    prompt = Prompt(query=[5, 6])
    record = attention_record(llada, prompt, dllm_fast.route(llada, prompt, gen_length=1))
    assert record == {"by_layer": [[[], [], []]], "rollout": [[]]}


def test_a_query_of_no_tokens_is_refused(llada):
    prompt = dataclasses.replace(PROMPT, query=[])
    with pytest.raises(ValueError, match="needs tokens in each example, and in the query"):
        attention_flow(llada, prompt, dllm_fast.decode(llada, prompt, gen_length=1))


def test_a_forward_that_hides_its_attention_is_refused():
    model = dllm_fast.Model(mask_id=0, forward=lambda _, rows: torch.zeros(*rows.shape, 16))
    with pytest.raises(ValueError, match="attention can't be seen"):
        attention_flow(model, PROMPT, dllm_fast.decode(model, PROMPT, gen_length=1))
