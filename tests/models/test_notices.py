"""What standard error shows while a model loads."""

import io
import subprocess
import sys
import threading

import pytest

import dllm_fast
from dllm_fast import notices
from dllm_fast.models.checkpoints.origin import Origin
from tests.support import FIXTURES, small, tiny


class Terminal(io.StringIO):
    def isatty(self):
        return True


Notebook = type("OutStream", (io.StringIO,), {"__module__": "ipykernel.iostream"})


@pytest.mark.parametrize(
    ("stream", "patience", "told"),
    [(Terminal, 0, True), (Notebook, 0, True), (io.StringIO, 0, False), (Terminal, 60, False)],
)
def test_a_slow_load_is_named_to_a_person_only(stream, patience, told, monkeypatch):
    load, of, folder, timers = dllm_fast.load, Origin.of, FIXTURES / "tiny-llada", []

    class Timer(threading.Timer):
        def start(self):
            timers.append(self)
            super().start()

    def slowly(*arguments):
        for timer in timers:
            timer.join(5 if patience == 0 else 0)
        return of(*arguments)

    monkeypatch.setattr(threading, "Timer", Timer)
    monkeypatch.setattr(Origin, "of", slowly)
    monkeypatch.setattr(notices, "_PATIENCE", patience)
    monkeypatch.setattr(sys, "stderr", stream())
    load(folder, "cpu")
    assert sys.stderr.getvalue() == f"Loading {folder}...\n" * told


@pytest.mark.slow
def test_torchao_says_nothing_when_transformers_imports_it(tmp_path, monkeypatch):
    small("bert", pad_token_id=0).save_pretrained(tmp_path)
    tiny("dream").tokenizer.save_pretrained(tmp_path)
    monkeypatch.setenv("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    program = f"import dllm_fast, sys; dllm_fast.load({str(tmp_path)!r}); print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert ("torchao" in done.stdout.split(), done.stderr) == (True, "")
