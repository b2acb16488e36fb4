"""A stored run that is damaged, mixed with another, or older than a correction."""

import json
import shutil
import tracemalloc

import pytest

from dllm_fast import Sampler
from dllm_fast.evaluation import read_run, runner
from dllm_fast.evaluation.experiment import plan_experiment
from tests.scripted import watched
from tests.support import MODEL, ROOT, jsonl, text_of, tiny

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


def as_version_1(folder, keep):
    """Leaves the first `keep` records."""
    edit_manifest(folder, lambda m: (m.pop("run"), m.pop("grader"), m.update(version=1)))
    rewrite(folder, [{k: v for k, v in r.items() if k != "run"} for r in lines_of(folder)[:keep]])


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


def test_version_1_resumes_on_its_digest_of_every_column(cli, sums, tmp_path):
    as_version_1(tmp_path / "run", keep=1)
    # As the release that wrote version 1 computed it:
    digest = "3069a59480fed2c609f50bd9f71b565410b7501d87fc9d56321906bfe181d914"
    edit_manifest(tmp_path / "run", lambda m: m["data"].update(digest=digest))
    assert "4 of 4 queries scored" in cli(*sums)
    jsonl(tmp_path / "sums.jsonl", [row | {"note": "y"} for row in SUMS])
    cli(*sums, error="that run counted every column")


@pytest.mark.parametrize("keep", [1, 4])
def test_a_corrected_grader_never_mixes_with_grades_that_it_would_change(cli, sums, tmp_path, keep):
    as_version_1(tmp_path / "run", keep)
    records = lines_of(tmp_path / "run")
    records[0]["placements"][0] |= {"text": "#### Step 1\nIt is 42.", "answer": "1"}
    rewrite(tmp_path / "run", records)
    if keep == 4:  # finished, so nothing would be mixed
        assert "4 of 4 queries scored" in cli(*sums)
    else:
        cli(*sums, error="gsm8k's grader has changed since")
    assert lines_of(tmp_path / "run") == records


def test_version_1_goes_on_with_the_prompt_that_it_began_with(tmp_path):
    job = plan_experiment("countdown", tmp_path, {"gen_length": 2}, limit=2, shots=0)

    def last_prompt():
        model, passes = watched(tiny())
        with pytest.warns(UserWarning, match="2 of 2 gold answers don't fit gen_length 2"):
            runner.evaluate(job, lambda: model)
        masked = [text_of(model, rows[0]) for rows in passes if rows[0].count(model.mask_id) == 2]
        return masked[-1]

    assert last_prompt().endswith("Output: __\n\n")
    as_version_1(tmp_path, keep=1)
    assert last_prompt().endswith("Output:__\n\n")


def test_version_1_grows(cli, sums, tmp_path):
    shutil.rmtree(tmp_path / "run")
    cli(*sums, "--limit", 2)
    as_version_1(tmp_path / "run", keep=2)
    assert "3 of 3 queries scored" in cli(*sums, "--limit", 3)
    assert read_run(tmp_path / "run").manifest["version"] == 1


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
