import dataclasses
import json
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import dllm_fast
from benchmarks.plain import PlainTransformer
from dllm_fast.models.checkpoints.layouts import LAYOUTS
from tests.scripted import saying
from tests.support import FIXTURES, MODERNBERT, expected, prompt_of, small, tiny

IDS = torch.randint(3, 400, (2, 12), generator=torch.Generator().manual_seed(0))
ROWS = torch.tensor([[1, 2, 3], [8, 9, 10]])


def at_rows(logits, rows=ROWS):
    return torch.stack([row[at] for row, at in zip(logits, rows, strict=True)])


@pytest.mark.parametrize("kind", ["bert", "roberta", "distilbert", "electra", "albert", "mpnet"])
def test_the_head_runs_on_the_answer_rows_alone(kind):
    net = small(kind)
    wanted, seen = at_rows(net(input_ids=IDS).logits), []
    model = dllm_fast.adapt(net, tiny("dream").tokenizer)
    net.get_output_embeddings().register_forward_hook(lambda _, x, y: seen.append(y.shape[1]))
    torch.testing.assert_close(model.forward(IDS, ROWS), wanted)
    net(input_ids=IDS)  # and its owner still gets every row
    assert seen == [3, 12]


def test_a_masked_lm_loads_from_a_folder(tmp_path):
    net = small("bert")
    net.save_pretrained(tmp_path)
    tiny("dream").tokenizer.save_pretrained(tmp_path)
    logits = dllm_fast.load(tmp_path, "cpu").forward(IDS, ROWS)
    torch.testing.assert_close(logits, at_rows(net(input_ids=IDS).logits))


def test_a_checkpoint_without_its_head_is_refused(tmp_path):
    small("bert", transformers.AutoModel).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="no whole masked LM"):
        dllm_fast.load(tmp_path, "cpu")


def test_lora_weights_are_used():
    net = small("bert")
    base = at_rows(net(input_ids=IDS).logits)
    config = peft.LoraConfig(target_modules=["value"], init_lora_weights=False)
    wrapped = peft.get_peft_model(net, config)
    logits = dllm_fast.adapt(wrapped, tiny("dream").tokenizer).forward(IDS, ROWS)
    torch.testing.assert_close(logits, at_rows(wrapped(input_ids=IDS).logits))
    assert not torch.allclose(logits, base, atol=1e-3)


# Its activation scales depend on every row, so the check at load keeps the whole head.
@pytest.mark.filterwarnings("ignore:.*deprecated", "ignore:.*head on every position")
def test_a_quantised_model_routes():
    net = torch.ao.quantization.quantize_dynamic(small("bert"), {torch.nn.Linear})
    logits = dllm_fast.adapt(net, tiny("dream").tokenizer).forward(IDS, ROWS)
    torch.testing.assert_close(logits, at_rows(net(input_ids=IDS).logits), atol=0.02, rtol=0)


def test_a_causal_model_is_refused():
    net = small("llama", transformers.AutoModelForCausalLM, intermediate_size=32)
    with pytest.raises(ValueError, match="ignores later tokens"):
        dllm_fast.adapt(net, tiny("dream").tokenizer)


class Official(torch.nn.Module):
    """As the checkpoints' remote code does, it returns every row, and Dream's unshifted."""

    def __init__(self, family, **changes):
        super().__init__()
        folder = FIXTURES / f"tiny-{family}"
        config = json.loads((folder / "config.json").read_text())
        shape = dataclasses.replace(tiny(family).forward.shape, shifted=False)
        weights = load_file(folder / "model.safetensors")
        self.plain = PlainTransformer(LAYOUTS[config["architectures"][0]], shape, weights)
        self.config = SimpleNamespace(**config | changes, name_or_path="own")
        self.weight = torch.nn.Parameter(torch.ones(1))

    def forward(self, input_ids):
        return SimpleNamespace(logits=self.plain(input_ids))


def test_a_users_own_llada_or_dream_reproduces_the_fixtures(family):
    with pytest.warns(UserWarning, match="head on every position"):
        model = dllm_fast.adapt(Official(family), tiny(family).tokenizer)
    case = expected(family)["routes"][1]
    result = dllm_fast.route(model, prompt_of(family, case), (), case["gen_length"], case["steps"])
    assert [p.tokens for p in result.placements] == [p["tokens"] for p in case["placements"]]


@pytest.mark.filterwarnings("ignore:.*head on every position")
@pytest.mark.parametrize(
    ("name", "architectures", "kind"),
    [
        ("Net", None, "Dream"),
        ("Net", ["TunedDream"], "Dream"),
        ("Net", ["FSDPDreamModel"], None),
        ("DreamModel", None, None),
    ],
)
def test_any_one_sign_of_dream_shifts_the_logits(name, architectures, kind):
    net = type(name, (Official,), {})("dream", architectures=architectures, model_type=kind)
    model = dllm_fast.adapt(net, tiny("dream").tokenizer)
    assert (model.family, model.opening_ids) == ("dream", tiny("dream").opening_ids)
    wanted = tiny("dream").forward(IDS, ROWS)
    torch.testing.assert_close(model.forward(IDS, ROWS), wanted, atol=1e-3, rtol=0)


@pytest.mark.filterwarnings("ignore:.*head on every position")
def test_a_family_with_no_mask_in_its_config_is_adapted_and_a_block_causal_one_is_not():
    tokenizer = tiny("llada-moe").tokenizer
    assert dllm_fast.adapt(Official("llada-moe"), tokenizer).mask_id == 405
    with pytest.raises(ValueError, match="block-causal"):
        dllm_fast.adapt(Official("llada-moe", architectures=["LLaDA2MoeModelLM"]), tokenizer)


def test_a_head_inside_a_body_that_skips_hooks_runs_on_the_answer_rows():
    """The official LLaDA is built so."""
    ours, seen = tiny().forward, []
    net = Official("llada")
    net.base_model, net.head = torch.nn.Identity(), torch.nn.Linear(64, 448, bias=False)
    net.head.weight.data = ours.head.weight
    net.get_output_embeddings = lambda: net.head
    net.plain = lambda ids: net.head(ours.norm(ours.encode(ids)))
    models = [dllm_fast.adapt(net, tiny().tokenizer) for _ in range(2)]  # and so two hooks
    net.head.register_forward_hook(lambda _, x, y: seen.append(y.shape[1]))
    torch.testing.assert_close(models[0].forward(IDS, ROWS), ours(IDS, ROWS), atol=1e-4, rtol=0)
    net(IDS)
    assert seen == [3, 12]


def test_data_parallel_is_taken_off_and_other_wrappers_are_named():
    net, tokenizer = small("bert"), tiny("dream").tokenizer
    wanted, parallel = at_rows(net(input_ids=IDS).logits), torch.nn.DataParallel(net)
    model = dllm_fast.adapt(parallel.cpu(), tokenizer)
    torch.testing.assert_close(model.forward(IDS, ROWS), wanted)
    with pytest.raises(ValueError, match="which has a config, got Sequential"):
        dllm_fast.adapt(torch.nn.Sequential(net), tokenizer)


@pytest.mark.slow
def test_lean_modernbert_gives_the_logits_of_transformers(modernbert):
    net = transformers.AutoModelForMaskedLM.from_pretrained(MODERNBERT)
    text = "Paris is the capital of France, and Rome is the capital of Italy. " * 12
    ids = modernbert.tokenizer(text, return_tensors="pt").input_ids  # longer than the local window
    ids, rows = torch.cat([ids, ids.flip(1)]), torch.tensor([[0, 1, 70], [150, 151, 152]])
    with torch.no_grad():
        wanted = at_rows(net(input_ids=ids).logits, rows)
    torch.testing.assert_close(modernbert.forward(ids, rows), wanted, atol=2e-3, rtol=0)


def test_modernbert_answers_with_its_own_tokens_outermost(modernbert):
    capitals = [("France", "Paris"), ("Japan", "Tokyo"), ("Egypt", "Cairo"), ("Peru", "Lima")]
    result = dllm_fast.route(modernbert, "Germany", capitals, gen_length=1)
    assert result.text == "Berlin"
    ends = modernbert.tokenizer.cls_token_id, modernbert.tokenizer.sep_token_id
    assert {(p.input_ids[0], p.input_ids[-1]) for p in result.placements} == {ends}


def test_modernbert_ignores_the_callers_defaults(modernbert):
    wanted = modernbert.forward(IDS, ROWS)
    torch.set_default_dtype(torch.float64)
    try:
        with torch.autocast("cpu", torch.bfloat16), torch.device("meta"):
            logits = modernbert.forward(IDS, ROWS)
    finally:
        torch.set_default_dtype(torch.float32)
    assert logits.equal(wanted)


def test_a_stop_string_is_found_as_wordpiece_writes_it():
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "q", "a", ":", "rome"]
    tokenizer = transformers.BertTokenizer(vocab={word: i for i, word in enumerate(vocabulary)})
    model = saying(dllm_fast.Model(mask_id=4, tokenizer=tokenizer), [8, 5, 7, 8])
    assert dllm_fast.route(model, "a", gen_length=4).text == "rome"
