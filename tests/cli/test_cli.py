import json
import re
import subprocess
import sys
import warnings

import pytest

import dllm_fast
from dllm_fast import Beam, Calibration, Sampler, route
from dllm_fast.cli import progress
from dllm_fast.models.forward import kv_cache
from dllm_fast.ops import native
from tests.scripted import EXAMPLES, saying
from tests.support import FIXTURES, MODEL, jsonl, tiny


@pytest.fixture
def examples(tmp_path):
    rows = [{"input": x, "output": y} for x, y in EXAMPLES]
    return ["--examples", jsonl(tmp_path / "examples.jsonl", rows)]


def test_options_reach_route(cli, examples):
    options = ["--search", "beam", "--keep", 1, "--after", "1/2", "--order", "margin"]
    options += ["--template", r"{input}\n= {output}", "--temperature", 1, "--seed", 5]
    wanted = route(
        tiny(),
        "q",
        EXAMPLES,
        6,
        template="{input}\n= {output}",
        search=Beam(1, 0.5),
        sampler=Sampler(order="margin", temperature=1, seed=5),
    )
    printed = json.loads(cli("route", "q", *MODEL, *examples, *options, "--json"))
    assert printed == {"query": "q", **wanted.to_dict()}


def test_the_table_marks_the_winner_and_the_dropped(cli, examples):
    out = cli("route", "q", *MODEL, *examples, "--search", "beam")
    result = route(tiny(), "q", EXAMPLES, 6, search="beam")
    (line,) = (line for line in out.splitlines() if line.startswith(f"{result.position} *"))
    assert f"{result.placements[result.position].average_confidence:.4f} █" in line
    assert out.count("unfinished") == 3
    assert cli("route", "q", *MODEL, *examples, "--positions=-1").count("not tried") == 4


def test_a_models_text_is_no_markup_or_escape_code(cli, monkeypatch):
    ids = tiny().tokenizer.encode("[red]\x1b[2J", add_special_tokens=False)
    monkeypatch.setattr(dllm_fast, "load", lambda *_, **__: saying(tiny(), ids), raising=False)
    out = cli("route", "q", "--model", "hostile", "--gen-length", len(ids))
    assert out.count(r"[red]\x1b[2J") == 2


def test_a_spreadsheets_file_routes_as_a_clean_one(cli, examples, tmp_path):
    rows = "".join(f"{x}, {y} \r\n,\r\n" for x, y in EXAMPLES)
    (tmp_path / "saved.csv").write_bytes(f"\ufeffAsk,TELL\r\n{rows}".encode())
    saved = ["--examples", tmp_path / "saved.csv", "--input-key", "ask", "--output-key", "tell"]
    assert cli("route", "q", *MODEL, *saved) == cli("route", "q", *MODEL, *examples)


def test_shots_are_drawn_by_the_seed(cli, examples):
    def row(seed):
        out = cli("route", "q", *MODEL, *examples, "--shots", 2, "--seed", seed, "--json")
        assert len(json.loads(out)["placements"]) == 3
        return tuple(json.loads(out)["placements"][0]["input_ids"])

    assert row(0) == row(0)
    assert len({row(seed) for seed in range(4)}) > 1


def test_queries_stream_past_one_that_is_too_long(cli, examples, tmp_path):
    queries = jsonl(tmp_path / "q.jsonl", [{"input": x} for x in ("a", "z " * 5000, 7)])
    out = cli("route", "--queries", queries, *MODEL, *examples, error="1 of the queries")
    first, second, third = map(json.loads, out.splitlines())
    assert (first["text"], third["text"]) == tuple(route(tiny(), q, EXAMPLES, 6).text for q in "a7")
    assert "exceed the model's 4,096 tokens" in second["error"]
    assert "trace" not in first["placements"][0]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--template", "{input}"], "{output}"),
        (["--gen-length", 0], "gen_length"),
        (["--gen-length", 4096], "exceed the model's"),
        (["--backend", "tpu"], "unknown backend 'tpu'"),
        (["--device", "meta"], "device 'meta' can't be used"),
        (["--search", "race", "--checkpoints", "1/0"], "--checkpoints takes numbers"),
        (["--keep", 1], "--keep does not apply"),
        (["--positions", "first"], "--positions takes numbers"),
        (["--shots", 1], "with 0 examples"),
        (["--examples", "absent.csv"], "absent.csv"),
        (["--examples", FIXTURES / "README.md"], "README.md, line"),
        (["--queries", "q.csv"], "either a query or --queries"),
    ],
)
def test_bad_input_is_one_line(cli, arguments, cause):
    assert cli("route", "q", *MODEL, *arguments, error=cause) == ""


def test_long_work_shows_progress_and_short_work_none(capsys, monkeypatch):
    clock = iter([0, 0, 0.5, 100])
    monkeypatch.setattr(progress, "time", type("Clock", (), {"monotonic": lambda: next(clock)}))
    with progress.progress_bar("Decoding") as update:
        for share in (0, 0.01, 0.25):
            update(share)
    assert capsys.readouterr().err == "Decoding 25%, 0:05:00 left\n"


def test_calibrate_prints_the_searches_and_saves_what_route_accepts(cli, examples, tmp_path):
    queries = jsonl(tmp_path / "q.jsonl", [{"input": i} for i in range(9)])
    saved, command = tmp_path / "race.json", ["calibrate", "--queries", queries, *MODEL, *examples]
    out = cli(*command, "--out", saved)
    assert all(t.search in out for t in Calibration.load(saved).tradeoffs)
    assert "chosen" in cli("route", "q", *MODEL, *examples, "--search", saved)
    cli("route", "q", *MODEL, "--search", saved, error="shots 4, not 0")
    cli(*command, "--coverage", 0.99, error="too few queries")
    with warnings.catch_warnings(action="error"), pytest.raises(UserWarning, match="nothing to"):
        cli(*command, "--shots", 0)
    alone = json.loads(cli(*command, "--shots", 0, "--speedups", 1, "--json"))
    assert {(t["decodes"], t["agreement"]) for t in alone["tradeoffs"]} == {(1, 1)}
    assert alone["speedups"]
    cli(*command, "--out", queries, error="exists and is no calibration")


def test_the_version_needs_no_command(cli):
    assert cli("--version") == f"dllm-fast {dllm_fast.__version__}\n"


def test_doctor_fails_on_a_wrong_backend(cli, monkeypatch):
    assert "MISMATCH" not in cli("doctor")
    monkeypatch.setattr(native.Cpu, "unmask_step", lambda *_: None)
    assert "MISMATCH" in cli("doctor", error="")


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "dllm_fast", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "transformers", "numpy", "matplotlib"}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_doctor_runs_a_model_in_each_mode_and_catches_a_wrong_cache(cli, monkeypatch):
    command = "doctor", "--model", FIXTURES / "tiny-dream", "--device", "cpu"
    assert "cache block" in cli(*command)
    # Every layer now writes over the first one's keys and values.
    right = kv_cache.KVCache.by_layer
    monkeypatch.setattr(
        kv_cache.KVCache, "by_layer", lambda self, at: at.expand_as(right(self, at))
    )
    empty = kv_cache.empty_keys  # the other layers' ranges are never written, and might hold NaN
    monkeypatch.setattr(kv_cache, "empty_keys", lambda *sizes: empty(*sizes).zero_())
    out = cli(*command, error="")
    modes = re.findall(r"^(eager|compiled|cache \w+) .*% +(\w+)", out, re.MULTILINE)
    assert [result for _, result in modes] == ["ok", "ok", *["MISMATCH"] * 3]
