"""No client learns what another has sent, or waits long for another's grammar."""

import asyncio
import contextlib
import json
import signal
import threading

import pytest

from dllm_fast.decoding import grammar
from dllm_fast.serving import trial
from tests.serving.running import CHAT, TEXT, read, serving, turns, until

SECRET = turns("BA", [("AB", "4711")], "Replace each letter.")
SMALL = dict(model="m", prompt="ABC", max_tokens=1)
SLOW_REGEX = "(?i)" + "[\x00-\U0010ffff]" * 1990


@pytest.fixture(autouse=True)
def _empty_cache(pocket):
    pocket.forward.shared_prompts.trim(0)


def cached(served, messages=SECRET, address=None, **fields):
    """A proxy on this machine names its client in a header, and `address` stands for that."""
    body = dict(model="m:routed", messages=messages, share_examples=True, max_tokens=2) | fields
    status, reply = served.ask(CHAT, body, **{"X-Forwarded-For": address} if address else {})
    assert status == 200, reply
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize("kind", [{}, {"choices": ["A", "BC"]}], ids=str)
def test_a_client_finds_its_own_examples_and_nobody_elses(served, kind):
    clients = [
        {},
        {"address": "127.0.0.2"},
        *({name: "127.0.0.1"} for name in ("cache_salt", "prompt_cache_key", "user")),
        {"user": 7},
        {"user": 7, "prompt_cache_key": "127.0.0.1"},
    ]
    assert not any(cached(served, **client, **kind) for client in clients)
    assert all(cached(served, **client, **kind) for client in clients)
    assert cached(served, user=7, address="127.0.0.3", **kind)  # a name goes with its client
    assert not cached(served, user="", address="127.0.0.3", **kind)


def test_the_servers_own_examples_are_common_until_a_client_adds_to_them(pocket, tmp_path):
    (examples := tmp_path / "own.jsonl").write_text(json.dumps(dict(input="AB", output="CD")))
    with serving("--examples", examples, model=pocket) as served:
        found = [cached(served, turns(user), user=user) for user in "AB"]
        assert 0 == found[0] < found[1]
        for own in (
            dict(messages=turns("A", instruction="4711")),
            dict(messages=turns("A"), template="4711 {input} {output}"),
            dict(messages=turns("A"), tools=[{"type": "function", "name": "f4711"}]),
        ):
            assert [bool(cached(served, user=user, **own)) for user in "ABB"] == [0, 0, 1]


def test_what_a_request_has_computed_for_itself_is_not_cached(served):
    grows = dict(messages=turns("BADCAFED", [("DECADEBF", "E")]), max_tokens=12, regex="[A-F]{11}")
    assert not cached(served, **grows)  # its length doubles, and it finds its own prefill
    assert cached(served, **grows)


def test_a_requests_prompts_do_not_count_each_others_examples(pocket, tmp_path):
    (examples := tmp_path / "own.jsonl").write_text(json.dumps(dict(input="AB", output="CD")))
    body = dict(model="m:routed", prompt=["A", "B", "C"], n=2, max_tokens=1)
    with serving("--examples", examples, "--share-examples", model=pocket) as served:
        first, second = (served.ask(TEXT, body)[1]["usage"] for _ in range(2))
    assert first["prompt_tokens_details"] == {"cached_tokens": 0} != second["prompt_tokens_details"]


@pytest.mark.parametrize(
    "slow", [{"regex": SLOW_REGEX}, {"schema": {"anyOf": [{"not": {"not": {}}}] * 4000}}]
)
def test_a_grammar_that_is_slow_to_compile_never_is_in_the_server(served, monkeypatch, slow):
    monkeypatch.setattr(trial, "COMPILE_SECONDS", 0.05)
    monkeypatch.setattr(grammar, "_matcher", None)
    status, reply = served.ask(TEXT, SMALL | slow)
    assert (status, reply["error"]["param"]) == (400, *slow)
    assert "can't be compiled within" in reply["error"]["message"]


def test_a_grammar_is_tried_once_and_a_trial_ends_when_its_client_leaves(served, monkeypatch):
    children, start = [], asyncio.create_subprocess_exec

    async def noted(*arguments, **options):
        children.append(await start(*arguments, **options))
        return children[-1]

    monkeypatch.setattr(asyncio, "create_subprocess_exec", noted)
    monkeypatch.setattr(trial, "COMPILE_SECONDS", 50)
    with contextlib.closing(served.send(TEXT, SMALL | {"regex": SLOW_REGEX})):
        until(lambda: children)
        for fields in ({}, {"regex": "[A-D]"}, {"regex": "[A-D]"}):
            assert served.ask(TEXT, SMALL | fields)[0] == 200
        assert [child.returncode for child in children] == [None, 0]
    until(lambda: children[0].returncode is not None)
    assert children[0].returncode == -signal.SIGKILL


def test_a_request_with_no_grammar_waits_for_no_compiler(served, monkeypatch):
    gate, inside, build = threading.Event(), set(), grammar._matcher

    def held(*arguments):
        inside.add(threading.current_thread())
        assert gate.wait(60)
        return build(*arguments)

    monkeypatch.setattr(grammar, "_matcher", held)
    links = [served.send(TEXT, SMALL | {"regex": f"[A-F]|{i}"}) for i in range(2)]
    try:
        until(lambda: len(inside) == 2)
        assert served.ask(TEXT, SMALL)[0] == 200
    finally:
        gate.set()
    for link in links:
        with contextlib.closing(link):
            assert read(link)[0] == 200


def test_a_clients_turns_are_not_matched_against_its_grammar(served, monkeypatch):
    monkeypatch.setattr(grammar.Grammar, "warn_of_mismatches", None)
    assert cached(served, regex="[A-F]") == 0
