"""Shared examples, against a plain float64 statement of their definition."""

import copy
import dataclasses
import functools
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from dllm_fast import Engine, Model, Prompt, Race, Router, Sampler, decode, log_likelihood, route
from dllm_fast import route_many as many
from dllm_fast.engine.budget import Budget
from dllm_fast.engine.core import EngineCore
from dllm_fast.engine.model_runner import ModelRunner
from dllm_fast.integrations.lm_eval.contexts import ContextParser
from dllm_fast.models.forward import shared_prompts, transformer
from dllm_fast.models.forward.modernbert import ModernBert
from dllm_fast.prompts.sharing import shared_layout
from dllm_fast.routing.options import Options
from dllm_fast.routing.programs import routing
from dllm_fast.routing.resolve import resolve
from tests.engine.device import graphed_twins
from tests.scripted import EXAMPLES, watched
from tests.support import chatting, small, text_of, tiny, with_cache

SHARING = Sampler(share_examples=True)
PROMPT = Prompt(
    query=[5, 6, 7],
    examples=[[8, 9, 10, 11, 3], [40, 41, 3], [50, 51, 52, 53, 54, 55, 3]],
    after=[3],
    opening=[20, 21],
    joint=[4],
    closing=[22],
)


@functools.cache
def bert(layers=4):
    """Its windows are shorter than a row. With three layers the last is one of them."""
    ids = dict.fromkeys(("pad", "bos", "eos", "cls", "sep"), 0)
    net = small(
        "modernbert",
        local_attention=8,
        intermediate_size=48,
        **{f"{name}_token_id": 0 for name in ids},
    )
    net.config.num_hidden_layers = layers
    net.config.layer_types = ["full_attention", *["sliding_attention"] * 2, "full_attention"][
        :layers
    ]
    net = type(net)(net.config).eval().requires_grad_(False)
    for weight in net.parameters():
        weight += torch.randn_like(weight) * 0.2
    return net


def model_of(kind):
    """With no shared prompts."""
    if kind in ("llada", "dream"):
        return dataclasses.replace(tiny(kind), forward=copy.copy(tiny(kind).forward))
    return Model(mask_id=447, forward=ModernBert(bert(int(kind[-1]))))


def plain_pass(kind, ids, at, kept):
    """Logits for tokens `ids` at positions `at`. `kept` has, for each layer, every position's key
    before RoPE and its value; this pass writes its own there, and attends to them all."""
    lean = model_of(kind).forward
    if is_bert := isinstance(lean, ModernBert):
        net = copy.deepcopy(bert(int(kind[-1]))).double()
        x, layers = net.model.embeddings(torch.tensor([ids]))[0], net.model.layers
    else:
        weights = {name: w.double() for name, w in lean.state_dict().items()}
        x, layers = weights["embedding.weight"][ids], range(lean.shape.layers)
    shape, at = lean.shape, torch.tensor(at)
    size, every = shape.head_size, torch.arange(kept.shape[2])

    def rope(x, positions, theta):
        angles = positions[:, None, None] * theta ** -(torch.arange(0, size, 2).double() / size)
        a, b = x.chunk(2, -1)
        return torch.cat(
            (a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()), -1
        )

    def attend(layer, qkv, theta, reach):
        q, k, v = qkv.unflatten(1, (-1, size)).split([shape.heads, *[shape.kv_heads] * 2], 1)
        kept[layer, 0, at], kept[layer, 1, at] = k, v
        k, v = kept[layer].repeat_interleave(shape.heads // shape.kv_heads, 2)
        scores = torch.einsum("qhs,khs->hqk", rope(q, at, theta), rope(k, every, theta)) / size**0.5
        scores[:, (at[:, None] - every).abs() > reach] = -torch.inf
        return torch.einsum("hqk,khs->qhs", scores.softmax(-1), v).flatten(1)

    def norm(x, name):
        return F.rms_norm(x, x.shape[-1:], weights[f"{name}.weight"], shape.norm_eps)

    def linear(x, name):
        return F.linear(x, weights[f"{name}.weight"], weights.get(f"{name}.bias"))

    for i, layer in enumerate(layers):
        if is_bert:
            sort = net.config.layer_types[i]
            theta, reach = (
                net.config.rope_parameters[sort]["rope_theta"],
                4 if "slid" in sort else 999,
            )
            x = x + layer.attn.Wo(attend(i, layer.attn.Wqkv(layer.attn_norm(x)), theta, reach))
            x = x + layer.mlp(layer.mlp_norm(x))
        else:
            qkv = linear(norm(x, f"blocks.{i}.attention_norm"), f"blocks.{i}.qkv")
            x = x + linear(attend(i, qkv, shape.rope_theta, 999), f"blocks.{i}.out")
            gate, up = linear(norm(x, f"blocks.{i}.mlp_norm"), f"blocks.{i}.gate_up").chunk(2, -1)
            x = x + linear(F.silu(gate) * up, f"blocks.{i}.down")
    if is_bert:
        return net.decoder(net.head(net.model.final_norm(x)))
    return linear(norm(x, "norm"), "head")


def plain_shared(kind, position, answer, unprompted=False):
    """For `PROMPT`: the logits of a first pass, and a function that gives those of later ones."""
    model, (first, *_) = model_of(kind), PROMPT.examples
    shape, mask, shift = model.forward.shape, model.mask_id, kind == "dream"

    def labelled(query, place):
        """Each token with a name that it has in every arrangement; the window's have None."""
        items = [[((k, i), t) for i, t in enumerate(e)] for k, e in enumerate(PROMPT.examples)]
        run = [token for k, item in enumerate(items) for token in (*item, ((k, "joint"), 4))][:-1]
        cut = sum(len(item) + 1 for item in items[:place])
        own = [(None, t) for t in ([4, *query] if place == 3 else [*query, 4])]
        row = [("a", 20), ("b", 21), *run[:cut], *own, *run[cut:], ("z", 22)]
        return [name for name, _ in row], [mask if unprompted else t for _, t in row]

    def empty(length):
        return torch.full(
            (shape.layers, 2, length, shape.kv_heads, shape.head_size), torch.nan
        ).double()

    primed_names, ids = labelled([*first[:-2], mask, 3], 3 if position else 0)
    plain_pass(kind, ids, range(len(ids)), primed := empty(len(ids)))
    names, ids = labelled([*PROMPT.query, *answer, 3], position)
    kept = empty(len(ids))
    for i, name in enumerate(names):
        if name is not None:
            kept[:, :, i] = primed[:, :, primed_names.index(name)]
    row = PROMPT.row(position, len(answer), mask)

    def logits(tokens, at=range(row.query.start, row.answer.stop)):
        ids[row.answer.start : row.answer.stop], at = tokens, range(at[0] - shift, at[-1] + 1)
        found = plain_pass(kind, ids[at.start : at.stop], at, kept)
        return found[[i - shift - at.start for i in row.answer]]

    return logits(answer, [i for i, name in enumerate(names) if name is None]), logits


kinds = pytest.mark.parametrize("kind", ["llada", "dream", "modernbert 4", "modernbert 3"])


@pytest.fixture(params=["kernel", "plain"])
def attention(request, monkeypatch):
    """The plain attention is what a GPU without FlashAttention runs, or a CPU with AMX."""
    if request.param == "plain":
        monkeypatch.setattr(transformer, "has_kernel", lambda *_: False)


@kinds
@pytest.mark.usefixtures("attention")
def test_every_pass_of_every_placement_equals_the_definition(kind):
    model = model_of(kind)
    result, exact = (route(model, PROMPT, gen_length=2, sampler=s) for s in (SHARING, Sampler()))
    for placement, other in zip(result.placements, exact.placements, strict=True):
        first, later = plain_shared(kind, placement.position, [model.mask_id] * 2)
        known = np.array(placement.unmask_step)
        shown = [np.where(known < t, placement.tokens, model.mask_id).tolist() for t in (1, 2)]
        wanted = torch.stack([first, *map(later, shown)]).softmax(-1).amax(-1)
        np.testing.assert_allclose(placement.trace, wanted, rtol=1e-3)
        assert not np.allclose(placement.trace, other.trace, rtol=1e-3)


@kinds
@pytest.mark.usefixtures("attention")
@pytest.mark.parametrize("guidance", [0, 1.5])
def test_a_likelihood_equals_the_definition(kind, guidance):
    model, answer = model_of(kind), [30, 31]
    for position in (0, 1, 3):
        wanted = 0.0
        for i, shown in enumerate(([model.mask_id] * 2, [30, model.mask_id])):
            logits = plain_shared(kind, position, shown)[0]
            if guidance:
                logits = logits + guidance * (logits - plain_shared(kind, position, shown, True)[0])
            wanted += float(logits[i].log_softmax(-1)[answer[i]])
        options = dict(method="chain", guidance=guidance, share_examples=True)
        found = log_likelihood(model, PROMPT, answer, position=position, **options)
        assert found == pytest.approx(wanted, rel=1e-4)


@pytest.mark.usefixtures("attention")
@pytest.mark.parametrize("layers", [3, 4])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.1)])
def test_modernbert_gives_transformers_logits_whole_and_in_a_window(layers, dtype, tolerance):
    lean = ModernBert(copy.deepcopy(bert(layers)).to(dtype))
    ids = torch.randint(400, (2, 300), generator=torch.Generator().manual_seed(0))  # three chunks
    window = torch.tensor([[0], [120]]) + torch.arange(150)
    wanted = bert(layers)(ids).logits.gather(1, window[..., None].expand(-1, -1, 448))
    forward = with_cache(lean, 2, 300)
    for found in (lean(ids, window), *(forward(ids, window, w, [0, 1]) for w in (None, window))):
        assert (found - wanted).abs().max() < tolerance * wanted.abs().max()


def test_no_sliding_mask_lies_at_an_address_that_cuda_refuses(monkeypatch):
    """torch copies a mask unless its strides divide by 8. Its kernel then needs 16-byte ones."""
    sdpa, masks = F.scaled_dot_product_attention, []

    def watch(q, k, v, mask=None, **options):
        masks.extend([] if mask is None else [mask])
        return sdpa(q, k, v, mask, **options)

    monkeypatch.setattr(transformer, "has_kernel", lambda *_: False)
    monkeypatch.setattr(F, "scaled_dot_product_attention", watch)
    route(model_of("modernbert 4"), PROMPT, gen_length=2, sampler=SHARING)
    assert len({mask.shape for mask in masks}) > 3
    assert not any(mask.data_ptr() % 16 for mask in masks)


@pytest.mark.parametrize("refresh_every", [None, 2])
def test_a_cpu_copies_no_shared_prompt_and_a_decode_holds_on_to_its_own(
    family, refresh_every, monkeypatch
):
    model, run = model_of(family), ModelRunner.run
    sampler = Sampler(share_examples=True, refresh_every=refresh_every)
    with monkeypatch.context() as patch:
        patch.setattr(transformer, "has_kernel", lambda *_: False)
        copied = route(model_of(family), PROMPT, gen_length=4, sampler=sampler)
    monkeypatch.setattr(model.forward, "copy_around", None)
    monkeypatch.setattr(
        ModelRunner, "run", lambda *args: (run(*args), model.forward.shared_prompts.trim(0))
    )
    in_place = route(model, PROMPT, gen_length=4, sampler=sampler)
    assert in_place.forward_passes == copied.forward_passes
    for ours, theirs in zip(in_place.placements, copied.placements, strict=True):
        np.testing.assert_allclose(ours.trace, theirs.trace, rtol=1e-3)


def stand_in(model, prompt, position=-1):
    position %= len(prompt.examples) + 1
    shared_prompt = shared_layout(
        model, prompt, position, prompt.row(position, 3, model.mask_id)
    ).prompts[0]
    return text_of(model, shared_prompt.ids[shared_prompt.stand_in].tolist())


def test_the_stand_in_is_the_first_example_with_its_outputs_masked():
    model, pairs = tiny(), [("one", "12"), ("two", "b")]
    assert stand_in(model, Prompt.from_text(model, "q", pairs)) == "\n\nQ: one\nA: __"
    assert stand_in(model, Prompt.from_text(model, "q", pairs), 0) == "Q: one\nA: __\n\n"
    assert stand_in(model, Prompt.from_text(model, "q", instruction="Go.")) == "Q: \nA:_"
    form = dict(template="{input}={a};{b}", blanks=dict(a=2, b=2))
    assert stand_in(model, Prompt.from_text(model, "q", [("x", "1", "23")], **form)) == "\n\nx=_;__"
    chat = chatting("llada")
    turn = stand_in(chat, Prompt.from_text(chat, "q", pairs, chat=True))
    assert "one<|eot_id|>" in turn
    assert "\n\n__" in turn
    context = "Q: a\nA: 12\n\nQ: b\nA: 3\n\nQ: c\nA:"
    prompt, _ = ContextParser(model, "Q:", "\n\n", False).prompt(context, [], 4)
    assert stand_in(model, prompt) == "\n\nQ: a\nA: __"


def test_a_stand_in_that_is_longer_than_the_query_is_cut_to_the_models_length():
    model = dataclasses.replace(model_of("llada"), max_length=12)
    prompt = Prompt([1], [[2] * 8])
    assert (
        len(shared_layout(model, prompt, 1, prompt.row(1, 1, model.mask_id)).prompts[0].ids) == 12
    )
    assert route(model, prompt, gen_length=1, sampler=SHARING).winner.finished


def tokens_of(result):
    return [p.tokens for p in result.placements], result.position


@pytest.mark.parametrize(
    ("sampler", "search"),
    [
        (dict(cache="nested", block_length=3), "best_first"),
        (dict(guidance=1), Race(0.01)),
        (dict(refresh_every=3, threshold=0.5), "best_first"),
    ],
    ids=str,
)
def test_a_placement_that_lost_its_row_gets_the_same_one_back(sampler, search):
    model, sampler = model_of("dream"), Sampler(share_examples=True, **sampler)
    options = dict(gen_length=8, sampler=sampler, search=search)
    free, tight = (route(model, PROMPT, max_rows=rows, **options) for rows in (None, 2))
    assert tokens_of(free) == tokens_of(tight)
    assert tight.forward_passes > free.forward_passes - 4


def test_a_shared_prompt_is_prefilled_once_and_only_its_own_examples_find_it():
    model = model_of("llada")
    options = dict(gen_length=3, sampler=SHARING)
    first, again = (route(model, "1 + 2", EXAMPLES[:2], **options) for _ in range(2))
    assert (first.forward_passes, again.forward_passes) == (3 * 4 + 2, 3 * 4)
    assert route(model, "another query", EXAMPLES[:2], 5, sampler=SHARING).forward_passes == 3 * 6
    shared = model.tokenizer("\n\n".join(f"Q: {x}\nA: {y}" for x, y in EXAMPLES[:2])).input_ids
    assert (first._cached_tokens, again._cached_tokens) == (0, len(shared))
    other = [EXAMPLES[0], (EXAMPLES[1][0], "9")]
    assert route(model, "1 + 2", other, **options) == route(
        model_of("llada"), "1 + 2", other, **options
    )
    assert pickle.loads(pickle.dumps(model.forward.shared_prompts)).tokens == 0


@pytest.mark.parametrize("choices", [None, ["1", "22", "3"]])
def test_a_result_is_the_same_found_evicted_or_asked_for_by_fifty(choices, monkeypatch):
    options = dict(gen_length=3, sampler=SHARING, choices=choices)
    queries = [f"{7**i} + 1" for i in range(5)]

    def assert_same(results):
        for result, wanted in zip(results, alone * 10, strict=False):
            assert tokens_of(result) == tokens_of(wanted)
            for a, b in zip(result.placements, wanted.placements, strict=True):
                np.testing.assert_allclose(a.trace, b.trace, rtol=1e-4)

    alone = [route(model_of("dream"), query, EXAMPLES[:3], **options) for query in queries]
    model = model_of("dream")
    with Engine(model) as engine, ThreadPoolExecutor(2) as pool:
        lone = [pool.submit(route, model, query, EXAMPLES[:3], **options) for query in queries]
        futures = [engine.submit(query, EXAMPLES[:3], **options) for query in queries * 10]
    assert_same(future.result() for future in futures)
    assert_same(future.result() for future in lone)
    sets = model.forward.shared_prompts
    assert sets.prefilled_tokens == sets.tokens > 0

    run = ModelRunner.run
    monkeypatch.setattr(ModelRunner, "run", lambda *args: (sets.trim(0), run(*args)))
    assert_same(many(model, queries, EXAMPLES[:3], token_budget=300, **options))
    assert sets.prefilled_tokens > 2 * sets.tokens  # so it was prefilled anew


def test_shared_prompts_stay_within_their_room_and_the_least_recent_goes_first(monkeypatch):
    model, held = model_of("llada"), []
    sets, run = model.forward.shared_prompts, ModelRunner.run
    monkeypatch.setattr(ModelRunner, "_room", lambda runner: 25)

    def noted(runner, rows):
        run(runner, rows)
        read = {id(keys.kv): keys.kv.shape[1] for keys in runner._shared_keys.values()}
        if sets.tokens != sum(read.values()):  # else no eviction could free any memory
            held.append(sets.tokens)

    monkeypatch.setattr(ModelRunner, "run", noted)
    prompts = [Prompt([1], [[k] * 10]) for k in (2, 3, 2, 4, 2, 3)]
    rows = [
        decode(model, prompt, gen_length=1, sampler=SHARING).forward_passes for prompt in prompts
    ]
    assert rows == [3, 3, 2, 3, 2, 3]
    assert not any(isinstance(r, Exception) for r in many(model, prompts, [], 1, sampler=SHARING))
    assert max(held) == 20


@pytest.mark.parametrize("instruction", ["", "Replace each letter."])
def test_shared_prompts_stay_bounded_when_each_query_has_its_template(monkeypatch, instruction):
    monkeypatch.setattr(shared_prompts, "MOST_PROMPTS", 12)
    text = "7" * 8  # so fewer than 12 rows run at once; a running row's prompt can't be evicted
    model = model_of("llada")
    held = model.forward.shared_prompts
    rows = [
        {"input": text, "settings": {"template": f"{i}: {{output}}{{input}}"}} for i in range(30)
    ]
    for result in many(
        model, rows, [], 1, instruction=instruction, sampler=SHARING, token_budget=100
    ):
        assert result.winner.finished
        assert held.tokens <= 100
        assert 0 < len(held._held) <= 12


def test_a_shared_prompt_that_a_running_row_reads_stays_counted(monkeypatch):
    monkeypatch.setattr(ModelRunner, "_room", lambda runner: 80)

    def add(name, gen_length):
        options = Options.read(gen_length=gen_length, sampler=SHARING, positions=[-1])
        return core.add(routing(resolve(model, Prompt([1], [[name] * 40]), (), options)))

    model = model_of("llada")
    core, held = EngineCore(model, Budget(400, 400)), model.forward.shared_prompts
    long = add(2, 30)
    core.step()
    for name in (3, 4, 5):
        short = add(name, 1)
        while not short.done:
            core.step()
    assert (long.done, held.tokens) == (False, 80)  # the long job's prompt, and the latest
    again = add(2, 1)
    while not again.done:
        core.step()
    assert held.prefilled_tokens == 4 * 40


def test_the_smallest_budget_keeps_the_shared_prompts_of_the_examples_in_use():
    results = many(model_of("llada"), [PROMPT] * 3, [], 1, sampler=SHARING, token_budget=1)
    assert [result.forward_passes for result in results] == [4 * 2 + 2, 4 * 2, 4 * 2]


def test_shared_prompts_give_way_before_a_request_is_refused(monkeypatch):
    model = model_of("llada")
    route(model, PROMPT, gen_length=1, sampler=SHARING)
    net, packed = model.forward, model.forward.packed

    def full(*arguments):
        if net.shared_prompts.tokens:
            raise torch.OutOfMemoryError("out of memory")
        return packed(*arguments)

    monkeypatch.setattr(net, "packed", full, raising=False)
    assert route(model, PROMPT, gen_length=1).winner.finished


def test_the_cuda_branch_gives_what_the_plain_one_does(family, monkeypatch):
    with graphed_twins(family, monkeypatch) as (plain, graphed, recorders):
        options = dict(gen_length=4, sampler=Sampler(share_examples=True, guidance=1))
        assert tokens_of(route(plain, PROMPT, **options)) == tokens_of(
            route(graphed, PROMPT, **options)
        )
        before = sum(recorder.replays for recorder in recorders)
        wanted, found = (
            log_likelihood(model, PROMPT, [30, 31], position=1, share_examples=True)
            for model in (plain, graphed)
        )
        assert found == pytest.approx(wanted, rel=1e-4)
        assert sum(recorder.replays for recorder in recorders) > before


def test_one_placement_of_many_examples_builds_one_row():
    model = Model(mask_id=0, forward=lambda ids, at: torch.ones(*at.shape, 2))
    prompt = Prompt([1], [[1, 1]] * 2000)
    tracemalloc.start()
    result = route(model, prompt, gen_length=1, positions=[-1])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 6 * 2**20
    assert pickle.loads(pickle.dumps(result)).placements[1].input_ids == prompt.row(1, 1, 0).ids


def test_what_cannot_share_is_refused_by_name():
    with pytest.raises(ValueError, match='share_examples can\'t go with cache="block"'):
        Sampler(share_examples=True, cache="block")
    with pytest.raises(ValueError, match="share_examples needs our forward"):
        Router(Model(mask_id=0), PROMPT, 2, sampler=SHARING)
    with pytest.raises(ValueError, match="share_examples needs a forward that keeps keys"):
        log_likelihood(watched(tiny())[0], "q", "a", share_examples=True)
    with pytest.raises(ValueError, match=r"route\(\.\.\., choices="):
        log_likelihood(tiny(), "q", ["a", "b"])
