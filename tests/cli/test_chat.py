import dataclasses
import io
import re
import sys
from functools import partialmethod

import pytest
from rich.live import Live

import dllm_fast
from tests.scripted import saying, watched
from tests.support import ROOT, chatting, jsonl, text_of, tiny


class Terminal(io.StringIO):
    def isatty(self):
        return True


def ids_of(model, text):
    return model.tokenizer.encode(text, add_special_tokens=False)


@pytest.fixture
def talk(cli, monkeypatch):
    """Returns standard output, standard error, and the rows of each reply's first pass."""

    def run(model, typed, *options, reply="Yes.", stop_at=None, stop=KeyboardInterrupt, error=None):
        ids = [*ids_of(model, reply), model.eos_ids[0]]
        model, passes = watched(saying(model, ids))

        def forward(rows, positions):
            if stop_at and stop_at in text_of(model, rows[0].tolist()):
                raise stop
            return model.forward(rows, positions)

        loaded, notes = dataclasses.replace(model, forward=forward), io.StringIO()
        monkeypatch.setattr(dllm_fast, "load", lambda *_, **__: loaded, raising=False)
        monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
        monkeypatch.setattr(sys, "stderr", notes)
        name = f"model {id(loaded)} {typed!r}"  # a command keeps the model of a name
        out = cli("chat", "--model", name, "--gen-length", len(ids), *options, error=error)
        firsts = [rows for rows in passes if rows[0].count(model.mask_id) == len(ids)]
        return out, notes.getvalue(), firsts

    return run


def test_earlier_turns_stand_as_the_chat_template_writes_them(talk, family):
    model = chatting(family)
    out, notes, passes = talk(model, "\ufeffOne?\r\n\nTwo?\nThree?", "--instruction", "Be brief.")
    assert (out, notes) == ("Yes.\n" * 3, "")
    said = [("system", "Be brief."), ("user", "One?"), ("assistant", "Yes.")]
    said += [("user", "Two?"), ("assistant", "Yes."), ("user", "Three?")]
    messages = [{"role": role, "content": text} for role, text in said]
    wanted = model.tokenizer.apply_chat_template(messages, tokenize=False)
    (row,) = passes[-1]
    assert text_of(model, row).startswith(wanted)
    assert row[-1] == model.mask_id


def test_the_conversation_moves_as_one_among_the_examples(talk, tmp_path):
    examples = jsonl(tmp_path / "e.jsonl", [{"input": x, "output": x} for x in "ab"])
    _, _, passes = talk(
        tiny(),
        "c\nd\n",
        "--examples",
        examples,
        "--template",
        "{input}={output};",
        "--separator",
        " ",
        reply="y",
    )
    assert [
        text_of(tiny(), row).removeprefix(text_of(tiny(), tiny().opening_ids)) for row in passes[1]
    ] == [  # a space joins the word after it, so it travels with that item
        " c=y; d=__; a=a; b=b;",
        " a=a; c=y; d=__; b=b;",
        " a=a; b=b; c=y; d=__;",
    ]


def test_a_full_context_drops_only_as_many_of_the_oldest_turns_as_it_must(talk):
    two_turns = len(talk(chatting("llada"), "1\n2\n3\n")[2][-1][0])
    model = dataclasses.replace(chatting("llada"), max_length=two_turns)
    _, notes, passes = talk(model, "1\n2\n3\n4\n5\n")
    kept = ["".join(filter(str.isdigit, text_of(model, row))) for (row,) in passes]
    assert kept == ["1", "12", "123", "234", "345"]
    assert notes.count("oldest turn was dropped") == 2


def test_a_stopped_reply_and_a_message_too_long_leave_the_conversation_whole(talk):
    model = chatting("llada")
    out, notes, passes = talk(model, f"1\n2\n{'z ' * 5000}\n3\n", stop_at="2", error="")
    assert out == "Yes.\n" * 2
    assert passes[-1] == talk(model, "1\n3\n")[2][-1]
    stopped, too_long, _ = notes.splitlines()
    assert stopped.startswith("Stopped")
    assert "exceed the model's 4,096 tokens" in too_long


def test_a_reply_resolves_on_a_terminal_which_its_control_characters_never_reach(cli, monkeypatch):
    ids = ids_of(tiny(), "[red]\x1b]0;x\x07\r\x9bok")
    monkeypatch.setattr(dllm_fast, "load", lambda *_, **__: saying(tiny(), ids), raising=False)
    monkeypatch.setattr(Live, "update", partialmethod(Live.update, refresh=True))  # every frame
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stdin", Terminal("hi\n"))
    monkeypatch.setattr(sys, "stdout", screen := Terminal())
    monkeypatch.setattr(sys, "stderr", screen)
    cli("chat", "--model", "noisy", "--gen-length", len(ids))
    shown = screen.getvalue()
    assert shown.index("░") < shown.index(r"[red]\x1b]0;x\x07\r\x9bok")
    assert not any(code in shown for code in ("\x1b]", "\x07", "\x9b"))


def test_the_length_is_found_unless_it_is_given(cli, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("BADCAFED\n"))
    cipher = "--instruction", "Replace each letter as the examples do."
    examples = "--examples", ROOT / "examples/cipher.csv"
    assert cli("chat", "--model", "pocket", "--device", "cpu", *examples, *cipher) == "FDEADCBE\n"


def test_a_chats_examples_cannot_come_from_standard_input(cli):
    cli("chat", "--examples", "-", error="must be a file")


def test_a_message_that_does_not_fit_in_memory_leaves_the_conversation(talk):
    model, full = chatting("llada"), dict(stop_at="Two?", stop=MemoryError)
    _, notes, passes = talk(model, "One?\nTwo?\nThree?", **full, error="")
    assert "out of memory" in notes
    assert re.findall("One|Two|Three", text_of(model, passes[-1][0])) == ["One", "Three"]
