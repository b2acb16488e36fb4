"""The baselines are the official computation, and every benchmark runs at a toy size."""

import contextlib
import json
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from benchmarks import toy_data
from benchmarks.__main__ import plan
from benchmarks.accuracy import beds, classifier, rounding, schemas
from benchmarks.catalog import BENCHMARKS, GROUPS, SETS
from benchmarks.measure import peak_bytes
from benchmarks.passes import memory, onnx_runtime
from benchmarks.plain import PlainTransformer, plain_decode, plain_route
from benchmarks.routing import likelihood, overhead
from benchmarks.routing.workload import on_real_weights
from benchmarks.serving import load
from benchmarks.shapes import SHAPES, plain_twin
from dllm_fast import Beam, Prompt, log_likelihood, route
from dllm_fast.decoding.schedule import commit_counts
from dllm_fast.evaluation.metrics import outcomes
from dllm_fast.models.checkpoints.layouts import DREAM, LLADA
from tests.scripted import watched
from tests.serving.running import serving
from tests.support import FIXTURES, expected, jsonl, prompt_of, tiny

# The GPU suite's own tests run its benchmarks. The sweep has no toy size, ONNX Runtime is in no
# extra, and the toys of the last two are that of "conformance".
ELSEWHERE = {*SETS["gpu-suite"], "sweep", "onnx", "decoding", "models"}
SERVING = [benchmark.name for benchmark in GROUPS["serving"]]


def toy_figures(name, scratch):
    _, (job,) = plan([BENCHMARKS[name]], "cpu", True, {}, scratch)
    assert not job.skipped
    figures = list(job.measure())
    assert figures
    json.dumps([figure.to_dict() for figure in figures], allow_nan=False)
    assert all(figure.cells()[1] for figure in figures)
    return figures


@pytest.mark.slow
@pytest.mark.parametrize("name", [x for x in BENCHMARKS if x not in {*ELSEWHERE, *SERVING}])
def test_a_toy_gives_figures_that_can_be_shown_and_saved(name, tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))  # a rival's
    values = {(x.name, x.baseline): x.value for x in toy_figures(name, tmp_path)}
    if name == "profile":
        shares = [value for (_, baseline), value in values.items() if baseline == "the whole route"]
        assert sum(shares) == pytest.approx(200)


@pytest.mark.slow
def test_the_servers_toys_get_their_answers(tmp_path, monkeypatch):
    with serving("--model=pocket", "--device=cpu") as served:
        monkeypatch.setattr(load, "server", lambda _: contextlib.nullcontext(served.port))
        assert [len(toy_figures(name, tmp_path)) for name in SERVING] == [3, 4, 2]
        assert served.metric("requests_total", status="200") >= 16 + 12 + 36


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
def test_the_overheads_exact_methods_give_the_same_answers_as_their_baselines():
    work = on_real_weights("pocket", "cipher", None, "cpu", queries=1, gen_length=9)
    found = {name: method(0, 9) for name, method in overhead.methods(work).items()}
    winner, decodes = found[overhead.PRINTED]
    text = partial(work.model.tokenizer.decode, skip_special_tokens=True)
    assert (
        found[overhead.EXACT] == found[overhead.BEST_FIRST] == text(decodes[winner].tokens).strip()
    )
    assert found[overhead.STATIC] == text(found[overhead.OFFICIAL].tokens).strip()


@pytest.mark.slow
def test_the_overhead_is_timed_on_a_users_model_and_file_or_on_random_weights(tmp_path):
    file = jsonl(tmp_path / "own.jsonl", [{"input": f"{i}", "output": "7"} for i in range(6)])
    own = dict(model=str(FIXTURES / "tiny-dream"), task="custom", task_file=file, gen_length=3)
    for options, compared in ((own, True), (dict(shape="toy", task="toy"), False)):
        figures = list(overhead.measure("cpu", queries=2, **options))
        against_static = {x.name for x in figures if x.baseline == overhead.STATIC}
        assert {overhead.EXACT, overhead.FAST} < against_static
        assert any("equal answers" in x.name for x in figures) == compared


@pytest.mark.slow
def test_a_routes_memory_counts_all_of_its_placements_and_its_own_kv_cache():
    _, *figures = memory.measure("cpu", "llada-eighth", "gsm8k")
    peaks = [figure.value * 2**20 for figure in figures]
    logits = 5 * 256 * SHAPES["llada-eighth"].vocab * 2
    assert logits < peaks[0] < 3 * logits
    assert all(cached > 1.2 * exact for exact, cached in zip(peaks[::2], peaks[1::2], strict=True))


def test_the_other_runtime_is_timed_on_one_placement_of_each_text(tmp_path):
    rows = [{"input": f"{y} {i}", "output": y} for y in "12" for i in range(4)]
    theirs, passes = watched(tiny())
    onnx_runtime.labelling(tiny(), theirs, jsonl(tmp_path / "texts.jsonl", rows), 3)
    assert sum(map(len, passes)) == 3
    assert onnx_runtime.one_pass(tiny(), theirs, 20, 1).value > 0


@pytest.mark.slow
def test_stored_and_replayed_grades_are_those_of_live_routes(tmp_path, monkeypatch):
    monkeypatch.setattr(beds, "SEARCHES", {"beam": Beam(1, 1 / 16)})
    bed = beds.Bed.of("constructed", 6, "cpu", tmp_path)
    run = bed.exact_run()
    assert outcomes(run)["Vote"] == bed.grades("vote", vote="cipher")
    assert outcomes(run)["Vanilla"] == bed.grades("last", positions=[-1])
    assert outcomes(run)["Vanilla"] != outcomes(run)["Vote"]
    replayed = beds.searches(run, 0.5)["beam"]
    assert replayed.grades == bed.grades("beam", search=beds.SEARCHES["beam"])


def test_no_pocket_query_is_asked_twice(tmp_path):
    sets = beds.Bed.of("cipher", 10, "cpu", tmp_path).sets
    assert [len(queries) for _, queries in sets] == [4, 3, 3]
    assert len({row["input"] for _, queries in sets for row in queries}) == 10


def test_fewer_bits_move_the_predictions_further():
    text, kinds = "Question: 7 + 5? " * 30, ["int8", "w8a8", "fp8"]
    figures = rounding.errors(FIXTURES / "tiny-llada", text, 32, 2, kinds)
    int8, w8a8, fp8 = (figure.value for figure in figures if "KL" in figure.name)
    assert 0 < int8 < w8a8 < fp8


def test_the_plain_bound_estimates_the_exact_one():
    model, context, answer = tiny(), [5, 6], [70, 301, 95]
    torch.manual_seed(0)
    found = likelihood.plain_bound(plain_twin(model.forward), model, context, answer, 240)
    assert found == pytest.approx(log_likelihood(model, Prompt(context), answer), rel=0.03)


def test_the_calibration_error_weighs_each_bin_by_its_rows():
    confidence, right = np.array([0.55, 0.55, 0.55, 1.0]), np.array([True, True, False, False])
    assert classifier.calibration_error(confidence, right) == pytest.approx((0.35 + 1) / 4)


def test_the_classifiers_pools_differ_and_hold_no_test_row(tmp_path):
    for _, pools, test in classifier.cases(toy_data.write(tmp_path), [16], 4, 2):
        assert pools[0] != pools[1]
        assert not {*test} & {*pools[0], *pools[1]}


@pytest.mark.slow
def test_real_schemas_are_counted_as_taken_and_their_answers_as_valid(tmp_path):
    (folder := tmp_path / "schemas/mine").mkdir(parents=True)
    for i, schema in enumerate([{"const": 1}, {"const": 1, "not": {"const": 1}}, {"$ref": "a"}]):
        (folder / f"{i}.json").write_text(json.dumps(schema))
    mine, _, invalid = schemas.measure("cpu", tmp_path, length=4)
    assert (mine.value, mine.baseline) == (2, "3 schemas")
    assert (invalid.value, invalid.baseline) == (0, "2 parsed, of 4 that ended; 0 unjudged")
    assert schemas.verdict({"const": 1}, 2) == "Invalid"
