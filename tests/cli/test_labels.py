"""`route --fit`, and how the commands draw examples from a pool of labels."""

import csv
import json

import pytest

from dllm_fast import Classifier
from dllm_fast.cli import progress
from dllm_fast.cli.options import ExampleOptions
from dllm_fast.evaluation.selection import select
from dllm_fast.tasks import get_task
from tests.classifier.pools import pocket, pool
from tests.commands import stop_after
from tests.support import MODEL, jsonl

TEXTS, LABELS = pool(18)
NEW, GOLDS = pool(6, seed=1)
ROWS = [{"input": x, "output": y} for x, y in zip(TEXTS, LABELS, strict=True)]


@pytest.fixture
def files(tmp_path):
    queries = jsonl(tmp_path / "q.jsonl", [{"id": i, "input": x} for i, x in enumerate(NEW)])
    examples = jsonl(tmp_path / "pool.jsonl", ROWS)
    return "route", "--model=pocket", "--examples", examples, "--queries", queries


def table(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_fit_writes_the_classifiers_labels_in_the_columns_of_choices(cli, files, tmp_path):
    cli(*files, "--fit", "--out", tmp_path / "fit.csv")
    cli(*files, "--choices=grid,sum,word", "--shots=3", "--out", tmp_path / "choices.csv")
    rows, fitted = table(tmp_path / "fit.csv"), Classifier(pocket()).fit(TEXTS, LABELS)
    assert list(rows[0]) == list(table(tmp_path / "choices.csv")[0])
    assert [row["answer"] for row in rows] == GOLDS
    for row, wanted in zip(rows, fitted.predict_proba(NEW), strict=True):
        assert [float(row[f"p({x})"]) for x in fitted.classes_] == pytest.approx(wanted, abs=1e-4)
        assert float(row["confidence"]) == pytest.approx(wanted.max(), abs=1e-4)
        assert int(row["position"]) == fitted.position_


def test_fit_labels_a_lone_query(cli, files):
    assert cli(*files[:4], "--fit", "--positions=-1", "12 + 555").startswith("sum\n")


def test_fit_resumes_only_with_the_same_pool_and_settings(cli, files, monkeypatch, tmp_path):
    command = [*files, "--fit", "--positions=-1", "--token-budget=1", "--out"]
    cli(*command, whole := tmp_path / "whole.csv")
    command.append(out := tmp_path / "out.csv")
    stop_after(
        2, cli, monkeypatch, *command, after="Fitted 3 class(es) on 18 rows; 100% were right"
    )
    for flag, cause in {
        f"--examples={jsonl(tmp_path / 'less.jsonl', ROWS[1:])}": "examples",
        "--seed=1": "seed",
        "--shots=3": "shots",
        "--instruction=Sort.": "instruction",
        "--no-chat": "chat",
    }.items():
        cli(*command, flag, error=f"this command differs in its {cause}")
    cli(*command)
    assert out.read_bytes() == whole.read_bytes()


def test_fit_fails_a_row_that_it_can_not_honour_and_goes_on(cli, files, tmp_path):
    own = [{"choices": ["a", "b"]}, {"examples": [["a", "b"]]}, {"input": " "}, {}]
    queries = jsonl(tmp_path / "own.jsonl", [{"input": NEW[0]} | row for row in own])
    out = cli(
        *files, "--fit", "--positions=-1", "--queries", queries, error="3 of the", after="Fitted"
    )
    choices, examples, empty, plain = map(json.loads, out.splitlines())
    assert "line 1: the row brings its own choices" in choices["error"]
    assert "line 2: the row brings its own examples" in examples["error"]
    assert "empty" in empty["error"]
    assert plain["text"] == GOLDS[0]


@pytest.mark.parametrize(
    "flag", ["--choices=a,b", "--gen-length=4", "--no-share-examples", "--search=beam", "--like=x"]
)
def test_fit_refuses_a_flag_that_it_would_ignore(cli, files, flag):
    cli(*files, "--fit", flag, error=flag.split("=")[0].replace("no-", ""))


def test_fit_needs_examples(cli):
    cli("route", "--model=pocket", "--fit", "text", error="give their file as --examples")


def test_shots_cover_every_class_when_they_can(tmp_path):
    rows = [{"input": i, "output": "abc"[max(0, i - 17)]} for i in range(20)]  # b and c are rare
    path = jsonl(tmp_path / "pool.jsonl", rows)
    for seed in range(5):
        three, five = (ExampleOptions(examples=path, shots=n).draw(seed, {})[0] for n in (3, 5))
        assert sorted(label for _, label in three) == ["a", "b", "c"]
        assert set(three) < set(five)
        assert {
            label for _, label in select(get_task("custom"), data=path, seed=seed).examples
        } == {*"abc"}


def test_a_large_pool_is_not_routed_unless_that_was_asked_for(cli, tmp_path):
    path = jsonl(tmp_path / "pool.jsonl", [{"input": i, "output": i % 2} for i in range(33)])
    command = "route", "7", *MODEL[:2], "--choices=0,1", "--examples", path
    cli(*command, error="34 long placements of each query, and more than 33 must be asked for")
    cli(*command, error="give --shots N to draw N of them, or use route --fit")
    assert "\n33 * " in cli(*command, "--positions=-1")
    evaluate = "eval", "custom", *MODEL, "--examples", path, "--out", tmp_path / "run"
    queries = jsonl(tmp_path / "q.jsonl", [{"input": "x", "output": 1}])
    cli(*evaluate, "--data", queries, error="give the file as --pool, with --shots N")
    assert len(ExampleOptions(examples=path, shots=33).draw(0, {})[0]) == 33


@pytest.mark.parametrize(
    ("flags", "last"), [((), "Answered 6 rows"), (("--out=a.csv",), "Answered 100% (6 rows)")]
)
def test_a_long_file_tells_a_log_of_its_progress(cli, files, monkeypatch, tmp_path, flags, last):
    lines, clock = [], iter(range(0, 10_000, 100))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(progress, "time", type("Clock", (), {"monotonic": lambda: next(clock)}))
    monkeypatch.setattr(progress, "print", lambda text, **_: lines.append(text), raising=False)
    cli(*files, "--choices=grid,sum,word", "--shots=3", "--positions=-1", *flags)
    assert len(lines) == 5
    assert lines[-1].startswith(last)
