"""The baselines are the official computation, and every benchmark runs at a toy size."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file

from benchmarks import accuracy, beds, caches, evaluation, host, labels, memory, overhead
from benchmarks.likelihood import plain_bound
from benchmarks.measure import peak_bytes
from benchmarks.plain import PlainTransformer, plain_decode, plain_route
from benchmarks.shapes import plain_twin
from dllm_fast import Prompt, log_likelihood, route
from dllm_fast.decoding.schedule import commit_counts
from dllm_fast.models.checkpoints.layouts import DREAM, LLADA
from tests.ranks import spawn
from tests.support import FIXTURES, expected, tiny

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
        prompt, wanted = (
            Prompt.from_text(model, case["query"], case["examples"]),
            case["placements"],
        )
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
    caches.main(["--toy", "--device", "cpu"])
    assert capsys.readouterr().out.count("at most") == 7
    evaluation.main([*TINY, "--records", "7"])
    assert "report: 7 records" in capsys.readouterr().out


@pytest.mark.slow
def test_the_accuracy_tables_and_their_plot(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(accuracy, "TASKS", {"cipher": {}, "sudoku": {}})
    monkeypatch.setattr(accuracy, "SHOTS", 1)
    fast = {"exact": beds.Shortcut(), "fast": beds.Shortcut(cache="examples", threshold=0.9)}
    monkeypatch.setattr(accuracy, "SHORTCUTS", fast)
    monkeypatch.setattr(beds, "COVERAGE", 0.5)
    sizes = ["--queries=6", "--shortcut-queries=3", "--timed-queries=1", "--confirm", "fast"]
    accuracy.main([str(tmp_path), *sizes])
    out = capsys.readouterr().out
    assert "| Queries | 6 | 6 |" in out
    assert "Shortcuts on sudoku, 3 queries" in out
    assert "Shortcuts on sudoku, 6 queries" in out
    assert (tmp_path / "shortcuts.png").stat().st_size


def test_the_plain_bound_estimates_the_exact_one():
    model, context, answer = tiny(), [5, 6], [70, 301, 95]
    torch.manual_seed(0)
    found = plain_bound(plain_twin(model.forward), model, context, answer, 240)
    assert found == pytest.approx(log_likelihood(model, Prompt(context), answer), rel=0.03)


def test_the_label_tables_count_every_query(tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(labels.RENAMINGS, "sentiment", [{"p": "so"}, {"n": "no"}])
    rows = [{"input": f"{y} {i}", "output": y} for y in "pn" for i in range(27)]
    path = tmp_path / "sentiment.jsonl"
    path.write_text("\n".join(map(json.dumps, rows)))
    labels.main([str(path), *TINY[:2], "--draws=2", "--queries=2"])
    counted = re.findall(r"^(\w+) +4 +\d+%", capsys.readouterr().out, re.MULTILINE)
    assert counted == ["Choosing", "Reporting", "so", "no"]
