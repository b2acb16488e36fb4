"""The command on users' text, on a small terminal, and short of disk, memory or context."""

import io
import json
import shutil
import subprocess
import sys
from unittest.mock import Mock

import numpy as np
import pytest
import torch

import dllm_fast
from dllm_fast import Model, Prompt, Router
from dllm_fast.cli import main
from dllm_fast.engine import budget
from dllm_fast.evaluation import read_run
from dllm_fast.evaluation.runs import StoredHistories
from dllm_fast.formats.files import write_whole
from dllm_fast.search.calibration import fit
from tests.scripted import saying
from tests.support import MODEL, ROOT, full_disk, jsonl, text_of, tiny

STORED = ROOT / "tests/stored/run-v1"


def warnings_of(capsys, monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["dllm-fast", *map(str, arguments)])
    with pytest.raises(SystemExit, match="0"):
        main()
    return capsys.readouterr().err.splitlines()


def test_an_instruction_is_literal_and_a_template_has_escapes(cli):
    wording = ["--instruction", r"Use \times\n", "--template", r"{input}\t\\t{output}"]
    (placement,) = json.loads(cli("route", "q", *MODEL, *wording, "--json"))["placements"]
    assert text_of(tiny(), placement["input_ids"]) == "Use \\times\\n\n\nq\t\\t______"
    assert " ".join(cli("route", "--help").split()).count(r"\\ for a backslash") == 3


@pytest.mark.usefixtures("cli")
def test_golds_that_cannot_fit_are_counted(capsys, monkeypatch, tmp_path):
    data = jsonl(tmp_path / "a.jsonl", [{"input": n, "output": "7" * n} for n in (5, 6, 7, 9)])
    command = ["eval", "custom", "--data", data, "--shots", 0, "--out", tmp_path / "run"]
    assert warnings_of(capsys, monkeypatch, *command, *MODEL) == [
        "warning: 2 of 4 gold answers don't fit gen_length 6; the longest needs --gen-length 9"
    ]


def test_queries_come_from_standard_input_and_their_traces_never_become_lists(cli, monkeypatch):
    sizes, to_dict = [], dllm_fast.Placement.to_dict
    monkeypatch.setattr(
        dllm_fast.Placement, "to_dict", lambda p: sizes.append(np.size(p.trace)) or to_dict(p)
    )
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"Twice 8?\n9 - 3\n")))
    lines = cli("route", "--queries", "-", *MODEL).splitlines()
    assert [json.loads(line)["query"] for line in lines] == ["Twice 8?", "9 - 3"]
    assert sizes == [0, 0]


@pytest.mark.parametrize("command", ["route", "calibrate", "eval"])
def test_too_many_examples_are_refused_once(cli, tmp_path, command):
    rows = [{"input": f"{i} " + "z " * 100, "output": i} for i in range(51)]
    data = jsonl(tmp_path / "a.jsonl", rows)
    arguments = ["--queries", data, "--examples", data]
    if command == "eval":
        arguments = ["custom", "--data", data, "--out", tmp_path / "run"]
    assert cli(command, *arguments, "--shots", 50, *MODEL, error="--shots draws fewer") == ""


def test_an_ascii_terminal_gets_its_answer(cli, monkeypatch):
    ids = tiny().tokenizer.encode("Lomé", add_special_tokens=False)
    monkeypatch.setattr(dllm_fast, "load", lambda *_, **__: saying(tiny(), ids), raising=False)
    terminal = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", terminal)
        cli("route", "q", "--model", "accented", "--gen-length", len(ids))
    shown = terminal.buffer.getvalue().decode()
    assert shown.startswith("Lom\\xe9\n")
    assert "########" in shown


@pytest.mark.parametrize("allocate", [torch.empty, bytearray], ids=["torch", "python"])
def test_running_out_of_memory_is_one_line(cli, monkeypatch, allocate):
    monkeypatch.setattr(dllm_fast, "load", lambda *_, **__: allocate(2**58), raising=False)
    cli("route", "q", "--model", f"huge {allocate}", error="out of memory; try --max-rows 1")


def test_traces_that_cannot_fit_are_refused_before_they_are_allocated(monkeypatch):
    monkeypatch.setattr(budget, "host_memory", lambda: 2**30)
    model, prompt = Model(mask_id=0), Prompt([1], [[2]] * 9)
    with pytest.raises(ValueError, match=r"10 placements, 4,096 steps .* need 1\.3 GiB"):
        Router(model, prompt, gen_length=4096)  # 10 x 4096 x 4097 float32s, twice
    assert not Router(model, prompt, gen_length=4096, positions=[0]).done


@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("race.json", ["calibrate", "--run", STORED, "--out"]),
        ("a.html", ["report", STORED, "--html"]),
    ],
)
def test_a_full_disk_keeps_the_old_file(cli, monkeypatch, tmp_path, name, command):
    monkeypatch.setattr("dllm_fast.analysis.page.charts", lambda runs: [])
    cli(*command, path := tmp_path / name)
    path.write_text(old := path.read_text() + "\n")
    with full_disk(500):
        cli(*command, path, error="the old file is kept")
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_text() == old


@pytest.mark.parametrize(
    ("name", "command", "out"),
    [
        ("a.json", ["calibrate", "--run", STORED, "--out"], "a.json"),
        ("a.html", ["report", STORED, "--html"], "a.html"),
        ("report.html", ["reproduce", "--model=absent", "--tasks=sudoku", "--out"], ""),
        ("manifest.json", ["eval", "cipher", "--limit=1", *MODEL, "--out"], ""),
        ("records-0.jsonl", ["eval", "cipher", "--limit=1", *MODEL, "--out"], ""),
    ],
)
def test_no_command_replaces_a_file_of_the_users(cli, tmp_path, name, command, out):
    notes = '{"notes": "on my dllm-fast calibration and my dllm-fast report"}'
    (tmp_path / name).write_text(notes)
    cli(*command, tmp_path / out, error=str(tmp_path))
    assert (tmp_path / name).read_text() == notes


def test_a_calibration_is_saved_over_a_calibration_and_nothing_else(tmp_path):
    old = shutil.copy(STORED.with_name("calibration-v1.json"), tmp_path / "old.json")
    calibration = dllm_fast.Calibration.load(STORED.with_name("calibration-v3.json"))
    calibration.save(old)
    assert dllm_fast.Calibration.load(old) == calibration
    (mine := tmp_path / "mine.json").write_text("{}")
    with pytest.raises(ValueError, match="exists and is no calibration"):
        calibration.save(mine)
    assert mine.read_text() == "{}"


def test_route_marks_an_answer_that_ran_out_of_masks(cli, monkeypatch):
    ids = tiny().tokenizer.encode("777", add_special_tokens=False)
    for name, tokens in (("cut", ids), ("whole", [*ids, tiny().eos_ids[0]])):
        monkeypatch.setattr(dllm_fast, "load", Mock(return_value=saying(tiny(), tokens)))
        shown = cli("route", "q", "--model", f"saying {name}", "--gen-length", len(tokens))
        assert shown.startswith("777\n")
        marks = "777 [out of masks]", "may be cut short; raise --gen-length"
        assert [mark in shown for mark in marks] == [name == "cut"] * 2


def test_a_file_that_is_written_again_keeps_its_link_and_its_mode(tmp_path):
    (target := tmp_path / "target").touch(0o600)
    (link := tmp_path / "link").symlink_to(target)
    write_whole(link, "é")
    assert (target.read_bytes(), target.stat().st_mode & 0o777) == (b"\xc3\xa9", 0o600)


def test_a_table_that_meets_a_full_disk_is_one_line(tmp_path):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (10, 10))"
    program = f"from dllm_fast.cli import main; {limit}; main()"
    with (tmp_path / "table.csv").open("w") as out:
        command = [sys.executable, "-EB", "-c", program, "report", STORED, "--csv"]
        done = subprocess.run(command, stdout=out, stderr=subprocess.PIPE, text=True, cwd=ROOT)
    assert done.returncode == 1
    assert done.stderr == "error: can't write to standard output: File too large\n"


def test_calibrating_on_a_run_tells_its_progress():
    run, shares = read_run(STORED), []
    fit(StoredHistories(run), run.conditions, 0.9, progress=shares.append)
    assert len(shares) == 2 * 12
    assert shares == sorted(set(shares))
    assert shares[-1] == pytest.approx(1)
