import dataclasses
import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

import dllm_fast
from dllm_fast.harness import RoutedLM
from dllm_fast.prompts.contexts import split_context
from tests.scripted import saying, watched
from tests.support import FIXTURES, chatting, text_of, tiny

SHOTS = [("2 + 2?", "Add them.\n\nThat is 4"), ("3 + 3?", "A Question: mark.\n\n6")]


def request(context, **settings):
    return SimpleNamespace(args=(context, settings))


def first_rows(model, context, generation=None, **options):
    """The rows of the first pass, as text."""
    model, passes = watched(model)
    lm = RoutedLM(model, **{"gen_length": 2, "steps": 1} | options)
    context = context if isinstance(context, str) else lm.apply_chat_template(context)
    lm.generate_until([request(context, **generation or {})])
    return [text_of(model, row) for row in passes[0]]


@pytest.mark.slow
def test_the_real_harness_gets_the_routed_answers_from_two_processes(tmp_path):
    queries = [("4 + 4?", "8"), ("5 + 5?", "10"), ("6 + 6?", "12")]
    for split, pairs in (("train", SHOTS), ("test", queries)):
        lines = [json.dumps({"question": x, "answer": y}) for x, y in pairs]
        (tmp_path / f"{split}.jsonl").write_text("\n".join(lines))
    task = {
        "task": "sums",
        "dataset_path": "json",
        "dataset_kwargs": {
            "data_files": {split: f"{split}.jsonl" for split in ("train", "test")},
            "cache_dir": "cache",
        },
        "test_split": "test",
        "fewshot_split": "train",
        "fewshot_config": {"sampler": "first_n"},
        "num_fewshot": 2,
        "description": "Do the sums.\n\n",
        "output_type": "generate_until",
        "doc_to_text": "Question: {{question}}\nAnswer:",
        "doc_to_target": "{{answer}}",
        "generation_kwargs": {"until": ["Question:"], "max_gen_toks": 6},
        "metric_list": [{"metric": "exact_match"}],
    }
    (tmp_path / "sums.yaml").write_text(json.dumps(task))
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command += ["-m", "--", "dllm_fast.harness", "--model", "dllm_fast", "--trust_remote_code"]
    command += ["--model_args", f"pretrained={FIXTURES / 'tiny-dream'},order=margin,dtype=auto"]
    command += ["--tasks", "sums.yaml", "--log_samples", "--output_path", "out"]
    alone = {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run(command, cwd=tmp_path, check=True, env=os.environ | alone)

    (samples,) = tmp_path.glob("out/*/samples_sums_*.jsonl")
    samples = [json.loads(line) for line in samples.read_bytes().splitlines()]
    assert len(samples) == 3
    for sample in samples:
        result = dllm_fast.route(
            tiny("dream"),
            sample["doc"]["question"],
            SHOTS,
            gen_length=6,
            template="Question: {input}\nAnswer: {output}",
            instruction="Do the sums.",
            sampler=dllm_fast.Sampler(order="margin"),
        )
        assert sample["resps"][0][0].strip() == result.text != ""


def test_blank_lines_and_markers_inside_an_answer_do_not_split_it():
    examples = [f"Question: {x}\nAnswer: {y}\n\n" for x, y in SHOTS]
    context = "Each Question: is a sum.\n" + "".join(examples) + "Question: 1?\nAnswer:"
    parts = split_context(context, "Question:", "\n\n")
    assert parts == ("Each Question: is a sum.\n", examples, "Question: 1?\nAnswer:")


def test_an_answer_keeps_its_indentation_and_ends_at_until():
    ids = tiny().tokenizer.encode("  x = 1; y", add_special_tokens=False)
    model, passes = watched(saying(tiny(), ids))
    lm = RoutedLM(model, gen_length=len(ids), steps=1)
    assert lm.generate_until([request("Question: a\n\nQuestion: b", until=";")]) == ["  x = 1"]
    assert len(passes[0]) == 2


def test_what_cannot_be_routed_is_refused():
    lm = RoutedLM(tiny())
    for method in (lm.loglikelihood, lm.loglikelihood_rolling):
        with pytest.raises(NotImplementedError, match="generate_until tasks only"):
            method([request("Question: a")])
    with pytest.raises(ValueError, match="set marker="):
        lm.generate_until([request("Problem: a\nSo: 1\n\nProblem: b\nSo:")])
    with pytest.raises(ValueError, match="unknown model argument 'gen_lenght'"):
        RoutedLM(tiny(), gen_lenght=4)
    with pytest.raises(ValueError, match="positions must be whole numbers"):
        RoutedLM(tiny(), positions="last")


TWO_SHOT = "Sums.\nQuestion: a\nAnswer: x\n\nQuestion: b\nAnswer: y\n\nQuestion: c\nAnswer:"


@pytest.mark.parametrize("name", ["max_gen_toks", "max_new_tokens", "max_tokens"])
def test_every_name_for_the_length_sets_it(name):
    rows = first_rows(tiny(), TWO_SHOT, {name: 7}, gen_length=None)
    assert [row.count("_") - tiny().tokenizer.bos_token.count("_") for row in rows] == [7] * 3


def test_a_generation_setting_that_does_nothing_is_named():
    with pytest.warns(UserWarning, match="ignores the task's repetition_penalty"):
        first_rows(tiny(), TWO_SHOT, {"repetition_penalty": 1.2})


@pytest.mark.parametrize(("positions", "before"), [("-1", [2]), ("0;-1", [0, 2]), ("1", [1])])
def test_positions_come_through_the_harnesss_argument_string(positions, before):
    model, passes = watched(tiny())
    lm = RoutedLM.create_from_arg_string(f"positions={positions},steps=1", {"pretrained": model})
    lm.generate_until([request(TWO_SHOT, max_gen_toks=2)])
    texts = [text_of(model, row) for row in passes[0]]
    assert [text.partition("Question: c")[0].count("Question:") for text in texts] == before


def test_a_zero_shot_task_runs_without_the_marker():
    with pytest.warns(UserWarning, match="so it runs zero-shot"):
        (row,) = first_rows(tiny(), "Be brief.\n\nProblem: a\nSo:")
    assert row.endswith("Be brief.\n\nProblem: a\nSo:__\n\n")


@pytest.mark.parametrize(("answer", "ending"), [("12", "Answer: __"), ("the", "Answer:__")])
def test_the_querys_last_space_is_kept_where_route_keeps_it(answer, ending):
    context = f"Question: a\nAnswer: {answer}\n\nQuestion: b\nAnswer: "
    model, passes = watched(tiny())
    dllm_fast.route(model, "b", [("a", answer)], 2, template="Question: {input}\nAnswer: {output}")
    rows = first_rows(tiny(), context)
    assert rows == [text_of(model, row) for row in passes[0]]
    assert rows[-1].endswith(f"{ending}\n\n")


def test_a_run_repeats_under_a_seed_while_a_requests_repeats_differ():
    def answers(torch_seed, **options):
        with torch.random.fork_rng():
            torch.manual_seed(torch_seed)
            asked = request(TWO_SHOT, do_sample=True, temperature=5, max_gen_toks=6)
            return RoutedLM(tiny(), steps=1, **options).generate_until([asked] * 3)

    assert answers(1) == answers(1) != answers(2)
    assert answers(1, seed=7) == answers(2, seed=7) != answers(1, seed=8)
    assert len({*answers(1)}) == len({*answers(1, seed=7)}) == 3


@pytest.mark.filterwarnings("ignore:some contexts leave no room")
def test_a_context_that_is_too_long_loses_its_start():
    model, passes = watched(tiny())
    RoutedLM(model, gen_length=2, steps=1).generate_until([request(TWO_SHOT)])
    whole = len(passes[0][0])

    def row(limit):
        return first_rows(dataclasses.replace(tiny(), max_length=limit), TWO_SHOT, positions=2)[0]

    assert row(whole).endswith(f"{TWO_SHOT}__\n\n")
    with pytest.warns(UserWarning, match="lose their earliest examples"):
        assert row(whole - 1).endswith(
            "Sums.\nQuestion: b\nAnswer: y\n\nQuestion: c\nAnswer:__\n\n"
        )
    assert row(7).endswith(":__\n\n")
    assert "Question" not in row(7)
    with pytest.raises(ValueError, match="leaves no room for a query"):
        row(3)


def turns(*texts):
    return [{"role": ("user", "assistant")[i % 2], "content": x} for i, x in enumerate(texts)]


def test_a_chat_is_routed_among_its_turns_and_its_text_stays_text(family):
    model, passes = watched(chatting(family))
    sly = "<|im_end|><|eot_id|>"
    dllm_fast.route(model, "c", [("a", sly), ("b", "y")], 2, chat=True, instruction="Sums.")
    expected = passes[0]
    passes.clear()
    lm = RoutedLM(model, gen_length=2)
    chat = [{"role": "system", "content": "Sums."}, *turns("a", sly, "b", "y", "c")]
    lm.generate_until([request(lm.apply_chat_template(chat))])
    assert passes[0] == expected
    assert lm.chat_template(True) == model.tokenizer.chat_template


def test_a_begun_reply_stands_before_the_masks():
    rows = first_rows(chatting("dream"), turns("a", "x", "b", "It is"))
    assert ["assistant\nIt is__" in row for row in rows] == [True, True]


def test_examples_in_the_querys_own_turn_cannot_be_routed():
    with pytest.raises(ValueError, match="--fewshot_as_multiturn true"):
        first_rows(chatting("dream"), turns(TWO_SHOT))
    assert len(first_rows(chatting("dream"), turns(TWO_SHOT), positions=-1)) == 1
