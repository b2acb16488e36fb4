"""Bad requests, limits, the key and origins."""

import contextlib
import json
import random
import re
import socket
import warnings
from http.client import HTTPConnection

import openai
import pytest

from dllm_fast.cli.serve import refuse_if_open
from dllm_fast.serving import server
from dllm_fast.serving.access import Access
from tests.serving.running import CHAT, TEXT, serving, turns
from tests.support import ROOT

HELLO = dict(model="m", messages=turns("Hello"), max_tokens=2)
ROUTED = dict(model="m:routed")
SHOTS = turns("BA", [("AB", "CD"), ("BC", "DE"), ("CA", "EC")])


def message(role, content="x", **fields):
    return dict(role=role, content=content, **fields)


@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        (dict(functions=[{"name": "f"}]), "functions", "not supported"),
        (dict(presence_penalty=0.5), "presence_penalty", "other than as 0"),
        (dict(logprobs=True), "logprobs", "left-to-right"),
        (dict(temprature=1), "temprature", "takes no"),
        (dict(suffix="x"), "suffix", "takes no"),
        (dict(backend="torch"), "backend", "takes no"),
        (dict(model=None), "model", "needed"),
        (dict(n=17), "n", "<= 16"),
        (dict(max_tokens=0), "max_tokens", ">= 1"),
        (dict(max_tokens="8"), "max_tokens", "Expected `int`"),
        (dict(gen_length=4096, max_tokens=None), "messages", "exceed the model's 4,096"),
        (dict(temperature=-1), "temperature", "at least 0"),
        (dict(stop=["x"] * 33), "stop", "<= 32"),
        (dict(stop="x" * 129), "stop", "<= 128"),
        (dict(search="race"), "search", "needs the model m:routed"),
        (dict(template="{input}" * 3 + "{output}"), "template", "at most twice"),
        (dict(messages=[]), "messages", ">= 1"),
        (dict(messages=[message("user")] * 257), "messages", "<= 256"),
        (dict(messages=[message("system")], **ROUTED), "messages", "there is none"),
        (dict(messages=turns(""), choices=["a", "b"]), "choices", "the query is empty"),
        (dict(guidance=1e39, choices=["a", "bb"]), "guidance", "<= 1000"),
        (
            dict(max_tokens=3000, ban_eos=True, steps=16384, messages=SHOTS, **ROUTED),
            "steps",
            "134,217,728",
        ),
        (
            dict(max_tokens=99, ban_eos=True, steps=16384, messages=SHOTS, **ROUTED),
            "steps",
            "spare",
        ),
        (dict(prompt="x", suffix="y", max_tokens=8192), "max_tokens", "number of masks"),
        (dict(store=True), "store", "stores nothing"),
        (dict(prompt="x", logprobs=0), "logprobs", "left-to-right"),
        (dict(prompt="x" * 500_000), "prompt", "500,000 characters"),
        (dict(messages=[message("function")]), "messages", "messages[0].role"),
        (dict(messages=[message("user", [{"type": "image_url"}])]), "messages", "image_url"),
        (
            dict(messages=[message("user", tool_calls=[{"function": {"name": "f"}}])]),
            "messages",
            "tool_calls",
        ),
        (dict(messages=turns("x" * 500_000)), "messages", "500,000 characters"),
        (dict(messages=turns("x", [("x", "y")] * 33), **ROUTED), "messages", "33 placements"),
        (dict(choices=[c * 1000 for c in "\1\2\3"]), "choices", "2,048"),
        (dict(prompt=["x"] * 65), "prompt", "64 prompts"),
        (dict(prompt=["x", 1]), "prompt", "a list of either"),
        (dict(prompt=[7, 385]), None, "from 0 to 384"),
        (dict(prompt="x", **ROUTED), "model", "--examples"),
        (dict(prompt="x", suffix="y", choices=["a", "b"]), "choices", "no suffix"),
    ],
)
def test_a_bad_field_is_refused_by_name_before_any_pass(served, fields, param, cause):
    passes = served.server.engine.core.passes_run
    path, body = (TEXT, dict(model="m")) if "prompt" in fields else (CHAT, HELLO)
    status, reply = served.ask(path, body | fields | {"stream": True})
    assert (status, reply["error"]["param"]) == (400, param)
    assert cause in reply["error"]["message"]
    assert set(reply["error"]) == {"message", "type", "param", "code"}
    assert served.server.engine.core.passes_run == passes


def test_neutral_values_change_nothing(served):
    neutral = dict(tools=[], tool_choice="auto", repetition_penalty=1.0, logprobs=None, top_k=-1)
    neutral |= dict(frequency_penalty=0.0, response_format={"type": "text"}, user="u", top_p=1.0)
    neutral |= dict(
        seed=-1, stop=["", None], verbosity="low", max_completion_tokens=-1, store=False
    )
    assert (
        served.ask(CHAT, HELLO | {"top_p": 0, "temperature": 50})[1]["choices"]
        == (served.ask(CHAT, HELLO)[1]["choices"])
    )
    assert served.ask(CHAT, HELLO | neutral)[1]["choices"] == served.ask(CHAT, HELLO)[1]["choices"]


@pytest.mark.parametrize("more", [{}, {"top_p": 1e-320}, {"guidance": 1000}], ids=str)
def test_no_number_that_is_taken_looks_like_a_fault_of_the_model(served, more):
    asked = HELLO | dict(max_tokens=1, seed=-(2**63)) | more
    for temperature in (5e-324, 1e-39, 1e-36, 1e39, 1e299):
        assert served.ask(CHAT, asked | {"temperature": temperature})[0] == 200
    if "guidance" in more:
        assert served.ask(CHAT, asked | {"choices": ["A", "BC"]})[0] == 200


def test_no_field_can_name_a_file_or_a_function(served, tmp_path):
    (code := tmp_path / "own.py").write_text("open(__file__ + '.ran', 'w')\ndef f(*_): ...")
    calibration = ROOT / "tests/stored/calibration-v2.json"
    for name in ("search", "order", "score", "vote", "weigh", "cache"):
        for value in (f"{code}:f", "f()", str(calibration)):
            status, reply = served.ask(CHAT, HELLO | ROUTED | {name: value})
            assert (status, reply["error"]["param"]) == (400, name)
    assert [path.name for path in tmp_path.iterdir()] == ["own.py"]


@pytest.mark.parametrize(
    "data", [b"", b"[]", b'{"model":', b'{"model":"\xff"}', b'{"model":"\\ud83d"}', b'{"n":1e999}']
)
def test_a_body_that_is_no_json_object_is_refused(served, data):
    assert served.ask(CHAT, data)[0] == 400


def test_a_body_may_not_be_deep_large_or_stalled(served, monkeypatch):
    assert served.ask(CHAT, b'{"user":' + b"[" * 100_000)[0] == 400
    assert served.ask(CHAT, b"", **{"Content-Length": str(2**20 + 1)})[0] == 413  # unsent
    assert served.ask(CHAT, iter([b" " * 2**19] * 2 + [b" "]))[0] == 413  # of no stated length
    assert served.ask(CHAT, json.dumps(HELLO).ljust(2**20))[0] == 200
    monkeypatch.setattr(server, "BODY_SECONDS", 0.01)
    assert served.ask(CHAT, b"{", **{"Content-Length": "2"})[0] == 408


def test_other_routes_get_an_error_of_the_same_shape(served):
    for path, status in (("/v1/embeddings", 404), ("/docs", 404), (CHAT, 405)):
        found, reply = served.ask(path)
        assert (found, reply["error"]["type"]) == (status, "invalid_request_error")
        assert "POST /v1/responses, GET /v1/models" in reply["error"]["message"]


def test_a_browser_may_call_from_the_origins_that_are_allowed_and_no_other(served, pocket):
    def allowed(served, origin):
        asked = {"Access-Control-Request-Method": "POST", "Origin": origin}
        asked["Access-Control-Request-Headers"] = "authorization"
        with contextlib.closing(HTTPConnection("127.0.0.1", served.port)) as link:
            link.request("OPTIONS", CHAT, headers=asked)
            status = link.getresponse().status
        with contextlib.closing(served.send(CHAT, HELLO, Origin=origin)) as link:
            return status, link.getresponse().headers["Access-Control-Allow-Origin"]

    page = "http://localhost:3000"
    assert allowed(served, page) == (403, None)
    with serving("--allow-origin=HTTP://localhost:3000/", "--api-key=k", model=pocket) as other:
        assert allowed(other, page) == (200, page)  # a preflight brings no key
        assert allowed(other, "http://localhost:3001") == (403, None)


def test_no_page_and_no_other_name_gets_any_work_done(served):
    passes = served.server.engine.core.passes_run
    for headers, code in (
        ({"Origin": "https://page.example", "Content-Type": "text/plain"}, "origin_not_allowed"),
        ({"Origin": "null"}, "origin_not_allowed"),
        ({"Host": "page.example:8000"}, "host_not_allowed"),
        ({"Host": "localhost.page.example"}, "host_not_allowed"),
        ({"Host": "127.0.0.1.page.example"}, "host_not_allowed"),
    ):
        for path, body in ((CHAT, HELLO), ("/v1/models", None), ("/metrics", None)):
            status, reply = served.ask(path, body, **headers)
            assert (status, reply["error"]["code"]) == (403, code)
    assert served.server.engine.core.passes_run == passes
    for host in ("localhost", "LocalHost:80", "app.localhost", "127.0.0.2:1", "[::1]", "[::1]:80"):
        assert served.ask("/health", Host=host)[0] == 200


def test_a_name_and_every_page_can_be_allowed(pocket):
    with serving("--allow-host=Box.example", "--allow-origin=*", model=pocket) as served:
        assert served.ask(CHAT, HELLO, Host="box.example:80", Origin="http://a.example")[0] == 200
        assert served.ask(CHAT, HELLO, Host="other.example")[0] == 403


def test_a_public_server_takes_any_name_and_without_a_key_no_page():
    named, page = {"host": "box.example"}, {"origin": "http://a.example"}
    assert Access("key", loopback=False).refusal(named | page) is None
    assert Access(loopback=False).refusal(named) is None
    assert Access(loopback=False).refusal(named | page).code == "origin_not_allowed"


def test_the_example_proxy_passes_on_its_clients_host_and_address():
    text = (ROOT / "examples/nginx.conf").read_text()
    headers = dict(re.findall(r"proxy_set_header (\S+) (\S+);", text))
    assert (headers["Host"], headers["X-Forwarded-For"]) == ("$host", "$remote_addr")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_any_body_gets_a_reply_or_an_api_error(served):
    texts = ["", " ", "A", "\0", "é😀", "{input}{output}", "<|mdm_mask|>", "\ue001", "\n\n"]
    wild = [
        *texts,
        None,
        True,
        -1,
        0,
        1,
        3,
        0.5,
        1e-320,
        1e308,
        2**31 - 1,
        2**64,
        [],
        [0],
        [""],
        {},
    ]
    sound = dict(
        n=[2],
        stream=[True],
        diffusing=[True],
        stream_options=[{"include_usage": True}],
        stop=["A", ["B", "\n"]],
        temperature=[0.7, 1e-320, 1e-39, 1e39, 1e299],
        top_p=[0.5, 1e-320],
        top_k=[1, 2**31 - 1],
        seed=[5, 2**64],
        steps=[1, 7],
        gen_length=["auto", 2],
        block_length=[1, 2, 2**31 - 1],
        threshold=[0, 1],
        guidance=[1, 1000, 1e39],
        cache=["examples", "block", "nested"],
        refresh_every=[1],
        order=["margin", "entropy", "random", "left"],
        score=["decoded", "answer"],
        search=["best_first", "beam", "race"],
        positions=[[0], [-1, 0]],
        vote=["text"],
        choices=[["A", "BC"]],
        weigh=["chain"],
        template=["{output}{input}"],
        separator=texts,
        instruction=texts,
        **{name: [True, False] for name in ("chat", "ban_eos", "defer_eos", "stop_early")},
        ignore_eos=[True],
        fast=[True],
        regex=["[ab]+"],
        response_format=[{"type": "json_object"}],
        tools=[[{"type": "function", "function": {"name": "f"}}]],
        share_examples=[True],
    )
    draw, answered, before = random.Random(0), 0, served.ask(CHAT, HELLO)[1]["choices"]
    for _ in range(120):
        path, text = draw.choice([CHAT, CHAT, TEXT]), lambda: draw.choice(texts)
        if path == CHAT:
            messages = turns(text(), [(text(), text())] * draw.randrange(2), text())
            roles = draw.choices(["system", "user", "assistant"], k=draw.choice([0, 0, 1, 2]))
            for role in roles:
                messages.insert(draw.randint(0, len(messages)), message(role, text() or None))
            body = dict(model=draw.choice(["m", *["m:routed"] * 3]), messages=messages)
        else:
            body = dict(model="m", prompt=draw.choice([text(), [1, 0], [[]]]), suffix=text())
        body |= {name: draw.choice(sound[name]) for name in draw.sample(sorted(sound), 3)}
        if "weigh" in body:
            body["choices"] = ["A", "BC"]
        if draw.random() < 0.3:
            body[draw.choice(sorted({*sound, *body}))] = draw.choice(wild)
        status, reply = served.ask(path, body | {"max_tokens": 3})
        for part in reply if isinstance(reply, list) else [reply]:
            assert "choices" in part or part["error"]["type"] != "server_error", body
        assert status in (200, 400, 404), body
        answered += status == 200
    assert answered > 30
    assert served.ask(CHAT, HELLO)[1]["choices"] == before


def test_a_key_guards_v1_and_the_metrics_and_no_prompt_or_key_is_logged(
    pocket, monkeypatch, capfd, caplog
):
    monkeypatch.setenv("DLLM_FAST_API_KEY", "sesame")
    secret = HELLO | {"messages": turns("my secret <|mdm_mask|>")}
    with warnings.catch_warnings(record=True) as warned, serving(model=pocket) as served:
        for path, body in (
            (CHAT, secret),
            (TEXT, secret),
            ("/v1/models", None),
            ("/metrics", None),
        ):
            assert served.ask(path, body)[0] == 401
            for wrong in ("Bearer sesam", "Bearer sésame", "Basic sesame", "sesame"):
                assert served.ask(path, body, Authorization=wrong)[0] == 401
        with served.client("sesame") as client:
            assert client.chat.completions.create(**secret).choices
            with pytest.raises(openai.BadRequestError):
                client.chat.completions.create(**secret, extra_body={"steps": 0})
        assert served.ask("/health") == (200, {"status": "ok"})
        shown = served.ask("/metrics", Authorization="Bearer sesame")[1]
        assert "dllm_fast_requests_total" in shown
    shown += "".join([*capfd.readouterr(), caplog.text, *(str(w.message) for w in warned)])
    assert "Serving m and m:routed at http://127.0.0.1:" in shown
    assert "secret" not in shown
    assert "sesame" not in shown


def test_only_an_open_address_with_no_key_is_refused():
    with pytest.raises(ValueError, match=r"--api-key.*--allow-keyless"):
        refuse_if_open("0.0.0.0", None)
    for address, key in (("0.0.0.0", "key"), ("127.0.0.1", None), ("::1", None)):
        refuse_if_open(address, key)


def test_the_command_fails_in_a_line_before_it_loads_a_model(cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        serve = "serve", "--port", taken.getsockname()[1]
        cli(*serve, error="can't listen on 127.0.0.1, port")
        cli(*serve, "--api-key=", error="the API key is empty")
        cli(*serve, "--allow-origin=localhost:3000", error="takes a scheme and a host")
        cli(*serve, "--allow-host=box:80", error="no scheme or port")
        cli(*serve, "--temperature=-1", error="temperature must be")
