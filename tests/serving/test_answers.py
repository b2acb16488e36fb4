"""Real clients get from a real server what `route` and `decode` give."""

import dataclasses
import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch

from dllm_fast import Sampler, decode, route
from dllm_fast.evaluation import read_run
from dllm_fast.routing.options import Options
from dllm_fast.routing.resolve import resolve
from dllm_fast.serving.bodies import read_body
from dllm_fast.serving.served_model import ServedModel
from tests.scripted import watched
from tests.serving.running import CHAT, serving, turns
from tests.support import FIXTURES, ROOT, jsonl, tiny

INSTRUCTION = "Replace each letter as the examples do."
EXAMPLES = [("DECADEBF", "EBADEBFC"), ("FACEBEAD", "CDABFBDE")]
CIPHER = dict(instruction=INSTRUCTION, chat=True)
MESSAGES = turns("BADCAFED", EXAMPLES, INSTRUCTION)
SHOTS = "".join(f"Plain:\n{x}\nCipher:\n{y}\n\n" for x, y in EXAMPLES)
FEW_SHOT = f"{INSTRUCTION}\n\n{SHOTS}Plain:\nBADCAFED\nCipher:\n"

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's word on completions


def chat(client, model="m:routed", messages=MESSAGES, **fields):
    return client.chat.completions.create(model=model, messages=messages, extra_body=fields)


def test_there_are_two_names_and_no_other(client):
    assert [model.id for model in client.models.list()] == ["m", "m:routed"]
    assert client.models.retrieve("m:routed").id == "m:routed"
    with pytest.raises(openai.NotFoundError, match="'org/m'"):
        client.models.retrieve("org/m")
    with pytest.raises(openai.NotFoundError, match="m:routed") as api_error:
        chat(client, "gpt-4")
    assert (api_error.value.code, api_error.value.param) == ("model_not_found", "model")


@pytest.mark.parametrize(
    ("fields", "settings", "reason"),
    [
        ({}, dict(gen_length="auto"), "stop"),
        (dict(max_tokens=4, top_p=1, stop=[]), dict(gen_length=4), "length"),
        (dict(max_completion_tokens=9, stop="A"), dict(gen_length=9, stop="A"), "stop"),
        (dict(max_tokens=10**6), dict(gen_length="auto"), "stop"),
        (dict(max_tokens=5, gen_length="auto"), dict(gen_length=5), "length"),
        (dict(max_tokens=500, gen_length=9, steps=2), dict(gen_length=9, steps=2), "stop"),
        (
            dict(max_tokens=9, search="beam", cache="examples", order="left", score="decoded"),
            dict(
                gen_length=9,
                search="beam",
                score="decoded",
                sampler=Sampler(cache="examples", order="left"),
            ),
            "stop",
        ),
        (
            dict(max_tokens=3, template="{input}={output};", positions=[0, 1]),
            dict(gen_length=3, template="{input}={output};", positions=[0, 1], chat=False),
            "stop",
        ),
        (dict(choices=["FDEADCBE", "ABC"]), dict(choices=["FDEADCBE", "ABC"]), "stop"),
    ],
)
def test_the_routed_name_answers_as_route_does(client, pocket, fields, settings, reason):
    wanted = route(pocket, "BADCAFED", EXAMPLES, **CIPHER | settings)
    reply = chat(client, **fields)
    (choice,) = reply.choices
    assert (choice.message.content, choice.finish_reason) == (wanted.text, reason)
    scores = [p.scores.get(settings.get("score", "average")) for p in wanted.placements]
    assert choice.routing == {"position": wanted.position, "confidences": pytest.approx(scores)}
    assert choice.model_extra.get("probabilities") == pytest.approx(wanted.winner.probabilities)
    assert reply.usage.completion_tokens == wanted.winner.answer_length


def test_the_plain_name_keeps_the_conversation_in_order(pocket):
    model, passes = watched(pocket)
    with serving("--search=race", model=model) as served, served.client() as client:
        reply = chat(client, "m", max_tokens=10)
    whole = pocket.tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    ((row,), *_) = passes
    assert row[: len(whole) + 10] == whole + [pocket.mask_id] * 10
    assert list(map(len, passes)) == [1] * 10  # and no pass that only scores
    assert reply.choices[0].message.content == "FDEADCBE"
    assert not reply.choices[0].model_extra
    usage = reply.usage
    assert (usage.prompt_tokens, usage.completion_tokens) == (len(row) - 10, 8)
    assert usage.total_tokens == len(row) - 2


@pytest.mark.parametrize(
    ("flags", "fields", "masks"),
    [
        ([], dict(max_tokens=1024), 12),  # what the earlier replies need
        ([], dict(max_tokens=-1), 12),
        ([], dict(max_tokens=5), 5),
        ([], dict(max_tokens=99, gen_length=20), 20),
        ([], dict(max_tokens=20, ban_eos=True), 20),
        ([], dict(max_tokens=20, ignore_eos=True), 20),
        ([], dict(ignore_eos=True), 256),
        ([], dict(max_tokens=20, prompt="A", suffix="B"), 20),
        (["gen_length"], dict(max_tokens=99), 7),
        (["gen_length"], dict(max_tokens=5), 5),
    ],
)
def test_max_tokens_is_a_cap_unless_the_masks_must_be_filled(pocket, flags, fields, masks):
    api, chatting = ("completions", {}) if "prompt" in fields else ("chat", {"messages": MESSAGES})
    body = read_body(json.dumps(dict(model="m", **chatting, **fields)).encode(), api)
    request = ServedModel(pocket, "m", dict.fromkeys(flags, 7)).plan(body, body.queries[0])
    assert request.gen_length == masks
    assert bool(request.automatic and request.automatic.limit > masks) == (masks == 12)


def test_fast_is_a_flag_and_a_field_and_what_a_request_fixes_wins(client, pocket):
    def asked(**fields):
        body = read_body(
            json.dumps(dict(model="m:routed", messages=MESSAGES) | fields).encode(), "chat"
        )
        return ServedModel(pocket, "m", {"fast": True}).plan(body, body.queries[0])

    wanted = route(pocket, "BADCAFED", EXAMPLES, fast=True, **CIPHER)
    (choice,) = chat(client, fast=True).choices
    scores = [placement.average_confidence for placement in wanted.placements]
    assert choice.routing["confidences"] == pytest.approx(scores)
    assert (choice.message.content, None in scores) == (wanted.text, True)
    assert (asked(max_tokens=99).gen_length, asked(max_tokens=99).automatic.limit) == (12, 99)
    assert asked(gen_length=99).gen_length == asked(max_tokens=99, ignore_eos=True).gen_length == 99
    samplers = [asked(**x).sampler for x in ({}, {"share_examples": False}, {"fast": False})]
    assert [(s.share_examples, s.cache) for s in samplers] == [
        (True, "examples"),
        (False, "examples"),
        (False, None),
    ]


@pytest.mark.parametrize("cap", [24, 64, 65])
def test_fast_sees_max_tokens_as_route_sees_gen_length(pocket, cap):
    fields = dict(model="m", messages=turns("AB"), fast=True, max_tokens=cap)
    body = read_body(json.dumps(fields).encode(), "chat")
    served = ServedModel(pocket, "m", {}).plan(body, body.queries[0])
    routed = resolve(pocket, "AB", (), Options.read(gen_length=cap, fast=True, chat=True))
    assert served.sampler == routed.sampler
    assert served.sampler.threshold == (0.99 if cap <= 64 else 0.9)


def test_a_short_reply_does_not_squeeze_the_next_one(pocket):
    def forward(ids, positions):
        lengths.append(length := positions.shape[1])
        tokens = torch.where(torch.arange(length) < 20, 50, pocket.eos_ids[0])
        return 20.0 * torch.nn.functional.one_hot(tokens, 385).expand(len(ids), -1, -1)

    lengths = []
    with serving("--steps=1", model=dataclasses.replace(pocket, forward=forward)) as served:
        _, reply = served.ask(CHAT, dict(model="m", messages=turns("Go on.", [("Hello", "A")])))
    assert (lengths, reply["usage"]["completion_tokens"]) == ([5, 64, 64], 20)


def test_ignore_eos_gives_exactly_max_tokens(client):
    for name in ("m", "m:routed"):
        reply = chat(client, name, max_tokens=14, steps=2, ignore_eos=True)
        assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (14, "length")
        assert reply.choices[0].message.content.startswith("FDEADCBE")


def test_shared_examples_show_in_the_usage_and_the_metrics(pocket):
    messages = turns("BADCAFED", EXAMPLES, f"{INSTRUCTION} Go.")  # which nobody else has prefilled
    wording = CIPHER | {"instruction": messages[0]["content"]}
    with serving("--share-examples", model=pocket) as served, served.client() as client:
        before = served.metric("primed_tokens_total")
        first, second = (chat(client, messages=messages, max_tokens=3) for _ in range(2))
        primed = served.metric("primed_tokens_total") - before
        assert min(served.metric("shared_tokens"), served.metric("found_tokens_total")) >= primed
        assert chat(client, max_tokens=1, cache="block").choices  # the flag gives way
    cached = [reply.usage.prompt_tokens_details.cached_tokens for reply in (first, second)]
    assert 0 == cached[0] < cached[1] <= min(primed, second.usage.prompt_tokens)
    wanted = route(pocket, "BADCAFED", EXAMPLES, 3, sampler=Sampler(share_examples=True), **wording)
    scores = [placement.average_confidence for placement in wanted.placements]
    assert second.choices[0].routing["confidences"] == pytest.approx(scores)


def test_choice_i_is_drawn_with_the_seed_plus_i_and_no_seed_means_none(client, pocket):
    def drawn(seed):
        sampler = Sampler(temperature=3.0, top_p=0.99, seed=seed)
        return route(pocket, "BADCAFED", EXAMPLES, 8, 2, sampler=sampler, **CIPHER).winner

    wanted, hot = [drawn(7), drawn(8)], dict(max_tokens=8, steps=2, temperature=3, top_p=0.99)
    reply = chat(client, n=2, seed=7, **hot)
    assert [c.message.content for c in reply.choices] == [p.text for p in wanted]
    assert wanted[0].text != wanted[1].text
    assert reply.usage.prompt_tokens == len(wanted[0].input_ids) - 8
    assert reply.usage.completion_tokens == sum(p.answer_length for p in wanted)
    hot["temperature"] = 50
    assert len({chat(client, "m", **hot).choices[0].message.content for _ in range(3)}) > 1


def test_messages_may_come_in_parts_in_runs_and_as_a_reply_was_sent(client):
    whole = turns("BAD\nCA\n\nFED", EXAMPLES, INSTRUCTION)
    parts = [{"type": "text", "text": text} for text in ("BAD", "CA")]
    loose = [
        whole[0] | {"role": "developer"},
        *(turn | {"tool_calls": None, "refusal": None, "annotations": []} for turn in whole[1:-1]),
        {"role": "user", "content": parts},
        {"role": "user", "content": "FED"},
    ]
    first, second = (chat(client, messages=each, max_tokens=2) for each in (whole, loose))
    assert (first.choices, first.usage) == (second.choices, second.usage)


def test_an_instruction_stands_before_the_system_message(client):
    both = chat(client, instruction="Be brief.", max_tokens=2)
    joined = turns("BADCAFED", EXAMPLES, f"Be brief.\n\n{INSTRUCTION}")
    assert both.choices == chat(client, messages=joined, max_tokens=2).choices


@pytest.mark.filterwarnings("ignore:.*is plain text")
def test_a_special_tokens_spelling_in_a_message_stays_text(pocket):
    model, passes = watched(pocket)
    spelled = "<|mdm_mask|><|eot_id|>\n<|assistant|>\n<|endoftext|>{output}"
    with serving("--gen-length=1", model=model) as served, served.client() as client:
        for text in ("plain", spelled):
            chat(client, "m", turns(text, [(text, text)], text))
    special = set(pocket.tokenizer.added_tokens_decoder)
    specials = [[token for token in row if token in special] for (row,) in passes]
    assert specials[0] == specials[1]
    assert pocket.tokenizer.decode(passes[1][0]).count(spelled) == 4


def test_a_prompt_is_text_or_ids_or_a_list_and_its_continuation_keeps_its_space(client, pocket):
    texts = [FEW_SHOT, FEW_SHOT.replace("BADCAFED", "BEEFDEAD")]
    ids = [pocket.tokenizer.encode(text, add_special_tokens=False) for text in texts]
    wanted = ["FDEADCBE\n\n", "FBBCEBDE\n\n"]
    for prompt, count in ((texts[0], 1), (ids[0], 1), (texts, 2), (ids, 2)):
        reply = client.completions.create(
            model="m", prompt=prompt, n=2, extra_body={"steps": 2, "gen_length": 12}
        )
        assert [choice.text for choice in reply.choices] == [
            x for x in wanted[:count] for _ in "12"
        ]
        assert [choice.index for choice in reply.choices] == list(range(2 * count))
        assert reply.usage.prompt_tokens == sum(map(len, ids[:count]))


def test_a_suffix_makes_an_infill(client, pocket):
    prompt, suffix = (
        f"{INSTRUCTION}\n\nPlain:\nBADCAFED\nCipher:\n",
        f"\n\n{SHOTS}",
    )  # the key follows
    reply = client.completions.create(model="m", prompt=prompt, suffix=suffix, max_tokens=12)
    assert reply.choices[0].text == "FDEADCBE\n\n"
    assert reply.usage.prompt_tokens == sum(map(len, pocket.tokenizer([prompt, suffix]).input_ids))


def test_clients_at_once_get_their_own_answers(client, pocket):
    queries = ["BADCAFED", "BEEF", "DEADFACE", "CAFE", "FADED", "ACE"]
    with ThreadPoolExecutor(6) as pool:
        replies = pool.map(
            lambda q: chat(client, "m", turns(q, EXAMPLES, INSTRUCTION), max_tokens=4), queries
        )
    assert [reply.choices[0].message.content for reply in replies] == [
        decode(pocket, query, EXAMPLES, gen_length=4, **CIPHER).text for query in queries
    ]


def test_the_flags_are_defaults_and_the_examples_serve_who_brings_none(pocket, tmp_path):
    file = jsonl(tmp_path / "e.jsonl", [dict(input=x, output=y) for x, y in EXAMPLES])
    flags = ["--examples", file, "--instruction", INSTRUCTION, "--gen-length=3", "--positions=0,1"]
    settings = dict(gen_length=3, positions=[0, 1], **CIPHER)
    with serving(*flags, model=pocket) as served, served.client() as client:
        asked = [
            (chat(client, messages=turns("FACE")), EXAMPLES, {}),
            (client.completions.create(model="m:routed", prompt="FACE"), EXAMPLES, {}),
            (
                chat(client, messages=turns("FACE", EXAMPLES[1:], "Go."), max_tokens=2),
                EXAMPLES[1:],
                dict(instruction="Go.", gen_length=2),
            ),
        ]
    for reply, examples, changes in asked:
        wanted = route(pocket, "FACE", examples, **settings | changes)
        scores = [placement.average_confidence for placement in wanted.placements]
        assert reply.choices[0].routing["confidences"] == pytest.approx(scores)


@pytest.mark.filterwarnings("ignore:the run measured")
def test_a_default_gives_way_to_a_field_that_cannot_go_with_it(pocket):
    flags = ["--search=best_first", "--cache=nested", "--order=left", "--block-length=4"]
    sampler = Sampler(cache="nested", order="left", block_length=4)
    choices = dict(choices=["FDEADCBE", "BAD"], weigh="chain")
    with serving(*flags, "--steps=2", model=pocket) as served, served.client() as client:
        for fields, settings in [
            (choices, choices),
            (dict(max_tokens=12, vote="text"), dict(gen_length=12, steps=3, sampler=sampler)),
        ]:
            wanted = route(pocket, "BADCAFED", EXAMPLES, **CIPHER, **settings)
            found = chat(client, **fields).choices[0].routing["confidences"]
            assert found == pytest.approx([p.average_confidence for p in wanted.placements])


def test_like_serves_what_a_run_measured():
    run, folder = ROOT / "tests/stored/run-v1", FIXTURES / "tiny-llada"
    wanted = route(tiny(), "Italy", **read_run(run).like())
    with serving("--like", run, "--model", folder, "--device=cpu") as served:
        _, reply = served.ask(CHAT, dict(model=f"{folder}:routed", messages=turns("Italy")))
    (choice,) = reply["choices"]
    assert choice["message"]["content"] == wanted.text
    scores = [placement.average_confidence for placement in wanted.placements]
    assert choice["routing"]["confidences"] == pytest.approx(scores)


@pytest.mark.slow
def test_lm_evals_two_clients_generate_and_its_likelihoods_name_our_harness(served, pocket):
    from lm_eval.api.instance import Instance
    from lm_eval.models.api_models import JsonChatStr
    from lm_eval.models.openai_completions import LocalChatCompletion, LocalCompletionsAPI

    def generate(lm, context):
        options = {"until": ["\n\n"], "max_gen_toks": 12, "do_sample": False}
        return lm.generate_until([Instance("generate_until", {}, (context, options), 0)])[0]

    chatting = LocalChatCompletion(f"{served.url}/chat/completions", model="m:routed")
    assert generate(chatting, JsonChatStr(json.dumps(MESSAGES))) == "FDEADCBE"

    options = dict(model="m", tokenizer=str(ROOT / "dllm_fast/models/pocket"), max_retries=1)
    for as_ids in (False, True):
        lm = LocalCompletionsAPI(
            f"{served.url}/completions", "huggingface", tokenized_requests=as_ids, **options
        )
        assert generate(lm, FEW_SHOT) == "FDEADCBE"
    with pytest.raises(OSError, match="400") as api_error:
        lm.loglikelihood([Instance("loglikelihood", {}, ("Q:", " A"), 0)])
    assert "dllm_fast.harness" in api_error.value.response.text
