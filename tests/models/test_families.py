"""Each family against an independent forward: the fixtures', or transformers' own."""

import copy
import dataclasses
from types import SimpleNamespace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import dllm_fast
from benchmarks.shapes import SHAPES, TOY, plain_twin, random_model
from dllm_fast.diagnostics.model_check import check_up
from dllm_fast.evaluation.attention import attention_flow
from dllm_fast.models.forward.experts import Experts, capturable
from tests.models.checkpoints import IDS, ROWS, bidirectional, copy_of, edit, logits_of, save_as
from tests.scripted import EXAMPLES
from tests.support import FIXTURES, needs_gpu, tiny, with_cache

newer = pytest.mark.parametrize("name", ["qwen3", "llada-moe"])
LLAMA3 = dict(rope_type="llama3", rope_theta=100.0, factor=8.0, low_freq_factor=1.0)
LLAMA3 |= dict(high_freq_factor=4.0, original_max_position_embeddings=64)
MIXTURE = dataclasses.replace(TOY, mlp=32, experts=8, active_experts=2)


def assert_agrees(folder, net):
    torch.testing.assert_close(logits_of(folder), net(IDS).logits, atol=1e-4, rtol=0)


@newer
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_the_fixtures_logits(name, device):
    stored = load_file(FIXTURES / f"tiny-{name}/expected_logits.safetensors", device)
    ids, model = stored["input_ids"], tiny(name, device)
    logits = model.forward(ids, torch.arange(ids.shape[1], device=device).expand_as(ids))
    torch.testing.assert_close(logits, stored["logits"], atol=1e-4, rtol=0)
    assert model.tokenizer.decode([model.mask_id]) == "<|mask|>"
    assert (model.family, model.opening_ids) == ("llada", ())


@pytest.mark.parametrize(
    ("architecture", "kind", "options"),
    [
        ("A2DLlamaLMHeadModel", "llama", {}),
        ("A2DLlamaLMHeadModel", "llama", dict(tie_word_embeddings=True, rope_parameters=LLAMA3)),
        ("A2DLlamaLMHeadModel", "llama", dict(rope_scaling={"type": "linear", "factor": 2.0})),
        ("A2DQwen2LMHeadModel", "qwen2", {}),
        ("FSDPA2DQwen2LMHeadModel", "qwen2", dict(tie_word_embeddings=True)),
        ("A2DQwen3LMHeadModel", "qwen3", dict(head_dim=24, attention_bias=True)),
        ("ILLaDAForCausalLM", "llama", dict(tie_word_embeddings=True)),
        ("ILLaDAForCausalLM", "llama", dict(attention_bias=True, mlp_bias=True, head_dim=8)),
    ],
)
def test_the_logits_of_transformers(tmp_path, architecture, kind, options):
    net = bidirectional(kind, **copy.deepcopy(options))
    assert_agrees(save_as(architecture, net, tmp_path), net)


class DiffuQwen3(torch.nn.Module):
    """What dQwen3's own class does: BOS goes first, and the last row is dropped."""

    def __init__(self, net, bos):
        super().__init__()
        self.net, self.config, self.bos = net, net.config, bos

    def forward(self, input_ids):
        logits = self.net(torch.nn.functional.pad(input_ids, (1, 0), value=self.bos)).logits
        return SimpleNamespace(logits=logits[:, :-1])


@pytest.mark.filterwarnings("ignore:.*head on every position")
def test_dqwen3_decodes_as_its_own_class_does(tmp_path):
    net, tokenizer = bidirectional("qwen3", head_dim=8), copy.deepcopy(tiny("qwen3").tokenizer)
    save_as("DiffuQwen3", net, tmp_path)
    with pytest.raises(ValueError, match="vision_start"):
        dllm_fast.load(tmp_path, "cpu")
    tokenizer.add_tokens(["<|vision_start|>", "<|fim_middle|>"])  # Qwen3's second isn't special
    bos, mask = len(tokenizer) - 2, len(tokenizer) - 1
    tokenizer.save_pretrained(tmp_path)
    model, theirs = dllm_fast.load(tmp_path, "cpu"), DiffuQwen3(net, bos)
    assert (model.opening_ids, model.mask_id) == ((bos,), mask)
    assert dllm_fast.decode(model, "<|fim_middle|>", gen_length=2).input_ids.count(mask) == 2

    found = model.forward(torch.nn.functional.pad(IDS, (1, 0), value=bos), ROWS + 1)
    torch.testing.assert_close(found, theirs(IDS).logits, atol=1e-4, rtol=0)
    adapted = dllm_fast.adapt(theirs, tokenizer, mask_id=mask)
    ours, own = (dllm_fast.decode(x, "q", gen_length=6) for x in (model, adapted))
    assert (ours.input_ids, ours.tokens) == ([bos, *own.input_ids], own.tokens)


def test_illadas_mask_is_found_by_its_spelling(tmp_path):
    save_as("ILLaDAForCausalLM", bidirectional("llama"), tmp_path)
    tokenizer = copy.deepcopy(tiny("llada").tokenizer)
    tokenizer.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"no mask_token_id in .*, and no <\[MASK\]> in the"):
        dllm_fast.load(tmp_path, "cpu")
    tokenizer.add_tokens("<[MASK]>", special_tokens=True)
    tokenizer.save_pretrained(tmp_path)
    assert dllm_fast.load(tmp_path, "cpu").mask_id == len(tokenizer) - 1


def test_a_tokenizer_that_adds_bos_opens_the_prompt_with_it(tmp_path):
    save_as("A2DLlamaLMHeadModel", bidirectional("llama"), tmp_path)
    tokenizer = copy.deepcopy(tiny("llada-moe").tokenizer)
    tokenizer.add_bos_token = True
    tokenizer.save_pretrained(tmp_path)
    assert dllm_fast.load(tmp_path, "cpu").opening_ids == (tokenizer.bos_token_id,)


@pytest.mark.parametrize("sizes", [("20KB", "1GB"), ("1GB", "20KB"), ("20KB", "40KB", "40KB")])
def test_a_folder_saved_over_loads_as_transformers_loads_it(tmp_path, sizes):
    for i, size in enumerate(sizes):
        net = bidirectional("qwen2", rope_theta=100.0)
        net.lm_head.weight.data *= i + 1
        save_as("A2DQwen2LMHeadModel", net, tmp_path, max_shard_size=size)
    assert_agrees(tmp_path, transformers.Qwen2ForCausalLM.from_pretrained(tmp_path))


@pytest.mark.parametrize(
    "rope",
    [
        dict(rope_theta=50.0, rope_parameters=None),
        dict(rope_theta=50.0, rope_parameters={"rope_theta": 900.0, "rope_type": "default"}),
        dict(rope_theta=50.0, rope_scaling={"type": "linear", "factor": 3.0}),
        dict(rope_scaling={"rope_type": "default", "rope_theta": 70.0}),
    ],
)
def test_old_and_new_keys_for_rope_rank_as_in_transformers(tmp_path, rope):
    edit(save_as("A2DQwen2LMHeadModel", bidirectional("qwen2"), tmp_path) / "config.json", **rope)
    assert_agrees(tmp_path, transformers.Qwen2ForCausalLM.from_pretrained(tmp_path))


@pytest.mark.parametrize(
    ("factor", "keep", "tied"), [(1, True, True), (2, True, False), (1, False, True)]
)
def test_a_tied_head_in_the_file_counts_as_in_transformers(tmp_path, factor, keep, tied):
    save_as("A2DLlamaLMHeadModel", bidirectional("llama", tie_word_embeddings=True), tmp_path)
    weights = {k: v.clone() for k, v in load_file(tmp_path / "model.safetensors").items()}
    take = weights.get if keep else weights.pop
    weights["lm_head.weight"] = factor * take("model.embed_tokens.weight")
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    assert_agrees(tmp_path, transformers.LlamaForCausalLM.from_pretrained(tmp_path))
    net = dllm_fast.load(tmp_path, "cpu").forward
    assert net.shape.tied == net.head.weight.equal(net.embedding.weight) == tied


@pytest.mark.parametrize("name", ["llada", "dream", "qwen3", "llada-moe"])
def test_a_config_with_no_architectures_is_known_by_its_type(name, tmp_path):
    folder = copy_of(name, tmp_path, architectures=None)
    assert logits_of(folder).equal(tiny(name).forward(IDS, ROWS))


@newer
def test_a_window_pass_on_a_fresh_cache_is_the_whole_pass(name):
    forward, window = tiny(name).forward, ROWS[:, 4:9]
    cached = with_cache(forward, *IDS.shape)
    cached(IDS, window, None, range(2))
    torch.testing.assert_close(cached(IDS, window, window, range(2)), forward(IDS, window))


def test_attention_flow_is_that_of_transformers(tmp_path):
    net = bidirectional("qwen3", head_dim=24)
    ours = dllm_fast.load(save_as("A2DQwen3LMHeadModel", net, tmp_path), "cpu")
    prompt = dllm_fast.Prompt.from_text(ours, "3 + 4", EXAMPLES[:2])
    placement = dllm_fast.decode(ours, prompt, position=1, gen_length=2)
    models = ours, dllm_fast.adapt(net, ours.tokenizer)
    found, wanted = (attention_flow(model, prompt, placement).by_layer for model in models)
    assert found == pytest.approx(wanted, abs=1e-5)


def test_attention_flow_sees_each_layer_of_a_mixture_and_not_its_router():
    model = tiny("llada-moe")
    prompt = dllm_fast.Prompt([5, 6], [[7, 8, 9], [10]])
    placement = dllm_fast.decode(model, prompt, position=1, gen_length=2)  # 8 tokens, 8 experts
    by_layer = attention_flow(model, prompt, placement).by_layer
    assert by_layer.shape == (2, 2)
    assert (by_layer > 0).all()
    assert (by_layer @ [3, 1] < 1).all()


@pytest.mark.parametrize("tokens", [1, 50])  # one token leaves most experts idle
def test_experts_are_a_weighted_sum_of_the_likeliest(tokens):
    torch.manual_seed(0)
    layer, x = Experts(MIXTURE).requires_grad_(False), torch.randn(tokens, MIXTURE.width)
    found, layer, x = layer(x), layer.double(), x.double()
    shares = layer.router(x).softmax(-1)
    shares[shares < shares.topk(2).values[:, 1:]] = 0
    gate, up = torch.einsum("nd,emd->nem", x, layer.gate_up.weight).chunk(2, -1)
    wanted = torch.einsum("ne,nem,edm->nd", shares, gate * gate.sigmoid() * up, layer.down.weight)
    torch.testing.assert_close(found, wanted.float())


def test_experts_are_two_grouped_products_and_read_no_value_back():
    calls = []

    class Calls(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            calls.append(func.__name__)
            return func(*args, **kwargs or {})

    net = random_model(MIXTURE, "meta", torch.bfloat16).forward  # where reading a value raises
    ids = torch.zeros(2, 9, dtype=torch.int64, device="meta")
    with Calls():
        net(ids, ids)
    assert calls.count("_grouped_mm") == 2 * MIXTURE.layers


@needs_gpu[0]
@needs_gpu[1]
def test_experts_wait_for_the_gpu_only_where_torch_has_no_kernel():
    net = dllm_fast.load(FIXTURES / "tiny-llada-moe", "cuda", "bfloat16").forward
    ids, rows = IDS.cuda(), ROWS.cuda()
    wanted, *_ = [net(ids, rows) for _ in range(5)]  # compiling and capturing do wait
    free = capturable(net.shape, net.embedding.weight)
    assert (net.graphs is not None) == free
    torch.cuda.set_sync_debug_mode("error" if free else "default")
    try:
        found = net(ids, rows)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(found, wanted)


def test_experts_are_not_compiled_in_float32():
    with pytest.raises(ValueError, match="experts in bfloat16 only"):
        dllm_fast.load(FIXTURES / "tiny-llada-moe", "cpu", compile=True)
    findings = {finding.mode: finding.fault for finding in check_up(tiny("llada-moe"))}
    assert findings == dict.fromkeys(["eager", "cache examples", "cache block", "cache nested"])


@newer
def test_the_plain_baseline_gives_the_fixtures_logits(name):
    stored = load_file(FIXTURES / f"tiny-{name}/expected_logits.safetensors")
    logits = plain_twin(tiny(name).forward)(stored["input_ids"])
    torch.testing.assert_close(logits, stored["logits"], atol=1e-4, rtol=0)


def test_qwen3s_true_shape_has_its_published_size():
    net = random_model(SHAPES["qwen3-0.6b"], "meta", torch.bfloat16).forward
    assert sum(p.numel() for p in net.parameters()) == 596_049_920
