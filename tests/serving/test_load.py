"""The queue, the metrics, faults, and who leaves or stalls: a client, the device or the server."""

import contextlib
import dataclasses
import gc
import json
import math
import os
import signal
import socket
from concurrent.futures import Future, ThreadPoolExecutor

import openai
import pytest
import torch

from dllm_fast import Placement, route
from dllm_fast.cli import app
from dllm_fast.cli.options import ModelOptions
from dllm_fast.decoding.history import TraceRecorder
from dllm_fast.decoding.token_pool import TokenPool
from dllm_fast.serving import replies, server, warm_up
from tests.scripted import watched
from tests.serving.running import CHAT, RESPONSES, TEXT, Running, read, serving, turns, until

HELLO = dict(model="m", messages=turns("Hello"), max_tokens=2)
ROUTED = dict(model="m:routed")


def test_a_full_queue_is_refused_at_once_and_those_in_it_are_answered(gated):
    model, gate = gated
    with serving("--max-queue=1", "--token-budget=1", model=model) as served:
        core = served.server.engine.core
        with contextlib.closing(served.send(CHAT, HELLO | {"n": 3, "max_tokens": 4})) as first:
            until(lambda: core.running)
            with served.client() as client, pytest.raises(openai.RateLimitError) as api_error:
                client.chat.completions.create(**HELLO)
            assert api_error.value.response.headers["Retry-After"] == "1"
            assert served.ask("/health")[0] == 200  # while a pass is under way
            gate.release()
            until(lambda: (served.metric("running"), served.metric("waiting")) == (1, 2))
            gate.release(100)
            assert len(read(first)[1]["choices"]) == 3
        assert served.ask(CHAT, HELLO | {"n": 3})[0] == 200


def test_the_metrics_count_what_was_served(served):
    names = [
        ("pass_rows_count", {}),
        ("pass_rows_sum", {}),
        ("tokens_total", {"kind": "prompt"}),
        ("tokens_total", {"kind": "completion"}),
        ("reply_seconds_count", {}),
        ("first_text_seconds_count", {}),
        ("requests_total", {"status": "200"}),
    ]
    before = [served.metric(name, **labels) for name, labels in names]
    body = HELLO | ROUTED | {"messages": turns("AB", [("CD", "EF")])}
    usage = served.ask(CHAT, body)[1]["usage"]
    served.ask(CHAT, body | {"stream": True})
    after = [served.metric(name, **labels) for name, labels in names]
    tokens = [2 * usage["prompt_tokens"], 2 * usage["completion_tokens"]]
    assert [b - a for a, b in zip(before, after, strict=True)] == [6, 12, *tokens, 2, 1, 2]


def test_a_large_request_takes_half_of_the_budget_and_keeps_its_answer(pocket):
    (model, passes), examples = watched(pocket), [("AB", "CD"), ("BC", "DE"), ("CA", "EC")]
    wanted = route(pocket, "BA", examples, 2, chat=True)
    with serving("--token-budget", 4 * len(wanted.winner.input_ids), model=model) as served:
        _, reply = served.ask(CHAT, HELLO | ROUTED | {"messages": turns("BA", examples)})
    assert set(map(len, passes)) == {2}
    scores = [placement.average_confidence for placement in wanted.placements]
    assert reply["choices"][0]["routing"]["confidences"] == pytest.approx(scores)


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_rows_and_its_place(gated, stream):
    model, gate = gated
    with serving("--max-queue=1", model=model) as served:
        core = served.server.engine.core
        leaving = served.send(CHAT, HELLO | dict(max_tokens=64, n=2, stream=stream))
        until(lambda: core.running)
        leaving.close()
        until(lambda: served.metric("requests_total", status="499") == 1)
        gate.release(1000)
        until(lambda: not core.unfinished)
        assert core.passes_run <= 2
        assert served.ask(CHAT, HELLO | {"n": 2})[0] == 200


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_stops_reading_holds_neither_the_queue_nor_the_exit(
    pocket, monkeypatch, stream
):
    monkeypatch.setattr(server, "READ_SECONDS", 0.2)
    long = [c * 1000 for c in "AB"]  # each choice of the reply repeats them
    fields = dict(prompt=["A"] * 4, n=16, stream=stream, model="m")
    model = dataclasses.replace(pocket, forward=lambda _, at: torch.zeros(*at.shape, 385))
    monkeypatch.setattr(replies.Outcome, "of", lambda *_: replies.Outcome(False, 1, 0, {"": long}))
    with socket.socket() as link, serving("--max-queue=1", "--gen-length=1", model=model) as served:
        until(lambda: served.server.started)
        served.server.servers[0].sockets[0].setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        link.connect(("127.0.0.1", served.port))
        data = json.dumps(fields)
        head = f"POST {TEXT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n"
        link.sendall((head + data).encode())
        until(lambda: served.server.engine.core.passes_run)
        until(lambda: not served.server.server_state.connections)
        assert served.ask(CHAT, HELLO)[0] == 200


def test_a_request_takes_one_place_and_its_finished_choices_keep_no_trace(gated):
    def traces():
        return sum(type(x) in (Placement, TraceRecorder) for x in gc.get_objects())

    model, gate = gated
    with serving("--max-queue=2", "--token-budget=1", model=model) as served:
        core, before = served.server.engine.core, traces()
        many = dict(model="m", prompt=["A"] * 16, n=16, gen_length=1)
        with contextlib.closing(served.send(TEXT, many)):
            gate.release(8)
            until(lambda: core.passes_run == 8)
            with contextlib.closing(served.send(CHAT, HELLO)) as short:
                until(lambda: served.server.engine._inbox.qsize())
                assert traces() - before <= 1  # of the choice that is in the pass
                gate.release(1 + 1 + 2)  # that pass, the choice that waits, and its own two
                assert read(short)[0] == 200
            gate.release(1000)


def test_a_fault_of_the_model_is_a_500_that_is_logged_and_spares_the_others(pocket, capfd):
    def forward(ids, positions):
        if error := {3: MemoryError, 4: ValueError}.get(length := len(positions[0])):
            raise error("in the model")
        return pocket.forward(ids, positions) * (math.nan if length == 5 else 1)

    with serving(model=dataclasses.replace(pocket, forward=forward)) as served:
        status, reply = served.ask(CHAT, HELLO | {"max_tokens": 3})
        assert (status, "out of memory" in reply["error"]["message"]) == (400, True)
        with served.client() as client, pytest.raises(openai.APIError, match="the model failed"):
            list(client.chat.completions.create(**HELLO | {"max_tokens": 4}, stream=True))
        assert served.ask(CHAT, HELLO | {"max_tokens": 5})[0] == 500
        _, events = served.ask(RESPONSES, dict(model="m", input="?", gen_length=5, stream=True))
        assert events[-1]["response"]["error"]["code"] == "server_error"
        assert served.ask(CHAT, HELLO | {"cache": "block"})[0] == 400  # this forward has none
        assert served.ask(CHAT, HELLO)[0] == served.ask("/health")[0] == 200
    log = capfd.readouterr().err
    assert (log.count("ValueError: in the model"), log.count("logits hold NaN")) == (1, 2)


def test_a_lost_device_ends_the_server_with_an_error(pocket, monkeypatch):
    def forward(ids, positions):
        raise torch.AcceleratorError("an illegal memory access")

    asked = beside_the_server(monkeypatch, lambda served: served.ask(CHAT, HELLO))
    monkeypatch.setattr(
        ModelOptions, "load", lambda _: dataclasses.replace(pocket, forward=forward)
    )
    with pytest.raises(OSError, match=r"the device has failed.*illegal memory"):  # so status 1
        app(["serve", "--model=m", "--port=0"], standalone_mode=False)
    assert asked.result()[0] == 500


def test_each_kind_of_launch_has_run_before_the_server_listens(pocket, monkeypatch):
    kinds, sizes, reduce = set(), set(), TokenPool.consume

    def noted(pool, entries, *arguments):
        consumer = entries[0].consumer
        kinds.add((type(consumer), bool(getattr(consumer, "temperature", 0))))
        sizes.add(len(entries[0].batch_rows[0].wanted))
        reduce(pool, entries, *arguments)

    monkeypatch.setattr(TokenPool, "consume", noted)
    monkeypatch.setattr(warm_up, "SHAPES_SECONDS", 60)
    with serving("--token-budget=40", model=pocket, warm=True) as served:
        warm = set(kinds)
        assert sizes >= {*range(1, 16), *range(16, 32, 2), 32, 36, 40}  # oneDNN's, for this width
        for fields in (dict(temperature=1), dict(choices=["A", "B"]), dict(max_tokens=96, steps=1)):
            assert served.ask(CHAT, HELLO | fields)[0] == 200
    assert kinds == warm


def beside_the_server(monkeypatch, client):
    """The future of `client(served)`, which runs once the command, on this thread, listens."""
    run, started = server.Server.run, Future()

    def announced(self, sockets):
        started.set_result(Running(self, sockets[0].getsockname()[1]))
        run(self, sockets)

    monkeypatch.setattr(server.Server, "run", announced)
    monkeypatch.setattr(warm_up, "warm_up", lambda *_: None)
    return ThreadPoolExecutor(1).submit(lambda: client(started.result(60)))


def test_sigterm_finishes_what_was_admitted_and_exits_with_0(gated, cli, monkeypatch):
    model, gate = gated

    def ask_and_stop(served):
        with contextlib.closing(served.send(CHAT, HELLO)) as admitted:
            until(lambda: served.server.engine.core.running)
            os.kill(os.getpid(), signal.SIGTERM)
            until(lambda: not served.server.servers[0].is_serving())
            gate.release(2)
            return read(admitted)

    asked = beside_the_server(monkeypatch, ask_and_stop)
    monkeypatch.setattr(ModelOptions, "load", lambda _: model)
    before = signal.signal(signal.SIGTERM, lambda *_: pytest.fail("the process would be killed"))
    try:
        assert "at http://127.0.0.1:" in cli("serve", "--model=m", "--port=0")
    finally:
        signal.signal(signal.SIGTERM, before)
    status, reply = asked.result()
    assert (status, len(reply["choices"])) == (200, 1)
