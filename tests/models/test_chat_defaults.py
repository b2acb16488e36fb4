"""A chat model gets its chat template by default, and LLaDA's get their blocks."""

import dataclasses
import functools
import json
import shutil
from types import SimpleNamespace

import pytest

import dllm_fast
from dllm_fast import Model, Prompt, Sampler, decode, log_likelihood, route, route_many
from dllm_fast.analysis.grid import Cell
from dllm_fast.evaluation import evaluate
from dllm_fast.models.checkpoints.chatting import with_chat_defaults
from dllm_fast.models.checkpoints.layouts import LLADA
from dllm_fast.routing.options import Options
from dllm_fast.routing.resolve import resolve
from tests.models.checkpoints import edit, write_adapter
from tests.scripted import EXAMPLES, watched
from tests.support import FIXTURES, ROOT, chatting, text_of, tiny

CIPHER = [("DECADEBF", "EBADEBFC"), ("FACEBEAD", "CDABFBDE"), ("CAFEFADE", "ADCBCDEB")]
HASH = "0a" * 20


def saved(folder, family="llada", **config):
    """A tiny checkpoint that has a chat template, as base models do too."""
    shutil.copytree(FIXTURES / f"tiny-{family}", folder)
    chatting(family).tokenizer.save_pretrained(folder)
    edit(folder / "config.json", **config)
    return folder


@functools.cache
def instruct():
    return dataclasses.replace(chatting("llada"), chat=True, block_length=32)


@pytest.mark.parametrize(
    ("path", "family", "config", "wanted"),
    [
        ("LLaDA-8B-Instruct", "llada", {}, (True, 32)),
        ("LLaDA-1.5", "llada", {}, (True, 32)),
        ("chat/LLaDA-8B-Base", "llada", {}, (False, None)),
        ("instruct/mine", "llada", {}, (False, None)),
        ("llada_base_sft/checkpoint-500", "llada", {}, (True, 32)),
        (f"models--GSAI-ML--LLaDA-8B-Instruct/snapshots/{HASH}", "llada", {}, (True, 32)),
        ("mine", "llada", {"_name_or_path": "GSAI-ML/LLaDA-8B-Instruct"}, (True, 32)),
        ("Dream-v0-Instruct-7B", "dream", {}, (True, None)),
        ("Dream-v0-Base-7B", "dream", {}, (False, None)),
        ("chatter", "dream", {}, (False, None)),
    ],
)
def test_a_checkpoints_name_tells_whether_it_chats(tmp_path, path, family, config, wanted):
    model = dllm_fast.load(saved(tmp_path / path, family, **config), "cpu")
    assert (model.chat, model.block_length) == wanted


def test_a_checkpoint_whose_answers_end_with_a_turn_chats(tmp_path):
    folder = saved(tmp_path / "mine", "dream")
    end = chatting("dream").tokenizer.convert_tokens_to_ids("<|im_end|>")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [end]}))
    assert dllm_fast.load(folder, "cpu").chat


@pytest.mark.parametrize(("added", "chat"), [({"<|eot_id|>": 126348}, True), ({}, False)])
def test_a_renamed_llada_is_known_by_its_turn_tokens(added, chat):
    tokenizer = SimpleNamespace(chat_template="x", eos_token_id=126081, get_added_vocab=added.copy)
    model = Model(mask_id=126336, tokenizer=tokenizer)
    assert with_chat_defaults(model, LLADA, ["/models/mine"], [126081]).chat is chat


def test_an_adapter_follows_its_base_and_a_model_with_no_template_never_chats(tmp_path):
    base = saved(tmp_path / "Dream-Instruct", "dream")
    assert dllm_fast.load(write_adapter(tmp_path / "lora"), "cpu", base=base).chat
    bare = shutil.copytree(FIXTURES / "tiny-llada", tmp_path / "LLaDA-Instruct")
    assert not dllm_fast.load(bare, "cpu").chat


def test_the_pocket_model_chats_in_one_block_and_the_constructed_one_does_not_chat():
    pocket = dllm_fast.load("pocket", "cpu")
    assert (pocket.chat, pocket.block_length) == (True, None)
    asked = dict(instruction="Replace each letter as the examples do.", fast=True)
    assert route(pocket, "BADCAFED", CIPHER, **asked).text == "FDEADCBE"
    assert not dllm_fast.load(ROOT / "training/constructed", "cpu").chat


CALLS = {
    "route": lambda model, **words: route(model, "q", EXAMPLES[:1], 1, **words),
    "decode": lambda model, **words: decode(model, "q", EXAMPLES[:1], 0, 1, **words),
    "choices": lambda model, **words: route(model, "q", choices=["a", "b c"], **words),
    "likelihood": lambda model, **words: log_likelihood(model, "q", "a", **words),
    "own": lambda model, **words: [*route_many(model, [{"input": "q", "steps": 1} | words], (), 1)],
    "prompt": lambda model, **words: route(model, Prompt.from_text(model, "q", **words), (), 1),
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize(
    ("words", "chats"),
    [
        ({}, True),
        (dict(instruction="Go."), True),
        (dict(chat=False), False),
        (dict(template="Q: {input}\nA: {output}"), False),  # it equals the default
        (dict(separator="\n"), False),
    ],
)
def test_every_call_chats_unless_it_is_given_a_format(call, words, chats):
    for base, wanted in ((instruct(), chats), (chatting("llada"), False)):
        model, passes = watched(base)
        CALLS[call](model, **words)
        assert ("<|eot_id|>" in text_of(model, passes[0][0])) is wanted


def test_options_with_a_given_template_differ_from_those_without():
    assert Options.read(template="Q: {input}\nA: {output}") != Options.read()


@pytest.mark.parametrize(
    ("settings", "wanted"),
    [
        ({}, 32),
        (dict(chat=False), 32),
        (dict(gen_length="auto", steps=2), 32),
        (dict(gen_length=48, fast=True), 32),
        (dict(gen_length=32), None),
        (dict(steps=8), 32),
        (dict(steps=3), 96),
        (dict(steps=1), None),
        (dict(steps=3, fast=True, gen_length=256, search="exhaustive"), 32),
        (dict(sampler=Sampler(block_length=None)), None),
        (dict(sampler=Sampler(block_length=8)), 8),
        (dict(sampler=Sampler(defer_eos=True)), None),
        (dict(choices=["a", "b " * 40]), None),
    ],
)
def test_long_answers_get_the_models_blocks_and_exact_passes(settings, wanted):
    sampler = resolve(instruct(), "q", EXAMPLES, Options.read(**settings)).sampler
    assert sampler.block_length == wanted
    assert settings.get("fast") or (sampler.cache, sampler.threshold) == (None, None)


def test_the_first_block_is_finished_before_the_second_begins():
    steps = decode(instruct(), "q", gen_length=64, steps=4).unmask_step
    assert ({*steps[:32]}, {*steps[32:]}) == ({0, 1}, {2, 3})


def test_eval_chats_by_default_and_stores_that_it_did(tmp_path):
    pocket, names = dllm_fast.load("pocket", "cpu"), iter("abcdefg")

    def chats(model, task, **settings):
        data = dict(data=[*EXAMPLES, *CIPHER]) if task == "custom" else {}
        size = dict(limit=1, shots=1, gen_length=24, steps=1)
        run = evaluate(model, task, out=tmp_path / next(names), **size, **data, **settings)
        assert run.like()["chat"] is run.settings["chat"]
        return run.settings["chat"]

    assert [chats(instruct(), "cipher"), chats(pocket, "custom")] == [True, True]
    assert [chats(pocket, "cipher"), chats(tiny(), "custom")] == [False, False]
    assert chats(instruct(), "cipher", chat=False) is False
    assert chats(instruct(), "cipher", template="{input}={output}") is False


def test_reproduce_keeps_its_wording_and_one_block(tmp_path):
    experiment = Cell("main", "cipher", None, 1, 64).experiment(tmp_path, {}, 0)
    plan = experiment.plan(instruct(), None)
    assert (experiment.chat_given, plan.chat, plan.sampler.block_length) == (True, False, None)


@pytest.mark.parametrize(("flags", "chats"), [([], True), (["--no-chat"], False)])
def test_the_command_chats_unless_it_is_told_not_to(cli, flags, chats):
    found = json.loads(cli("route", "q", "--model", "pocket", "--gen-length", 1, "--json", *flags))
    row = text_of(dllm_fast.load("pocket", "cpu"), found["placements"][0]["input_ids"])
    assert ("<|eot_id|>" in row) is chats


def test_doctor_says_what_the_model_is_taken_for(cli, tmp_path):
    folder = saved(tmp_path / "LLaDA-Instruct")
    shown = " ".join(cli("doctor", "--model", folder).split())
    assert "prompts use its chat template. Long answers are decoded in blocks of 32." in shown
