"""The real DSPy, LangChain, LiteLLM and Instructor, on their defaults, against a pocket server.

`make clients` runs this in the clients' own environment, with the Python that has dllm_fast as its
argument. What they send is written to tests/serving/sent.jsonl, which the quick tests replay.

The JSON modes send no schema to enforce, and the pocket model has never seen JSON. So those go to a
second server, `shaped`, which has the schema as its flag.
"""

import contextlib
import copy
import json
import os
import re
import select
import socket
import socketserver
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal

import pydantic

SENT = Path(__file__).parents[1] / "tests/serving/sent.jsonl"
HOST, MODEL, ANSWER = "127.0.0.1", "pocket:routed", "FDEADCBE"
TURNS = ["DECADEBF", "EBADEBFC", "FACEBEAD", "CDABFBDE", "BADCAFED"]
CHAT = [{"role": "system", "content": "Replace each letter as the examples do."}]
CHAT += [{"role": ("user", "assistant")[i % 2], "content": x} for i, x in enumerate(TURNS)]

Checks = dict[str, Callable[[], bool]]


class Cipher(pydantic.BaseModel):
    """The coded word."""

    word: str = pydantic.Field(pattern="^[A-F]{8}$")
    kind: Literal["cipher", "plain"]


def stay_at_home(cache: str) -> None:
    """No tracing, no fetching of price lists, and no connection but to the loopback address."""
    lists = "MODEL_COST_MAP ANTHROPIC_BETA_HEADERS AUTOROUTER_PRESETS BLOG_POSTS POLICY_TEMPLATES"
    os.environ.update({f"LITELLM_LOCAL_{name}": "True" for name in lists.split()})
    os.environ.update(LANGSMITH_TRACING="false", LANGCHAIN_TRACING_V2="false", DO_NOT_TRACK="1")
    os.environ.update(DSPY_CACHEDIR=cache, HF_HUB_OFFLINE="1", no_proxy="*", NO_PROXY="*")

    def guard(event: str, arguments: tuple) -> None:
        if event in ("socket.connect", "socket.getaddrinfo"):
            host = arguments[1][0] if event == "socket.connect" else arguments[0]
            if host not in (HOST, HOST.encode()):
                raise PermissionError(f"a client tried to reach {host}")

    sys.addaudithook(guard)


@contextlib.contextmanager
def served(python: str, sent: list[bytearray], *flags: str) -> Iterator[str]:
    """The address of a relay to a pocket server. `sent` gets each connection's bytes."""

    class Relay(socketserver.BaseRequestHandler):
        def handle(self) -> None:
            sent.append(seen := bytearray())
            with socket.create_connection((HOST, port)) as behind:
                other = {self.request: behind, behind: self.request}
                while data := (ready := select.select(other, [], [])[0][0]).recv(2**16):
                    seen += data * (ready is self.request)
                    other[ready].sendall(data)

    command = [python, "-m", "dllm_fast", "serve", "--model=pocket", f"--host={HOST}", "--port=0"]
    command += ["--fast", "--gen-length=96", *flags]  # a cap: the model may write without end
    with (
        subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server,
        socketserver.ThreadingTCPServer((HOST, 0), Relay) as relay,
    ):
        try:
            port = int(re.findall(r":(\d+)/v1", server.stdout.readline())[0])
            relay.daemon_threads = True
            threading.Thread(target=relay.serve_forever, daemon=True).start()
            yield f"http://{HOST}:{relay.server_address[1]}/v1"
        finally:
            server.terminate()


def dspy_checks(url: str, shaped: str) -> Checks:
    import dspy.lm15

    lm = dspy.LM(f"openai/{MODEL}", api_base=url, api_key="none")

    system, *turns = CHAT
    messages = tuple(getattr(dspy.lm15.Message, turn["role"])(turn["content"]) for turn in turns)
    request = dspy.lm15.Request(model=lm.model, system=system["content"], messages=messages)
    dspy.configure(lm=dspy.LM(f"openai/{MODEL}", api_base=shaped, api_key="none"))

    class Coding(dspy.Signature):
        plain: str = dspy.InputField()
        word: str = dspy.OutputField()
        kind: Literal["cipher", "plain"] = dspy.OutputField()

    predict = dspy.Predict(Coding)
    predict.demos = [dspy.Example(plain=TURNS[0], word=TURNS[1], kind="cipher")]
    return {
        "a request": lambda: lm(request).text == ANSWER,
        "Predict": lambda: predict(plain=TURNS[-1]).kind in ("cipher", "plain"),
    }


def langchain_checks(url: str, shaped: str) -> Checks:
    from langchain_openai import ChatOpenAI

    chat, responses = (
        ChatOpenAI(model=MODEL, base_url=url, api_key="none", **more)
        for more in ({}, {"use_responses_api": True})
    )

    def parses(method: str, url: str) -> Callable[[], bool]:
        model = ChatOpenAI(model=MODEL, base_url=url, api_key="none")
        parser = model.with_structured_output(Cipher, method=method)
        return lambda: isinstance(parser.invoke(CHAT), Cipher)

    return {
        "json_schema": parses("json_schema", url),
        "function_calling": parses("function_calling", url),
        "json_mode": parses("json_mode", shaped),
        "invoke": lambda: chat.invoke(CHAT).text == ANSWER,
        "stream": lambda: "".join(chunk.text for chunk in chat.stream(CHAT)) == ANSWER,
        "responses": lambda: "".join(chunk.text for chunk in responses.stream(CHAT)) == ANSWER,
    }


def litellm_checks(url: str, shaped: str) -> Checks:
    import litellm

    litellm.telemetry = False
    own = dict(model=f"openai/{MODEL}", api_base=url, api_key="none")

    def streamed() -> str:
        chunks = litellm.completion(messages=CHAT, stream=True, **own)
        return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)

    return {
        "completion": lambda: (
            litellm.completion(messages=CHAT, **own).choices[0].message.content == ANSWER
        ),
        "stream": lambda: streamed() == ANSWER,
        "responses": lambda: litellm.responses(input=CHAT, **own).output_text == ANSWER,
    }


def instructor_checks(url: str, shaped: str) -> Checks:
    import instructor
    import openai

    def parses(url: str, **mode: Any) -> Callable[[], bool]:
        client = instructor.from_openai(openai.OpenAI(base_url=url, api_key="none"), **mode)
        asked = dict(model=MODEL, messages=copy.deepcopy(CHAT), response_model=Cipher)
        return lambda: isinstance(client.create(**asked), Cipher)

    return {
        "tools": parses(url),
        "JSON schema": parses(url, mode=instructor.Mode.JSON_SCHEMA),
        "JSON": parses(shaped, mode=instructor.Mode.JSON),
    }


def bodies(sent: list[bytearray]) -> Iterator[dict[str, Any]]:
    """Of the requests since the last call."""
    for seen in sent:
        for path, text in re.findall(
            r"POST (\S+) HTTP.*?\r\n\r\n(.*?)(?=POST /|\Z)", seen.decode(), re.S
        ):
            yield {"path": path, "body": json.JSONDecoder().raw_decode(text)[0]}
        seen.clear()


def main(python: str) -> int:
    sent, lines, failed = list[bytearray](), [], 0
    with tempfile.TemporaryDirectory() as cache:
        stay_at_home(cache)
        (schema := Path(cache, "schema.json")).write_text(json.dumps(Cipher.model_json_schema()))
        with served(python, sent) as url, served(python, sent, f"--schema={schema}") as shaped:
            for checks in (dspy_checks, langchain_checks, litellm_checks, instructor_checks):
                for name, check in checks(url, shaped).items():
                    label = f"{checks.__name__.removesuffix('_checks')}, {name}"
                    try:
                        right = check()
                    except Exception:
                        right = False
                        traceback.print_exc()
                    print(f"{label}: {'right' if right else 'WRONG'}", flush=True)
                    lines += [json.dumps({"client": label} | each) for each in bodies(sent)]
                    failed += not right
    if not failed:
        SENT.write_text("".join(f"{line}\n" for line in dict.fromkeys(lines)))
    return failed


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
