import dataclasses
import json
import os
import subprocess
import sys
import warnings
from types import SimpleNamespace

import lm_eval
import pytest
import torch
from lm_eval.tasks import TaskManager

import dllm_fast
from dllm_fast import Prompt, log_likelihood
from dllm_fast.harness import RoutedLM
from dllm_fast.integrations.lm_eval.contexts import split_context
from tests.evaluation.test_own import wordpiece
from tests.models.checkpoints import write_adapter
from tests.scripted import saying, watched
from tests.support import FIXTURES, chatting, jsonl, text_of, tiny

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


# `python -m dllm_fast.harness`, less the reading of thousands of task files on each rank.
WITHOUT_ITS_OWN_TASKS = """
import functools, runpy
from lm_eval.tasks import TaskManager
TaskManager.__init__ = functools.partialmethod(TaskManager.__init__, include_defaults=False)
runpy.run_module("dllm_fast.harness", run_name="__main__")
"""
# torchrun, with ranks that are forks of it, so that the other packages are imported only once.
TORCHRUN = """
import gc
gc.set_threshold(50_000)
import datasets, lm_eval.evaluator, transformers.tokenization_utils_tokenizers
import torch.distributed.run
gc.freeze()
torch.distributed.run.main()
"""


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
    (tmp_path / "harness.py").write_text(WITHOUT_ITS_OWN_TASKS)
    command = [sys.executable, "-c", TORCHRUN, "--nproc-per-node=2"]
    command += ["--start-method=fork", "--run-path"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command += ["--", "harness.py", "--model", "dllm_fast", "--trust_remote_code"]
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
    with pytest.raises(ValueError, match="set marker="):
        lm.generate_until([request("Problem: a\nSo: 1\n\nProblem: b\nSo:")])
    with pytest.raises(
        ValueError, match="unknown model argument 'gen_lenght'; did you mean gen_length="
    ):
        RoutedLM(tiny(), gen_lenght=4)
    with pytest.raises(ValueError, match="positions must be whole numbers"):
        RoutedLM(tiny(), positions="last")


TWO_SHOT = "Sums.\nQuestion: a\nAnswer: x\n\nQuestion: b\nAnswer: y\n\nQuestion: c\nAnswer:"


@pytest.mark.parametrize("name", ["max_gen_toks", "max_new_tokens", "max_tokens"])
def test_every_name_for_the_length_sets_it(name):
    rows = first_rows(tiny(), TWO_SHOT, {name: 7}, gen_length=None)
    assert [row.count("_") - tiny().tokenizer.bos_token.count("_") for row in rows] == [7] * 3


def test_a_generation_setting_that_cannot_be_followed_is_refused():
    with pytest.raises(ValueError, match=r"repetition_penalty=1\.2.*kwargs repetition_penalty=1$"):
        first_rows(tiny(), TWO_SHOT, {"repetition_penalty": 1.2})
    neutral = {"repetition_penalty": 1.0, "num_beams": 1, "typical_p": None}
    assert first_rows(tiny(), TWO_SHOT, neutral) == first_rows(tiny(), TWO_SHOT)


@pytest.mark.parametrize(("positions", "before"), [("-1", [2]), ("0;-1", [0, 2]), ("1", [1])])
def test_positions_come_through_the_harnesss_argument_string(positions, before):
    model, passes = watched(tiny())
    lm = RoutedLM.create_from_arg_string(f"positions={positions},steps=1", {"pretrained": model})
    lm.generate_until([request(TWO_SHOT, max_gen_toks=2)])
    texts = [text_of(model, row) for row in passes[0]]
    assert [text.partition("Question: c")[0].count("Question:") for text in texts] == before


def test_a_zero_shot_task_runs_without_the_marker():
    with warnings.catch_warnings(action="error"):
        (row,) = first_rows(tiny(), "Be brief.\n\nProblem: a\nSo:")
    assert row.endswith("Be brief.\n\nProblem: a\nSo:__")


@pytest.mark.parametrize(("answer", "ending"), [("12", "Answer: __"), ("the", "Answer:__")])
def test_the_querys_last_space_is_kept_where_route_keeps_it(answer, ending):
    context = f"Question: a\nAnswer: {answer}\n\nQuestion: b\nAnswer: "
    model, passes = watched(tiny())
    dllm_fast.route(model, "b", [("a", answer)], 2, template="Question: {input}\nAnswer: {output}")
    rows = first_rows(tiny(), context)
    assert rows == [text_of(model, row) for row in passes[0]]
    assert rows[-1].endswith(ending)


def test_a_run_repeats_under_a_seed_while_a_requests_repeats_differ():
    def answers(torch_seed, **options):
        with torch.random.fork_rng():
            torch.manual_seed(torch_seed)
            asked = request(TWO_SHOT, do_sample=True, temperature=5, max_gen_toks=6)
            return RoutedLM(tiny(), steps=1, **options).generate_until([asked] * 3)

    assert answers(1) == answers(1) != answers(2)
    assert answers(1, seed=7) == answers(2, seed=7) != answers(1, seed=8)
    assert len({*answers(1)}) == len({*answers(1, seed=7)}) == 3


def test_a_context_that_is_too_long_loses_its_start_only_under_max_length():
    model, passes = watched(tiny())
    RoutedLM(model, gen_length=2, steps=1).generate_until([request(TWO_SHOT)])
    whole = len(passes[0][0])

    def row(limit):
        return first_rows(tiny(), TWO_SHOT, positions=2, max_length=limit)[0]

    assert row(whole).endswith(f"{TWO_SHOT}__")
    with pytest.raises(ValueError, match=f"give max_length={whole - 1} to cut"):
        first_rows(dataclasses.replace(tiny(), max_length=whole - 1), TWO_SHOT)
    assert row(whole - 1).endswith("Sums.\nQuestion: b\nAnswer: y\n\nQuestion: c\nAnswer:__")
    assert row(7).endswith(":__")
    assert "Question" not in row(7)
    with pytest.raises(ValueError, match="leaves no room for a query"):
        row(2)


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


def pairs(context, *continuations, **facts):
    return [SimpleNamespace(args=(context, text), **facts) for text in continuations]


def ids_of(model, text):
    return model.tokenizer.encode(text, add_special_tokens=False)


def official(model, context, continuation, **options):
    """Tokenized together, with nothing after the answer but Dream's EOS."""
    before = ids_of(model, context.rstrip())
    answer = ids_of(model, context + continuation)[len(before) :]
    end = model.eos_ids[:1] if model.family == "dream" else ()
    prompt = Prompt(before, opening=model.opening_ids, after=end)
    return log_likelihood(model, prompt, answer, **options)


@pytest.mark.parametrize("context", ["Question: a\nAnswer:", "Question: a\nAnswer: ", ""])
def test_the_last_placement_is_the_official_row_under_its_names(family, context):
    model, texts = tiny(family), [" the cat", " a", "sci/tech"]
    arguments = "positions=-1,mc_num=5,cfg=0.5,seed=1,is_check_greedy=False"
    lm = RoutedLM.create_from_arg_string(arguments, {"model_path": model})
    wanted = [official(model, context, x, samples=5, guidance=0.5, seed=1) for x in texts]
    values, greedy = zip(*lm.loglikelihood(pairs(context, *texts)), strict=True)
    assert (values, any(greedy)) == (pytest.approx(wanted, abs=1e-4), False)


def test_one_token_choices_and_their_greedy_flags_cost_one_row_a_placement():
    model, passes = watched(saying(tiny(), ids_of(tiny(), "B")))
    found = RoutedLM(model).loglikelihood(pairs(TWO_SHOT, *"ABC"))
    assert [greedy for _, greedy in found] == [False, True, False]
    assert sum(map(len, passes)) == 3


def test_the_surest_placement_answers_for_all_of_a_documents_choices():
    def forward(ids, positions):  # anything, so long as it depends on the row and the place
        return (torch.arange(448) * (positions + ids.sum(1, keepdim=True))[..., None]).sin()

    model, winners = dataclasses.replace(tiny(), forward=forward), set()
    for query in "cdefg":
        contexts = [TWO_SHOT.replace(": c", f": {query}{ending}") for ending in ("", "?")]
        asked = [r for x in contexts for r in pairs(x, " a", " of", doc_id=0, task_name="t")]
        static = [RoutedLM(model, positions=p).loglikelihood(asked) for p in range(3)]
        static = torch.tensor(static, dtype=torch.float64)[..., 0]
        winners.add(winner := int(static.softmax(1).amax(1).argmax()))
        prior = pairs("", " a", " of", doc_id=0, task_name="t")
        routed = RoutedLM(model).loglikelihood([*prior, *asked, *asked])
        assert [x for x, _ in routed[2:]] == pytest.approx(static[winner].tolist() * 2, abs=1e-4)
    assert len(winners) > 1


def test_questions_share_passes_within_the_budget_and_keep_their_numbers():
    (model, passes), contexts = watched(tiny()), [f"Question: {x}\nAnswer:" for x in range(8)]
    asked = [request for context in contexts for request in pairs(context, "A", "B")]
    budget = 3 * (len(ids_of(model, contexts[0])) + 2)
    found = RoutedLM(model, token_budget=budget).loglikelihood(asked)
    assert [len(rows) for rows in passes] == [3, 3, 2]
    wanted = [official(tiny(), *request.args) for request in asked]
    assert [value for value, _ in found] == pytest.approx(wanted, abs=1e-4)


def test_a_lone_continuation_is_scored_only_with_the_query_last():
    with pytest.raises(ValueError, match="can't be routed; give positions=-1"):
        RoutedLM(tiny()).loglikelihood(pairs(TWO_SHOT, " a"))
    last = RoutedLM(tiny(), positions=-1).loglikelihood(pairs(TWO_SHOT, " a"))
    assert RoutedLM(tiny()).loglikelihood(pairs(TWO_SHOT, " a", " a")) == last * 2
    with pytest.raises(ValueError, match="the continuation '' is empty"):
        RoutedLM(tiny()).loglikelihood(pairs(TWO_SHOT, " a", ""))


def test_a_chats_choices_end_the_last_placements_row():
    model, passes = watched(chatting("llada"))
    lm = RoutedLM(model)
    lm.loglikelihood(pairs(lm.apply_chat_template(turns("a", "x", "b")), "x", "y"))
    first, last = (text_of(model, row) for own in passes for row in own)
    assert "\n\n_<|eot_id|>" in first
    assert last.endswith("assistant<|end_header_id|>\n\n_")


def test_a_long_text_is_scored_in_windows_each_token_once():
    model, text = tiny(), "the cat and the dog"
    ids, opening = ids_of(model, text), model.opening_ids
    room = len(ids) - 2
    lm = RoutedLM(model, max_length=room + len(opening), method="chain")
    parts = [((), ids[:room]), (ids[2:room], ids[room:])]
    wanted = sum(
        log_likelihood(model, Prompt(x, opening=opening), y, method="chain") for x, y in parts
    )
    found = lm.loglikelihood_rolling([SimpleNamespace(args=(x,)) for x in (text, "", text)])
    assert found == pytest.approx([wanted, 0, wanted], abs=1e-4)


@pytest.mark.slow
def test_the_real_harness_runs_multiple_choice_and_perplexity(tmp_path):
    rows = [{"text": text, "label": i % 2} for i, text in enumerate(["cat", "dog", "2 + 2", "up"])]
    files = {"train": rows[:2], "test": rows[2:]}
    files = {split: str(jsonl(tmp_path / f"{split}.jsonl", own)) for split, own in files.items()}
    data = {"dataset_path": "json", "test_split": "test"}
    data["dataset_kwargs"] = {"data_files": files, "cache_dir": str(tmp_path)}
    choice = {"task": "choice", "output_type": "multiple_choice", "doc_to_target": "label"}
    choice |= {"doc_to_text": "Question: {{text}}\nAnswer:", "doc_to_choice": ["no", "the cat"]}
    choice |= {"num_fewshot": 2, "fewshot_split": "train", "fewshot_config": {"sampler": "first_n"}}
    text = {"task": "text", "output_type": "loglikelihood_rolling", "doc_to_text": ""}
    text |= {"doc_to_target": "{{text}}", "metric_list": [{"metric": "bits_per_byte"}]}
    model, manager = tiny(), TaskManager(include_defaults=False)

    def run(positions):
        done = lm_eval.simple_evaluate(
            RoutedLM(model, positions=positions),
            tasks=[data | choice, data | text],
            task_manager=manager,
            bootstrap_iters=0,
        )
        bits = -sum(official(model, "", row["text"]) for row in rows[2:]) / 0.693147 / 7
        assert done["results"]["text"]["bits_per_byte,none"] == pytest.approx(bits, rel=1e-4)
        return done["samples"]["choice"]

    for last, routed in zip(run(-1), run(None), strict=True):
        asked = [SimpleNamespace(args=pair) for pair in last["arguments"]]
        static = [RoutedLM(model, positions=p).loglikelihood(asked) for p in range(3)]
        static = torch.tensor(static, dtype=torch.float64)[..., 0]
        surest = static[(static[:, 0] - static[:, 1]).abs().argmax()]
        for sample, wanted in ((last, static[2]), (routed, surest)):
            found = [value for value, _ in sample["filtered_resps"]]
            assert found == pytest.approx(wanted.tolist(), abs=1e-4)
            assert sample["acc"] == (wanted.argmax() == sample["doc"]["label"])


ONE_LINE_APART = "Colours.\n\nQ: sky?\nA: blue\nQ: snow?\nA: white\nQ: coal?\nA:"


@pytest.mark.parametrize(
    "context",
    [
        ONE_LINE_APART,
        "Text: a\nQ: b\nA: c\n\nText: d\nQ: e\nA:",
        "Problem: a\nA: b\n\nQ: c\nA:",
        "He ran off.\n\nShe sat down.\n\nThey",
        turns("a\nAnswer: b\n\nc\nAnswer:"),
        turns("He ran off.\n\nThey"),
    ],
)
def test_examples_that_were_not_found_are_refused(context):
    with pytest.raises(ValueError, match=r"can't be routed.*positions=-1"):
        first_rows(chatting("dream"), context, marker="Q:")
    with warnings.catch_warnings(action="error"):
        first_rows(chatting("dream"), context, marker="Q:", positions=-1)
        first_rows(tiny(), "Colours.\n\nQ: sky?\nA:", marker="Q:")


def test_a_task_whose_examples_are_not_found_is_refused_before_any_pass():
    model, passes = watched(tiny())
    contexts = [TWO_SHOT, "cat=chat\nbird=", "cat=chat\ndog="]
    with pytest.raises(ValueError, match="can't be routed"):
        RoutedLM(model).generate_until([request(text, max_gen_toks=2) for text in contexts])
    with pytest.raises(ValueError, match="can't be routed"):
        RoutedLM(model).loglikelihood([r for text in contexts for r in pairs(text, "a", "b")])
    assert not passes


def test_the_paragraphs_of_a_zero_shot_document_are_not_taken_for_examples():
    code = 'def f():\n  """\n  One.\n  """\n\ndef g():\n  """\n'
    asked = SimpleNamespace(args=(code, {"max_gen_toks": 2}), doc={"prompt": code, "id": 0})
    last = RoutedLM(tiny(), positions=-1).generate_until([asked])
    assert RoutedLM(tiny()).generate_until([asked]) == last


def test_a_continuation_that_the_tokenizer_cannot_spell_is_refused():
    with pytest.raises(ValueError, match="'Łódź' has a character that this tokenizer doesn't"):
        RoutedLM(wordpiece("oslo")).loglikelihood(pairs("so ", "oslo", "Łódź"))


def test_a_newline_can_be_typed_in_the_separator():
    rows = first_rows(tiny(), ONE_LINE_APART, marker="Q:", separator="\\n")
    assert len(rows) == 3
    assert rows[-1].endswith(f"{ONE_LINE_APART}__")


@pytest.mark.parametrize(
    "parts",
    [
        (
            "On law.\n\n",
            ["Who?\nA. me\nAnswer: A\n\n", "So.\n\nWhy?\nAnswer: B\n\n"],
            "Hm.\n\nHow?\nAnswer:",
        ),
        ("", ["Who?\nAnswer: A\n\n"], "How?\nAnswer:"),
        ("On law.\n\n", [], "How?\nAnswer:"),
        ("", ["He ran off.\n\n", "She sat down.\n\n"], "They"),
    ],
)
def test_examples_with_no_marker_are_found_by_their_ends(parts):
    assert split_context("".join([parts[0], *parts[1], parts[2]]), "", "\n\n") == parts


def test_an_official_scripts_argument_works_or_names_ours(monkeypatch):
    loaded = []
    monkeypatch.setattr(
        dllm_fast, "load", lambda *x, base, **_: loaded.append((x[0], base)) or tiny()
    )
    arguments = "pretrained=B,peft=A,max_new_tokens=8,block_size=4,diffusion_steps=2"
    lm = RoutedLM.create_from_arg_string(arguments)
    assert loaded == [("A", "B")]
    assert (lm.gen_length, lm.sampler.block_length, lm.options) == (8, 4, {"steps": 2})
    with pytest.raises(ValueError, match="'remasking'; write order="):
        RoutedLM(tiny(), remasking="random")
    with pytest.raises(ValueError, match="samples is given twice"):
        RoutedLM(tiny(), samples=4, mc_num=8)


def test_an_adapter_on_another_base_is_quantised_as_load_does_it(tmp_path):
    adapter = write_adapter(tmp_path, lora_alpha=0.5, base_model_name_or_path="gone/away")
    base, question = FIXTURES / "tiny-dream", SimpleNamespace(args=("Question: 1 + 1?", " 2"))

    def score(lm):
        return lm.loglikelihood([question], disable_tqdm=True)

    typed = RoutedLM.create_from_arg_string(f"pretrained={adapter},base={base},quantize=w8a8")
    rounded, exact = (
        RoutedLM(dllm_fast.load(adapter, base=base, quantize=kind)) for kind in ("w8a8", None)
    )
    assert score(typed) == score(rounded) != score(exact)
