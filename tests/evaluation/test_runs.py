"""`eval` from end to end: what it stores, and what it survives."""

import dataclasses
import json
import math
import os
import shutil

import numpy as np
import pytest
from torch.multiprocessing import ProcessExitedException

from dllm_fast import Sampler, route
from dllm_fast.evaluation import evaluate, read_run, recording, runner, store
from dllm_fast.evaluation.experiment import plan_experiment
from tests.commands import on_two_ranks, run_command
from tests.ranks import spawn
from tests.scripted import watched
from tests.support import FIXTURES, MODEL, chatting, full_disk, jsonl, tiny

ROWS = [{"input": f"{i} + {i}", "output": 2 * i} for i in range(10)]


def command_in(folder):
    options = ["--data", jsonl(folder / "sums.jsonl", ROWS), "--shots", 2, "--temperature", 0.5]
    return lambda name: ["eval", "custom", *map(str, [*options, *MODEL, "--out", folder / name])]


@pytest.fixture
def command(tmp_path):
    return command_in(tmp_path)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    run_command(*command_in(folder)("whole"))
    return folder / "whole"


@pytest.fixture
def whole(finished, tmp_path):
    return results(shutil.copytree(finished, tmp_path / "whole"))


def results(folder):
    """Every line on the disk, so that a query stored twice shows."""
    lines = [line for path in folder.glob("*.jsonl") for line in path.read_bytes().splitlines()]
    records = map(json.loads, lines)
    return sorted((r["id"], r["position"], [p["text"] for p in r["placements"]]) for r in records)


def test_a_record_holds_what_route_returned(cli, command, tmp_path):
    cli(*command("run"), "--temperature", 0, "--limit", 5)
    run = read_run(tmp_path / "run")
    examples = run.manifest["examples"]
    assert len(run.records) == 5
    assert not {x for x, _ in examples} & {record["input"] for record in run.records}
    assert sum("static_seconds" in record for record in run.records) == recording.STATIC_TIMINGS
    for record in run.records:
        result, histories = route(tiny(), record["input"], examples, 6), run.histories(record)
        assert record["position"] == result.position
        for stored, p in zip(record["placements"], result.placements, strict=True):
            assert (stored["text"], stored["average_confidence"]) == (p.text, p.average_confidence)
            assert histories[p.position].unmask_step.tolist() == p.unmask_step
            assert histories[p.position].step_confidence == pytest.approx(p.trace.mean(1))


def killed_at_the_fourth_query(_, command):
    record = recording._record

    def dying(experiment, model, index, *rest):
        return os.kill(os.getpid(), 9) if index == 3 else record(experiment, model, index, *rest)

    recording._record = dying
    run_command(*command)


@pytest.mark.slow
def test_a_run_resumes_after_kill_9(cli, command, whole, tmp_path):
    with pytest.raises(ProcessExitedException, match="SIGKILL"):
        spawn(killed_at_the_fourth_query, (command("run"),), 1)
    assert results(tmp_path / "run") == whole[:3]
    cli(*command("run"))
    assert results(tmp_path / "run") == whole


@pytest.mark.parametrize("lost", [1, 2, 3, 4, 300])
def test_a_torn_last_line_is_redone_once(cli, command, whole, tmp_path, lost):
    path = tmp_path / "whole/records-0.jsonl"
    path.write_bytes(path.read_bytes()[:-lost])
    assert len(read_run(path.parent).records) == (8 if lost == 1 else 7)
    cli(*command("whole"))
    assert results(path.parent) == whole


def test_a_full_disk_loses_nothing_finished(cli, command, whole, tmp_path):
    with full_disk(5000):
        cli(*command("run"), error="finished queries are kept")
    assert 0 < len(read_run(tmp_path / "run").records) < 8
    cli(*command("run"))
    assert results(tmp_path / "run") == whole


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (["--shots", 3], "shots 2, not 3"),
        (["--order", "margin"], "order 'confidence', not 'margin'"),
        (["--model", FIXTURES / "tiny-dream"], "differs in its weights"),
        (["--search", "beam"], "'exhaustive', not 'beam'"),
        (["--dtype", "bfloat16"], "dtype"),
        (["--limit", 3], "limit"),
    ],
)
def test_other_settings_are_refused(cli, command, whole, tmp_path, change, cause):
    cli(*command("whole"), *change, error=cause)
    assert results(tmp_path / "whole") == whole


def test_changed_data_is_refused_and_a_moved_model_is_not(cli, command, whole, tmp_path):
    cli(*command("whole"), "--model", shutil.copytree(FIXTURES / "tiny-llada", tmp_path / "moved"))
    jsonl(tmp_path / "sums.jsonl", ROWS[1:])
    cli(*command("whole"), error="holds a run with data")
    assert results(tmp_path / "whole") == whole


def test_a_second_writer_is_refused(cli, command, tmp_path):
    with store.sole_writer(tmp_path / "run"):
        cli(*command("run"), error="another process is writing")


def test_a_damaged_line_is_named(cli, whole, tmp_path):
    path = tmp_path / "whole/records-0.jsonl"
    path.write_bytes(b"\0\0\n" + path.read_bytes())
    cli("report", path.parent, error="records-0.jsonl, line 1 is damaged")


def test_a_query_that_is_too_long_fails_alone(cli, command, tmp_path):
    pool = jsonl(tmp_path / "pool.jsonl", ROWS[:2])
    jsonl(tmp_path / "sums.jsonl", [{"input": "z " * 5000, "output": 1}, ROWS[5]])
    out = cli(*command("run"), "--pool", pool)
    assert "1 of 2 queries scored; 1 failed" in out
    assert "Query 0 failed: gen_length 6 and a" in out


def test_a_query_with_nan_logits_fails_alone(tmp_path):
    def forward(ids, positions):
        return tiny().forward(ids, positions) * (math.nan if ids.shape[1] > 100 else 1)

    data = jsonl(tmp_path / "data.jsonl", [{"input": "z " * 100, "output": 1}, ROWS[5]])
    job = plan_experiment("custom", tmp_path / "run", {"gen_length": 2}, data=data, shots=0)
    runner.evaluate(job, lambda: dataclasses.replace(tiny(), forward=forward))
    failed, scored = read_run(job.folder).records
    assert "NaN" in failed["error"]
    assert scored["placements"][0]["finished"]


def test_a_run_grows_with_its_limit_and_redoes_nothing(cli, command, whole, tmp_path):
    path, before = tmp_path / "run/records-0.jsonl", b""
    for limit, scored in ((["--limit", 2], 2), (["--limit", 5], 5), ([], 8)):
        assert f"{scored} of {scored} queries scored." in cli(*command("run"), *limit)
        assert path.read_bytes().startswith(before)
        before = path.read_bytes()
    assert results(path.parent) == whole
    assert read_run(path.parent).settings["limit"] is None


@pytest.mark.parametrize(("budget", "rows"), [(None, 5 * 3), (1, 3)])
def test_queries_share_passes_but_for_those_that_are_timed(tmp_path, budget, rows):
    model, passes = watched(tiny())
    data = [(digit, 1) for digit in range(10)]  # of one length, as this forward needs
    run = evaluate(model, data=data, shots=2, gen_length=2, token_budget=budget, out=tmp_path)
    assert max(map(len, passes)) == rows
    assert [(r["shared"], "static_seconds" in r) for r in run.records] == (
        [(False, True)] * 3 + [(True, False)] * 5
    )
    for record in run.records:
        record |= {"seconds": 1} if record["shared"] else {"seconds": 6, "static_seconds": 2}
    cost = run.summary()["cost"]
    assert (cost["seconds"], cost["shared_seconds"], cost["ratio_to_static"]) == (6, 1, 3)


@pytest.mark.parametrize("place", [0, 4])
def test_a_query_that_ran_out_of_memory_is_tried_again(tmp_path, place):
    def forward(ids, positions):
        if ids.shape[1] > 100:
            raise RuntimeError("CUDA out of memory")
        return tiny().forward(ids, positions)

    data = [*ROWS[:place], {"input": "z " * 100, "output": 1}, *ROWS[place:6]]
    how = dict(data=data, shots=0, gen_length=3, out=tmp_path)
    with pytest.raises(MemoryError, match=f"query {place}: out of memory.*tries again"):
        evaluate(dataclasses.replace(tiny(), forward=forward), **how)
    assert len(read_run(tmp_path).records) == 6
    assert len(evaluate(tiny(), **how).scored) == 7


def test_half_an_emoji_is_named_before_the_run_starts(cli, command, tmp_path):
    jsonl(tmp_path / "sums.jsonl", [*ROWS, {"input": "\ud83d", "output": 1}])
    cli(*command("run"), error="sums.jsonl, line 11: 'input' is not valid Unicode")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("options", "stop"),
    [({}, ("\n\n",)), ({"separator": "\n--\n"}, ("\n--\nInput:\n",)), ({"chat": True}, ("\n\n",))],
)
def test_a_tasks_stop_strings_follow_its_frame(tmp_path, options, stop):
    job = plan_experiment("sudoku", tmp_path, options, limit=1)
    assert job.plan(chatting("dream"), None).prompt.stop == stop


def test_mbpp_needs_consent(cli, tmp_path):
    cli("eval", "mbpp", *MODEL, "--out", tmp_path / "run", error="--allow-code-execution")
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_ranks_resume_one_processs_run_with_its_results(command, whole, tmp_path):
    path = tmp_path / "whole/records-0.jsonl"
    path.write_bytes(b"".join(path.read_bytes().splitlines(keepends=True)[:3]) + b'{"id":')
    assert on_two_ranks(command("whole"), tmp_path).count("8 of 8 queries scored") == 1
    assert len((path.parent / "records-1.jsonl").read_bytes().splitlines()) == 2
    assert results(path.parent) == whole


def test_python_records_attention_flow_as_the_command_does(cli, command, tmp_path):
    cli(*command("a"), "--temperature", 0, "--limit", 2, "--attention", 1)
    run = evaluate(
        tiny(), data=ROWS, shots=2, gen_length=6, limit=2, attention=1, out=tmp_path / "b"
    )
    assert run.records[0]["attention"] == read_run(tmp_path / "a").records[0]["attention"]
    assert "attention" not in run.records[1]


def test_numpy_numbers_are_stored_as_plain_ones_and_resume(tmp_path):
    def run(real, whole):
        sampler = Sampler(temperature=real(0.5), top_k=whole(3))
        how = dict(shots=whole(1), limit=whole(2), seed=whole(1), gen_length=whole(2))
        return evaluate(tiny(), data=ROWS, sampler=sampler, out=tmp_path, **how)

    assert run(np.float32, np.int64).records == run(float, int).records
