"""Ways to run the command: plainly, cut short, or in forked ranks."""

import contextlib
import os
import socket

from typer.testing import CliRunner

from dllm_fast.cli import app
from dllm_fast.formats.answers import AnswerFile
from tests.ranks import spawn


def run_command(*arguments):
    result = CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def stop_after(rows, cli, monkeypatch, *command, after=None):
    def write(*arguments):
        written.append(original(*arguments))
        if len(written) == rows:
            raise OSError("stopped")

    original, written = AnswerFile.write, []
    with monkeypatch.context() as patch:
        patch.setattr(AnswerFile, "write", write)
        cli(*command, error="stopped", after=after)


def _rank(rank, port, command, folder, prepare):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    prepare()
    (folder / f"stdout-{rank}").write_text(run_command(*command))


def on_two_ranks(command, folder, prepare=contextlib.nullcontext):
    """With the variables that torchrun sets. Returns all that the ranks printed."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        _, port = probe.getsockname()
    spawn(_rank, (port, command, folder, prepare), 2)
    return "".join(path.read_text() for path in folder.glob("stdout-*"))
