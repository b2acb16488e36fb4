"""The examples of the README and the manual run, and print what they say.

LLaDA stands in them as users would write it. Here it is the tiny checkpoint, on small runs.
"""

import contextlib
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.serving.running import serving
from tests.support import FIXTURES, ROOT
from tools import commands as commands_page
from tools import reference

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
LLADA = "GSAI-ML/LLaDA-8B-Base"
SERVED = "http://127.0.0.1:8000/v1"  # stands for the page's first `serve`, on a free port
SMALLER = {"eval": ["--limit=9", "--gen-length=4"], "reproduce": ["--quick", "--tasks=sudoku"]}
FEWER = {"--limit": "--limit=2", "--speedups": "--speedups=1"}  # the last flag wins


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("dllm-fast")]


def pages(wanted):
    return pytest.mark.parametrize("page", list(filter(wanted, PAGES)), ids=lambda page: page.name)


@pytest.fixture(autouse=True)
def _in_a_checkout(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    shutil.copytree(FIXTURES / "tiny-llada", tmp_path / LLADA)  # a folder goes before a hub id
    monkeypatch.chdir(tmp_path)


@pytest.mark.slow
@pages(lambda page: blocks(page, "python"))
def test_python_prints_what_its_comments_say(page, capsys):
    code = "".join(blocks(page, "python"))
    with contextlib.ExitStack() as stack:
        if SERVED in code:
            flags = next(line[1:] for line in commands(page) if line[0] == "serve")
            code = code.replace(SERVED, stack.enter_context(serving(*flags)).url)
            capsys.readouterr()
        exec(compile(code, str(page), "exec"), {})
    assert capsys.readouterr().out.splitlines() == re.findall(r"^ *print\(.*\)  # (.*)", code, re.M)


@pytest.mark.slow
@pytest.mark.usefixtures("one_image_of_each_kind")
@pages(commands)
def test_commands_succeed(page, cli):
    for arguments in commands(page):
        if arguments[0] == "serve":
            with serving(*arguments[1:]) as served:
                assert served.ask("/health")[0] == 200
            continue
        if arguments[0] == "doctor":  # other tests compile this one's block too, which is cached
            arguments = [FIXTURES / "tiny-dream" if x == "pocket" else x for x in arguments]
        # GSM8K would need the hub's data sets.
        arguments = ["sudoku" if word == "gsm8k" else word for word in arguments]
        arguments += [FEWER[word] for word in arguments if word in FEWER]
        printed = cli(*arguments, *SMALLER.get(arguments[0], []) * (LLADA in arguments))
        assert printed or Path(arguments[arguments.index("--out") + 1]).read_bytes()


@pytest.mark.slow
def test_the_readme_shows_the_demos_real_output(cli, monkeypatch):
    (block,) = blocks(ROOT / "README.md", "console")
    _, shown = block.split("\n", 1)
    # The script is handed a command that gives back its arguments, to be run in this process.
    Path("echo").write_text("#!/bin/sh\nprintf '\\0%s' \"$@\"\n")
    Path("echo").chmod(0o755)
    said = subprocess.check_output(["sh", "examples/demo.sh", "./echo"], text=True)
    opening, *arguments = said.split("\0")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    printed = opening + cli(*arguments)
    assert re.sub(r"(\.\d\d)\d+", r"\1", printed).split() == (
        re.sub(r"(\.\d\d)\d+", r"\1", shown).split()
    )


@pages(bool)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^):#]*)(?:#([\w-]+))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


def test_the_index_lists_every_page():
    listed = set(re.findall(r"\]\(([\w-]+\.md)\)", (ROOT / "docs/index.md").read_text()))
    assert listed == {page.name for page in ROOT.glob("docs/*.md")} - {"index.md"}


def test_messages_and_help_name_only_pages_that_exist():
    sources = [
        file for folder in ("dllm_fast", "benchmarks") for file in (ROOT / folder).rglob("*.py")
    ]
    named = {page for file in sources for page in re.findall(r"docs/[\w-]+\.md", file.read_text())}
    assert "docs/index.md" in named
    assert [page for page in named if not (ROOT / page).exists()] == []


@pytest.mark.parametrize(("name", "tool"), [("api.md", reference), ("commands.md", commands_page)])
def test_a_generated_page_is_up_to_date(name, tool):
    assert (ROOT / "docs" / name).read_text() == tool.page(), "run make docs"
