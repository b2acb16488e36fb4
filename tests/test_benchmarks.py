"""The baselines are the official computation, and every benchmark runs at a toy size."""

import dataclasses
import json
import re
from functools import partial
from unittest.mock import Mock

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

from benchmarks import (
    accuracy,
    attention,
    beds,
    caches,
    checkouts,
    classifier,
    fast,
    host,
    labels,
    laptop,
    likelihood,
    many,
    memory,
    onnx_runtime,
    overhead,
    real_weights,
    routes,
    sharing,
)
from benchmarks import test_cpu as cpu
from benchmarks.floors import best_products
from benchmarks.measure import peak_bytes
from benchmarks.plain import PlainTransformer, plain_decode, plain_route
from benchmarks.shapes import plain_twin
from dllm_fast import Prompt, log_likelihood, route
from dllm_fast.decoding.schedule import commit_counts
from dllm_fast.models.checkpoints.layouts import DREAM, LLADA
from dllm_fast.tasks import get_task
from tests.ranks import spawn
from tests.scripted import watched
from tests.support import FIXTURES, MODERNBERT, ROOT, expected, jsonl, prompt_of, tiny

TINY = ["--model", str(FIXTURES / "tiny-llada"), "--device", "cpu", "--gen-length", "4"]


@pytest.fixture
def plain(family):
    weights = load_file(FIXTURES / f"tiny-{family}" / "model.safetensors")
    return PlainTransformer(
        DREAM if family == "dream" else LLADA, tiny(family).forward.shape, weights
    )


def test_the_plain_forward_gives_the_official_logits(family, plain):
    stored = load_file(FIXTURES / f"tiny-{family}" / "expected_logits.safetensors")
    torch.testing.assert_close(plain(stored["input_ids"]), stored["logits"], atol=1e-3, rtol=0)


def test_the_plain_sampler_gives_the_official_decodes_and_routes(family, plain):
    model = tiny(family)
    for case in expected(family)["decodes"][:3]:  # one block, by confidence
        row = Prompt(case["prompt_ids"]).row(0, case["gen_length"], model.mask_id)
        counts = commit_counts(family, case["gen_length"], case["steps"], None)
        assert plain_decode(plain, row, counts, "cpu").tokens == case["tokens"]
    for case in expected(family)["routes"]:
        prompt, wanted = prompt_of(family, case), case["placements"]
        rows = [prompt.row(p, case["gen_length"], model.mask_id) for p in range(len(wanted))]
        counts = commit_counts(family, case["gen_length"], case["steps"], None)
        winner, decodes = plain_route(plain, rows, counts, "cpu", torch.float64)
        assert winner == case["position"]
        assert [d.tokens for d in decodes] == [p["tokens"] for p in wanted]


def test_the_memory_gauge_counts_what_is_alive_at_once():
    weights = torch.ones(1000)

    def work():
        kept = weights[:500] * 2
        for _ in range(5):
            (kept[:250] + 1).mul_(2)

    assert peak_bytes(work, "cpu") == 4 * 750


def test_the_memory_gauge_reads_a_model_with_packed_weights(modernbert):
    examples = [("France", "Paris"), ("Japan", "Tokyo")]
    peak = peak_bytes(lambda: route(modernbert, "Italy", examples, gen_length=1), "cpu")
    logits = 3 * 50368 * 4
    assert logits < peak < 10 * logits


@pytest.mark.slow
def test_the_overhead_table(capsys, monkeypatch):
    monkeypatch.setattr(torch.multiprocessing, "spawn", spawn)
    overhead.main([*TINY, "--queries", "2", "--ranks", "2"])
    out = capsys.readouterr().out
    exact = re.findall(r"^(plain Auto-ICL|exhaustive|best_first)  .*100% +100%", out, re.MULTILINE)
    assert len(exact) == 3
    assert out.count(", threshold") == 6
    assert "on 2 ranks" in out


@pytest.mark.slow
def test_the_smaller_benchmarks(capsys):
    memory.main(["--model", "toy", "--task", "toy", "--fake"])
    assert re.search(r"^40 +335 +40 +1 ", capsys.readouterr().out, re.MULTILINE)
    host.main(["--steps", "2", "4"])
    assert re.search(r"^best_first +\d+ +\d+ ", capsys.readouterr().out, re.MULTILINE)
    caches.main(["--toy", "--rounds=1"])
    assert re.search(r"^fast +one +\d+\.\d\d +1\.00", capsys.readouterr().out, re.MULTILINE)
    likelihood.main(["--toy", "--device", "cpu"])
    assert re.search(r"^\(1, 1, 1, 1\) +35 +4 +1 ", capsys.readouterr().out, re.MULTILINE)


def test_attention_is_timed_against_the_product_rate_and_sdpa(capsys, monkeypatch):
    monkeypatch.setattr(attention, "best_products", partial(best_products, n=64))
    attention.main(["--models=Dream-7B", "--dtypes=float32", "--keys=50", "--rounds=1"])
    assert len(re.findall(r" x 50 +\d+ +\d+% +\d+\.\d\dx", capsys.readouterr().out)) == 2


def test_a_routes_parts_add_up_and_stand_beside_its_floor(capsys, monkeypatch):
    monkeypatch.setattr(routes, "best_products", partial(best_products, n=64))
    routes.main(["--model=toy", "--steps=4", "--weights", "float32", "w8a8"])
    rows = re.findall(r"\dx +(\d+)% +(\d+)% +(\d+)% +(\d+)%", capsys.readouterr().out)
    assert [sum(map(int, row)) for row in rows] == pytest.approx([100, 100], abs=2)


@pytest.mark.slow
def test_two_checkouts_are_compared_in_time_and_memory(capsys):
    checkouts.main([str(ROOT), "--works=qwen3:w8a8", "--toy"])
    assert re.search(r"^qwen3:w8a8 +\d+\.\d\dx", capsys.readouterr().out, re.MULTILINE)


def test_the_other_runtime_is_timed_on_one_placement_of_each_text(tmp_path):
    rows = [{"input": f"{y} {i}", "output": y} for y in "12" for i in range(4)]
    theirs, passes = watched(tiny())
    table = onnx_runtime.times(tiny(), theirs, jsonl(tmp_path / "texts.jsonl", rows), 20, 3, 1)
    assert len(table.rows) == 2
    assert sum(len(ids) for ids in passes if len(ids[0]) > 20) == 3


def test_the_laptop_benchmark_times_the_same_model_twice(capsys, monkeypatch):
    monkeypatch.setattr(laptop, "QWEN3_06B", tiny("qwen3").forward.shape)
    laptop.main(["--dtype=float32", "--tokens=20", "--gen-length=4", "--rounds=1"])
    assert float(capsys.readouterr().out.partition("logit_error: ")[2]) < 1e-5


@pytest.mark.slow
def test_many_queries_are_timed_against_a_loop_and_a_padded_batch(tmp_path, capsys, monkeypatch):
    transformers.AutoTokenizer.from_pretrained(MODERNBERT).save_pretrained(tmp_path)
    sizes = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=1)
    torch.manual_seed(0)
    config = transformers.ModernBertConfig(**sizes)
    transformers.ModernBertForMaskedLM(config).save_pretrained(tmp_path)
    short = dataclasses.replace(get_task("cipher"), gen_length=1)
    monkeypatch.setattr(many, "get_task", lambda _: short)
    many.main(["--queries=2", "--rounds=1", f"--labeller={tmp_path}"])
    assert len(re.findall(r"(route\(\)|batch) +\d+\.\d\d", capsys.readouterr().out)) == 4
    assert min(many.resident(3, warm=1)) > 100  # MB: torch alone takes more


@pytest.mark.parametrize("method", ["ours", "eager", "compiled"])
def test_the_cpu_benchmarks_kernels_agree_with_float64(method, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda work, dynamic: work)
    timer, logits = Mock(), torch.randn(8, 100, generator=torch.Generator().manual_seed(0))
    cpu.test_confidence(timer, logits, method)  # which asserts that
    timer.assert_called_once()


def test_the_cpu_benchmarks_two_routes_agree():
    ours, plain = (route() for route in cpu.routes_on("toy").values())
    assert ours == plain


@pytest.mark.slow
def test_the_accuracy_tables(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(accuracy, "TASKS", {"cipher": {}, "sudoku": {}})
    monkeypatch.setattr(accuracy, "SHOTS", 1)
    two = {"exact": beds.Shortcut(), "fast": beds.Shortcut(cache="examples", threshold=0.9)}
    monkeypatch.setattr(accuracy, "SHORTCUTS", two)
    monkeypatch.setattr(beds, "COVERAGE", 0.5)
    sizes = ["--queries=6", "--shortcut-queries=3", "--timed-queries=1", "--confirm", "fast"]
    accuracy.main([str(tmp_path), *sizes])
    out = capsys.readouterr().out
    assert "| Queries | 6 | 6 |" in out
    assert "Shortcuts on sudoku, 3 queries" in out
    assert "Shortcuts on sudoku, 6 queries" in out


def test_fast_is_graded_and_timed_on_both_small_models(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(fast, "TASKS", ["cipher"])
    fast.main([str(tmp_path), "--settings=fast", "--queries=2", "--timed-queries=1"])
    rows = re.findall(r"^\| (\w+) \| fast( \| \d+\.\d+){3}", capsys.readouterr().out, re.MULTILINE)
    assert [task for task, _ in rows] == ["cipher", "constructed"]


def test_shared_examples_are_timed_and_graded_on_labelled_texts(tmp_path, capsys):
    (tmp_path / "labels").mkdir()
    rows = [{"input": f"{y} {i}", "output": y} for y in "12" for i in range(8)]
    path = jsonl(tmp_path / "labels/ag_news.jsonl", rows)
    sizes = ["--queries=2", "--shots=1", "--many", "1", "2", "--questions=1", "--toy"]
    sharing.main([str(path), *TINY[:2], *sizes])
    assert len(re.findall(r"\dx (the time|as fast|at the peak)", capsys.readouterr().out)) == 6
    options = [str(tmp_path), str(tmp_path / "out"), "--tasks=labels/ag_news.jsonl", "--sets=1"]
    real_weights.main([*options, *TINY[:2]])
    assert "| All | 8 |" in capsys.readouterr().out


def test_the_plain_bound_estimates_the_exact_one():
    model, context, answer = tiny(), [5, 6], [70, 301, 95]
    torch.manual_seed(0)
    found = likelihood.plain_bound(plain_twin(model.forward), model, context, answer, 240)
    assert found == pytest.approx(log_likelihood(model, Prompt(context), answer), rel=0.03)


def test_the_calibration_error_weighs_each_bin_by_its_rows():
    confidence, right = np.array([0.55, 0.55, 0.55, 1.0]), np.array([True, True, False, False])
    assert classifier.calibration_error(confidence, right) == pytest.approx((0.35 + 1) / 4)


@pytest.mark.slow
def test_the_classifier_and_its_baseline_get_the_same_pools(tmp_path, capsys):
    rows = [{"input": f"{y * 8} {i}", "output": y} for y in "AB" for i in range(20)]
    for stem in (*classifier.SETS.values(), classifier.MANY_CLASSES):
        jsonl(tmp_path / f"{stem}.jsonl", rows)
    for _, pools, test in classifier.cases(tmp_path, [16], 4, 2):
        assert pools[0] != pools[1]
        assert not {*test} & {*pools[0], *pools[1]}
    sizes = ["--sizes=16", "--tests=4", "--draws=2", "--rounds=1", "--only", "accuracy", "time"]
    classifier.main([str(tmp_path), str(tmp_path / "out"), "--model=pocket", *sizes])
    printed = capsys.readouterr().out
    assert len(re.findall(r"\d ± .* \d+\.\d ± ", printed)) == 4
    assert "| Predict 4 rows |" in printed


def test_the_label_tables_count_every_query(tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(labels.RENAMINGS, "sentiment", [{"p": "so"}, {"n": "no"}])
    rows = [{"input": f"{y} {i}", "output": y} for y in "pn" for i in range(27)]
    path = tmp_path / "sentiment.jsonl"
    path.write_text("\n".join(map(json.dumps, rows)))
    labels.main([str(path), *TINY[:2], "--draws=2", "--queries=2"])
    counted = re.findall(r"^(\w+) +(\d) +\d+%", capsys.readouterr().out, re.MULTILINE)
    assert counted == [("so", "4"), ("no", "4"), ("All", "8")]
