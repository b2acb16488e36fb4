"""`dllm-fast serve` on a thread of this process, at a free port of the loopback address."""

import contextlib
import http.client
import json
import queue
import threading
import time
from unittest import mock

import openai
from prometheus_client.parser import text_string_to_metric_families

from dllm_fast.cli import app
from dllm_fast.cli.options import ModelOptions
from dllm_fast.serving import warm_up
from dllm_fast.serving.bodies import read_body
from dllm_fast.serving.served_model import ServedModel
from dllm_fast.serving.server import Server

CHAT, TEXT, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"


class Running:
    def __init__(self, server, port):
        self.server, self.port, self.url = server, port, f"http://127.0.0.1:{port}/v1"

    def client(self, key="none"):
        return openai.OpenAI(base_url=self.url, api_key=key, max_retries=0, timeout=60)

    def send(self, path, body=None, **headers):
        """The connection, with its reply unread."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, data, headers)
        return connection

    def ask(self, path, body=None, **headers):
        with contextlib.closing(self.send(path, body, **headers)) as connection:
            return read(connection)

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.ask("/metrics")[1])
        samples = (sample for family in families for sample in family.samples)
        return sum(s.value for s in samples if s[:2] == (f"dllm_fast_{name}", labels))


def read(connection):
    """The status, and the JSON, the list of events, or the text."""
    response = connection.getresponse()
    kind, text = response.headers["content-type"], response.read().decode()
    if kind.startswith("text/event-stream"):
        *events, rest = text.split("\n\n")
        assert rest == ""
        assert text.startswith("event: ") or events.pop() == "data: [DONE]"
        return response.status, [json.loads(event.split("data: ", 1)[1]) for event in events]
    return response.status, json.loads(text) if kind == "application/json" else text


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def turns(query, examples=(), instruction=None):
    pairs = [("system", instruction)] * bool(instruction)
    pairs += [turn for x, y in examples for turn in (("user", x), ("assistant", y))]
    return [{"role": role, "content": text} for role, text in [*pairs, ("user", query)]]


def request_of(model, name="m", defaults=(), **fields):
    data = json.dumps(dict(model=name, gen_length=2, **fields)).encode()
    body = read_body(data, "completions" if "prompt" in fields else "chat")
    return ServedModel(model, "m", dict(defaults)).plan(body, body.queries[0])


def before_the_masks(request, position=None):
    row = request.prompt.row(request.shots if position is None else position, 2, 0)
    return row.ids[: row.answer[0]]


@contextlib.contextmanager
def serving(*flags, model=None, warm=False):
    """A given `model` is served under the name "m". It has had no pass, unless it is `warm`."""
    started, run = queue.SimpleQueue(), Server.run
    flags = [*map(str, flags), *["--model", "m"] * bool(model), "--host=127.0.0.1", "--port=0"]

    def announced(server, sockets):
        started.put(Running(server, sockets[0].getsockname()[1]))
        run(server, sockets)

    def command():
        try:
            app(["serve", *flags], standalone_mode=False)
        except Exception as error:
            started.put(error)

    thread = threading.Thread(target=command, daemon=True)
    load = (lambda _: model) if model else ModelOptions.load
    with (
        mock.patch.object(Server, "run", announced),
        mock.patch.object(ModelOptions, "load", load),
        mock.patch.object(warm_up, "warm_up", warm_up.warm_up if warm else lambda *_: None),
    ):
        thread.start()
        if isinstance(running := started.get(timeout=120), Exception):
            raise running
    try:
        yield running
    finally:
        running.server.should_exit = True
        thread.join(60)
        assert not thread.is_alive()
