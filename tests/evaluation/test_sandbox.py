import subprocess
import tempfile
import time

import pytest

from dllm_fast.tasks.sandbox import runs_to_end


@pytest.fixture(autouse=True)
def leaves_no_file(tmp_path, monkeypatch):
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    yield
    assert list(scratch.iterdir()) == []


def ends_soon(pid):
    """A zombie counts as ended: it only waits for init to collect it."""
    deadline = time.monotonic() + 5
    while time.monotonic() < deadline:
        state = subprocess.run(["ps", "-o", "stat=", "-p", pid], capture_output=True, text=True)
        if state.stdout.strip()[:1] in ("", "Z"):
            return True
        time.sleep(0.05)
    return False


def test_parts_share_one_module():
    assert runs_to_end("def double(x): return 2 * x", "assert double(2) == 4")
    assert not runs_to_end("def double(x): return 2 + x", "assert double(3) == 6")


def test_an_unfinished_part_cannot_swallow_the_next():
    assert not runs_to_end("f = lambda: \\", "1 / 0")


THREADS = """
import threading
gate = threading.Barrier(33)
for _ in range(32):
    threading.Thread(target=lambda: (bytearray(4096), gate.wait())).start()
gate.wait()
"""


@pytest.mark.parametrize(
    "program",
    [
        pytest.param(THREADS, id="32 threads"),
        "import sys; sys.stdout.close()",
        "import os; print(1); os.close(1)",
        "import sys; sys.stdout = None",
        "import os; os.rmdir(os.getcwd())",
        "import os; os.mkdir = None",
        "import os; os.makedirs('a/b'); os.chmod('a', 0)",
        "import os\nfor _ in range(1500): os.mkdir('deep'); os.chdir('deep')",
    ],
)
def test_an_unusual_program_is_judged_by_its_tests(program):
    assert runs_to_end(program, "assert True")
    assert not runs_to_end(program, "assert False")


def test_a_main_guard_is_not_entered():
    assert runs_to_end("if __name__ == '__main__':\n    input()")


@pytest.mark.parametrize(
    "program",
    [
        "import sys; sys.exit(0)",
        "import os; os._exit(0)",
        "import os; os.abort()",
        "input()",
        "def f(): f()\nf()",
        "x = '\0'",
        "x = '\ud800'",
    ],
    ids=ascii,
)
def test_a_program_that_stops_early_is_wrong(program):
    assert not runs_to_end(program, "assert True")


@pytest.mark.parametrize("program", ["while True: pass", "import time; time.sleep(60)"])
def test_a_program_is_stopped_at_the_time_limit(program):
    start = time.monotonic()
    assert not runs_to_end(program, seconds=0.3)
    assert time.monotonic() - start < 1.9  # the fallback limit on CPU time is 2 s


@pytest.mark.parametrize(
    ("program", "small", "large"),
    [
        ("x = bytes({})", 1 << 20, 2 << 30),
        ("print('x' * {})", 1 << 10, 2 << 20),
        ("import pathlib; pathlib.Path('out').write_text('x' * {})", 1 << 10, 2 << 20),
    ],
)
def test_memory_and_output_are_limited(program, small, large, capfd):
    assert runs_to_end(program.format(small))
    assert not runs_to_end(program.format(large))
    assert capfd.readouterr() == ("", "")


def test_a_program_sees_neither_our_environment_nor_our_folder(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "made-up")
    assert runs_to_end(
        "import os",
        "assert 'HF_TOKEN' not in os.environ",
        "assert os.listdir() == [] and os.path.samefile('.', os.path.expanduser('~'))",
        "import tempfile; tempfile.mkstemp(); assert os.listdir()",
    )


@pytest.mark.parametrize(
    ("ending", "finishes"), [("pass", True), ("os._exit(0)", False), ("time.sleep(60)", False)]
)
def test_a_programs_children_end_with_it(tmp_path, ending, finishes):
    note = tmp_path / "pid"
    spawn = (
        "import os, pathlib, subprocess, time\n"
        f"pathlib.Path({str(note)!r}).write_text(str(subprocess.Popen(['sleep', '30']).pid))"
    )
    assert runs_to_end(spawn, ending, seconds=2) is finishes
    assert ends_soon(note.read_text())
