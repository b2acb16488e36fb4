"""A stored run that is damaged, mixed with another, or from another release."""

import json
import shutil
import tracemalloc

import pytest

from dllm_fast import Sampler
from dllm_fast.evaluation import read_run, runner
from dllm_fast.evaluation.experiment import plan_experiment
from tests.support import MODEL, ROOT, jsonl, tiny

SUMS = [{"question": f"{i}+{i}?", "answer": f"Add.\n#### {2 * i}", "note": "x"} for i in range(6)]


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(ROOT / "tests/stored/run-v1", tmp_path / "run")


def lines_of(folder):
    return [json.loads(line) for line in (folder / "records-0.jsonl").read_text().splitlines()]


def rewrite(folder, records, rank=0):
    lines = (json.dumps(record, separators=(",", ":")) + "\n" for record in records)
    (folder / f"records-{rank}.jsonl").write_text("".join(lines))


def edit_manifest(folder, change):
    manifest = json.loads((folder / "manifest.json").read_text())
    change(manifest)
    (folder / "manifest.json").write_text(json.dumps(manifest))


def test_nuls_in_a_trace_are_named(cli, stored):
    path = stored / "records-0.jsonl"
    path.write_bytes(path.read_bytes().replace(b"0.8037335", b"\0" * 9))
    cli("report", stored, error="records-0.jsonl, line 1 is damaged (it holds NUL bytes)")


def test_a_record_without_any_one_key_is_named(cli, stored):
    first, second = lines_of(stored)[:2]
    for part in (second, second["placements"][1]):
        for key in part.keys() - {"static_seconds"}:
            value = part.pop(key)
            rewrite(stored, [first, second])
            cli("report", stored, error="records-0.jsonl, line 2 is damaged")
            part[key] = value


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda r: r.update(position=7), "placement 7 is not finished"),
        (lambda r: r["placements"].pop(), "not those of a run with 2 shots"),
        (
            lambda r: r["placements"][0].update(correct="yes"),
            r"got `str` - at `\$.placements\[0\].correct`",
        ),
        (lambda r: r["traces"][1].pop("token_confidence"), "a trace has no 'token_confidence'"),
        (lambda r: r["traces"][1].update(unmask_step=[0, 9]), "placement 1 doesn't fit"),
        (lambda r: r["traces"][1].update(step_confidence=[1, None, 1]), "got `null`"),
        (lambda r: r["placements"][0].update(correct=None), "placement 0 has no 'correct'"),
        (lambda r: r.update(seconds=0), "> 0.0 - at `..seconds`"),
    ],
)
def test_a_wrong_value_is_named_with_its_line(stored, damage, cause):
    records = lines_of(stored)
    damage(records[2])
    rewrite(stored, records)

    def read_all():
        run = read_run(stored)
        return list(map(run.histories, run.scored))

    with pytest.raises(ValueError, match=rf"records-0\.jsonl, line 3 is damaged \(.*{cause}"):
        read_all()


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda m: m.pop("settings"), "Object missing required field `settings`"),
        (lambda m: m["settings"].pop("shots"), "Object missing required field `shots`"),
        (
            lambda m: m["settings"].update(sampler=None),
            "Expected `object`, got `null` - at `$.sampler`",
        ),
        (lambda m: m["data"].pop("source"), "Object missing required field `source` - at `$.data`"),
    ],
)
def test_a_damaged_manifest_is_named(cli, stored, damage, cause):
    edit_manifest(stored, damage)
    cli("report", stored, error=f"manifest.json is damaged: {cause}")


def test_records_that_contradict_a_version_1_run_are_named(cli, stored):
    records = lines_of(stored)
    rewrite(stored, records[:3], rank=1)
    assert len(read_run(stored).records) == 12  # a copy contradicts nothing
    rewrite(stored, [records[0] | {"input": "Chad"}], rank=1)
    cli("report", stored, error="records-1.jsonl, line 1: query 1 is stored otherwise in")
    rewrite(stored, [records[0] | {"id": 0}], rank=1)
    cli("report", stored, error="records-1.jsonl, line 1: this is not one of the run's 12 queries")


def test_another_runs_records_are_named_even_where_they_would_fit(cli, tmp_path):
    for name, order in (("a", "confidence"), ("b", "margin")):
        cli("eval", "cipher", *MODEL, "--limit", 2, "--order", order, "--out", tmp_path / name)
    rewrite(tmp_path / "a", lines_of(tmp_path / "a")[:1])
    rewrite(tmp_path / "a", lines_of(tmp_path / "b")[1:], rank=1)
    cli("report", tmp_path / "a", error="records-1.jsonl, line 1: the record's 'run' is not")


@pytest.fixture
def sums(cli, tmp_path):
    data = jsonl(tmp_path / "sums.jsonl", SUMS)
    command = ["eval", "gsm8k", "--data", data, "--shots", 2, *MODEL, "--out", tmp_path / "run"]
    cli(*command)
    return command


def test_an_unused_column_may_change_before_a_run_resumes(cli, sums, tmp_path):
    rewrite(tmp_path / "run", lines_of(tmp_path / "run")[:1])
    jsonl(tmp_path / "sums.jsonl", [row | {"note": "y", "new": 1} for row in SUMS])
    assert "4 of 4 queries scored" in cli(*sums)


@pytest.mark.parametrize("keep", [1, 4])
@pytest.mark.parametrize("older", [{"version": 1}, {"grader": 0}], ids=["format", "grader"])
def test_another_releases_run_is_not_resumed_and_still_opens(cli, sums, tmp_path, older, keep):
    folder = tmp_path / "run"
    edit_manifest(folder, lambda manifest: manifest.update(older))
    rewrite(folder, lines_of(folder)[:keep])
    before = {path: path.read_bytes() for path in folder.iterdir()}
    cli(*sums, error="was made by another release")
    assert {path: path.read_bytes() for path in folder.iterdir()} == before
    assert len(read_run(folder).records) == keep


@pytest.mark.slow
def test_resuming_and_reporting_hold_no_traces(cli, sums, tmp_path):
    records = lines_of(tmp_path / "run")
    for record in records:
        record["traces"][0]["step_confidence"] = [0.5] * 100_000
    rewrite(tmp_path / "run", records * 10)
    tracemalloc.start()
    try:
        options = {"gen_length": 6, "sampler": Sampler(seed=0)}
        job = plan_experiment("gsm8k", tmp_path / "run", options, data=sums[3], shots=2)
        runner.evaluate(job, tiny)
        run = read_run(job.folder)
        held, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert len(run.records) == 4
    assert held < 400_000  # one line
    assert peak < 4_000_000  # a quarter of the file
