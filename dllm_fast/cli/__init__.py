"""The `dllm-fast` command: its subcommands, and how it prints warnings and errors.

A subcommand imports torch and NumPy only once it runs, so that `--help` is quick.
"""

import io
import os
import sys
import warnings
from typing import Annotated

import typer

from dllm_fast import __version__
from dllm_fast.checks import SettingError, is_out_of_memory
from dllm_fast.cli import calibrate, chat, doctor, evaluate, report, reproduce, route, serve
from dllm_fast.cli.flags import flag_of
from dllm_fast.cli.help import CommandWithHeadings
from dllm_fast.cli.options import with_groups
from dllm_fast.formats.tables import printable
from dllm_fast.notices import announce_imports, hush_torchao

app = typer.Typer(
    help="Auto-ICL for masked-diffusion language models: put the query where the model is surest.",
    epilog="The manual begins at docs/index.md in the repository.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for name, module, pages in (
    ("route", route, "docs/routing.md, docs/labels.md and docs/files.md"),
    ("chat", chat, "docs/models.md"),
    ("serve", serve, "docs/serving.md"),
    ("calibrate", calibrate, "docs/routing.md and docs/speed.md"),
    ("eval", evaluate, "docs/evaluation.md"),
    ("report", report, "docs/evaluation.md"),
    ("reproduce", reproduce, "docs/evaluation.md"),
    ("doctor", doctor, "docs/troubleshooting.md"),
):
    epilog = f"For more, read {pages} in the repository."
    app.command(name, cls=CommandWithHeadings, epilog=epilog)(with_groups(module.command))


def _print_version(asked: bool) -> None:
    if asked:
        print(f"dllm-fast {__version__}")
        raise typer.Exit


@app.callback()
def _own_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Declare the flags that come before any subcommand."""


def _say(kind: str, message: object) -> None:
    """Print a warning or an error as a single line on standard error."""
    line = " ".join(part.strip() for part in str(message).splitlines())
    print(f"{kind}: {printable(line)}", file=sys.stderr)


def _run() -> None:
    try:
        app()
    finally:
        try:
            sys.stdout.flush()  # now, while a full disk can still be reported in one line
        except OSError as error:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes again
            raise OSError(f"can't write to standard output: {error.strerror}") from None


def main() -> None:
    warnings.showwarning = lambda message, *_, **__: _say("warning", message)
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):  # spell out what an ASCII terminal can't show
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with announce_imports(), hush_torchao():
            _run()
    except SettingError as error:
        flag = flag_of(error.setting)
        _say("error", f"{flag}: {error}" if flag else error)
    except (ValueError, OSError, ImportError) as error:
        _say("error", error)
    except (RuntimeError, MemoryError) as error:
        if type(error).__name__ in ("OutOfMemoryError", "RankFailed", "RowTooLarge"):
            _say("error", error)
        elif is_out_of_memory(error):
            _say("error", "out of memory; try --max-rows 1, or fewer examples or answer positions")
        else:
            raise
    sys.exit(1)  # only an error gets here, since typer ends every other run itself
