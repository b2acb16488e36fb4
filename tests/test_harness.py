import json
import subprocess
import sys
from types import SimpleNamespace

import pytest

import dllm_fast
from dllm_fast.harness import RoutedLM, split_context
from tests.scripted import saying, watched
from tests.support import FIXTURES, tiny

SHOTS = [("2 + 2?", "Add them.\n\nThat is 4"), ("3 + 3?", "A Question: mark.\n\n6")]


def request(context, **settings):
    return SimpleNamespace(args=(context, settings))


def test_the_real_harness_gets_the_routed_answers(tmp_path):
    for split, pairs in (("train", SHOTS), ("test", [("4 + 4?", "8"), ("5 + 5?", "10")])):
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
    command = [sys.executable, "-m", "dllm_fast.harness", "--model", "dllm_fast", "--device", "cpu"]
    command += ["--model_args", f"pretrained={FIXTURES / 'tiny-dream'},order=margin"]
    command += ["--tasks", "sums.yaml", "--log_samples", "--output_path", "out"]
    subprocess.run(command, cwd=tmp_path, check=True)

    (samples,) = tmp_path.glob("out/*/samples_sums_*.jsonl")
    samples = [json.loads(line) for line in samples.read_bytes().splitlines()]
    assert len(samples) == 2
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
        lm.generate_until([request("Problem: a")])
    with pytest.raises(ValueError, match="unknown model argument 'gen_lenght'"):
        RoutedLM(tiny(), gen_lenght=4)
