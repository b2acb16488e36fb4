"""`dllm-fast serve` on the pocket model: its delay, fairness, throughput, health and memory.

The server is a process of its own. The clients are asyncio streams in this one, which take little
of the processor from it.
"""

import argparse
import asyncio
import contextlib
import json
import os
import random
import re
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterator
from statistics import median, quantiles

import dllm_fast
from dllm_fast import environment
from dllm_fast.evaluation.selection import select
from dllm_fast.formats.tables import Table, show
from dllm_fast.tasks import get_task

TASK = get_task("cipher")
CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
UNDER_WAY = 0.3  # seconds for heavy requests to be read and to begin
PARTS = ("delay", "fairness", "throughput", "memory", "templates")
Row = tuple[str, str]


@contextlib.contextmanager
def server(checkout: str | None = None) -> Iterator[int]:
    """The port. Another `checkout` must have its kernels built in place."""
    flags = ["--model=pocket", "--device=cpu", "--port=0"]
    command = [sys.executable, "-m", "dllm_fast", "serve", *flags]
    own = dict(cwd=checkout, env=os.environ | {"PYTHONPATH": "."}) if checkout else {}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **own) as process:
        try:
            yield int(re.findall(r":(\d+)/v1", process.stdout.readline())[0])
        finally:
            process.terminate()


class Client:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.reader, self.writer = reader, writer

    def write(self, path: str, body: dict | None = None) -> None:
        data = b"" if body is None else json.dumps(body).encode()
        line = f"{'POST' if data else 'GET'} {path} HTTP/1.1"
        self.writer.write(
            f"{line}\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n".encode() + data
        )

    async def send(self, path: str, body: dict | None = None) -> bytes:
        """Returns the reply's head."""
        self.write(path, body)
        head = await self.reader.readuntil(b"\r\n\r\n")
        if not head.startswith(b"HTTP/1.1 200"):
            raise SystemExit(head.decode())
        return head

    async def ask(self, path: str, body: dict | None = None) -> bytes:
        length = re.findall(rb"content-length: (\d+)", await self.send(path, body))[0]
        return await self.reader.readexactly(int(length))

    async def answer(self, body: dict) -> str:
        return json.loads(await self.ask(CHAT, body))["choices"][0]["message"]["content"]

    async def metric(self, name: str) -> float:
        return float(re.findall(rf"^{name} (.*)", (await self.ask("/metrics")).decode(), re.M)[0])


@contextlib.asynccontextmanager
async def connect(port: int) -> AsyncIterator[Client]:
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    with contextlib.closing(writer):
        yield Client(reader, writer)


def workload(shots: int, count: int, name: str = "pocket") -> tuple[list, list[dict]]:
    """The examples, and a request for each query."""
    chosen = select(TASK, shots=shots, limit=count)
    turns = [("system", TASK.instruction)]
    turns += [turn for x, y in chosen.examples for turn in (("user", x), ("assistant", y))]
    chats = ([*turns, ("user", query.input)] for query in chosen.queries)
    return chosen.examples, [
        dict(
            model=name,
            messages=[{"role": role, "content": text} for role, text in chat],
            gen_length=TASK.gen_length,
        )
        for chat in chats
    ]


async def crowd(port: int, bodies: list[dict], clients: int) -> list[str | None]:
    """Each client sends its next request when it has a reply. A stream is left at its head."""
    answers: list[str | None] = [None] * len(bodies)
    todo = enumerate(bodies)

    async def one() -> None:
        async with connect(port) as client:
            for i, body in todo:
                if body.get("stream"):
                    async with connect(port) as leaving:
                        await leaving.send(CHAT, body)
                else:
                    answers[i] = await client.answer(body)

    await asyncio.gather(*(one() for _ in range(clients)))
    return answers


async def delay(port: int, queries: int) -> list[Row]:
    """The two take turns at going first. One step shows the difference with the least noise."""
    (examples, bodies), rows = workload(1, queries), []
    settings = dict(instruction=TASK.instruction, chat=True, positions=[-1], score=None)

    async def direct(body: dict) -> str:
        query, steps = body["messages"][-1]["content"], body["steps"]
        return engine.submit(query, examples, TASK.gen_length, steps, **settings).result().text

    with dllm_fast.Engine(dllm_fast.load("pocket", "cpu")) as engine:
        async with connect(port) as client:
            for steps in (TASK.gen_length, 1):
                times: dict = {direct: [], client.answer: []}
                for i, body in enumerate(bodies):
                    texts = set()
                    for ask in reversed(times) if i % 2 else times:
                        await asyncio.sleep(0.02)  # for the other's OpenMP threads to stop spinning
                        began = time.perf_counter()
                        texts.add(await ask(body | {"steps": steps}))
                        times[ask].append(1000 * (time.perf_counter() - began))
                    if len(texts) > 1:
                        raise SystemExit("the server and the Engine give different answers")
                more = median(b - a for a, b in zip(*times.values(), strict=True))
                found = f"{more:+.1f} ms on {median(times[direct]):.1f}"
                rows.append((f"One client against Engine.submit, {steps=}", found))
    return rows


async def throughput(port: int, queries: int, rounds: int) -> list[Row]:
    rows, waits = [], []

    async def probe() -> None:
        async with connect(port) as client:
            while True:
                began = time.perf_counter()
                await client.ask("/health")
                waits.append(1000 * (time.perf_counter() - began))
                await asyncio.sleep(0.02)

    for label, shots, name, count in (
        ("1 shot, in order", 1, "pocket", queries),
        ("4 shots, routed", 4, "pocket:routed", queries // 4),
    ):
        bodies, alone, together = workload(shots, count, name)[1], [], []
        for _ in range(rounds):
            began = time.perf_counter()
            wanted = await crowd(port, bodies, 1)
            alone.append(time.perf_counter() - began)
            probing, began = asyncio.create_task(probe()), time.perf_counter()
            if await crowd(port, bodies, 32) != wanted:
                raise SystemExit("32 clients get other answers than one")
            together.append(time.perf_counter() - began)
            probing.cancel()
        found = f"{median(alone) / median(together):.2f}x: {count / median(together):.0f} a second"
        rows.append((f"32 clients against one, {label}", found))
    p99 = quantiles(waits, n=100, method="inclusive")[-1]
    found = f"{median(waits):.1f} ms; {p99:.0f} at p99, {max(waits):.0f} at most"
    return [*rows, ("/health under those loads", found)]


async def timed(port: int, bodies: list[dict], clients: int = 1) -> float:
    began = time.perf_counter()
    await crowd(port, bodies, clients)
    return time.perf_counter() - began


def large(gen_length: int) -> dict:
    return workload(16, 1, "pocket:routed")[1][0] | {"gen_length": gen_length}


def heavy_requests(masks: int) -> dict[str, tuple[str, list[dict]]]:
    """Requests within the limits that each load another part of the server, with their path."""
    text, draw = dict(model="pocket", prompt="ABCDEF", max_tokens=4), random.Random()
    patterns = ["(?i)" + "[\x00-\U0010ffff]" * count for count in (1990, 1989)]
    ones = {"type": "array", "items": {"const": 1}, "minItems": 600}
    forcing = {"anyOf": [ones | {"maxItems": 601 + i} for i in range(100)]}
    labelling = dict(model="pocket:routed", choices=["A", "B"], positions=[-1], fast=True)

    def own_example() -> dict:  # new each time, so that it must be prefilled
        turns = ("user", "".join(draw.choices("ABCDEF", k=700))), ("assistant", "A"), ("user", "AB")
        return labelling | {"messages": [{"role": role, "content": x} for role, x in turns]}

    return {
        f"one of 17 placements and {masks} masks": (CHAT, [large(masks)]),
        "two patterns that are slow to compile": (TEXT, [text | {"regex": x} for x in patterns]),
        "1,024 answers that begin with forced text": (
            TEXT,
            [dict(model="pocket", prompt=["A"] * 64, n=16, gen_length=1, schema=forcing)],
        ),
        "24 requests with a long example each": (CHAT, [own_example() for _ in range(24)]),
    }


async def fairness(port: int, rounds: int, masks: int) -> list[Row]:
    """Time a short request alone, and then while heavy ones are under way. Their clients leave."""
    short, alone, beside = workload(1, 1)[1], defaultdict(list), defaultdict(list)
    for _ in range(rounds):
        for name, (path, bodies) in heavy_requests(masks).items():
            alone[name].append(await timed(port, short))
            async with contextlib.AsyncExitStack() as stack:
                for body in bodies:
                    (await stack.enter_async_context(connect(port))).write(path, body)
                await asyncio.sleep(UNDER_WAY)
                beside[name].append(await timed(port, short))
            await asyncio.sleep(UNDER_WAY)
            await timed(port, short)  # by its end, the heavy ones' last pass is over
    return [
        (
            f"A short request beside {name}, over alone",
            f"{median(beside[name]) / median(times):.1f}x of {median(times):.2f} s",
        )
        for name, times in alone.items()
    ]


async def against(port: int, other: int, queries: int, rounds: int) -> list[Row]:
    rows = []
    for label, bodies in (
        ("One request of 17 placements", [large(TASK.gen_length)]),
        ("32 like clients", workload(1, queries)[1]),
    ):
        times: dict[int, list[float]] = {port: [], other: []}
        for i in range(1 + rounds):  # the first warms up
            for each in reversed(times) if i % 2 else times:
                times[each].append(await timed(each, bodies, 32))
        ratio = median(ours / theirs for ours, theirs in [*zip(*times.values(), strict=True)][1:])
        rows.append((f"{label}: its time over the other checkout's", f"{ratio:.2f}x"))
    return rows


def mixed(i: int) -> dict:
    """Short requests of several kinds and lengths, since it is their number that counts."""
    kinds = [{"stream": True, "gen_length": 8}, {}, {"temperature": 1}, {"cache": "examples"}, {}]
    return kinds[i % 5]


def own_template(i: int) -> dict:
    """Requests that each make the server prefill and keep another shared prompt."""
    template = f"Row {i:04}: {{input}} {{output}}"
    return dict(template=template, instruction=TASK.instruction * 4, share_examples=True)


async def memory(port: int, requests: int, kind: Callable[[int], dict], name: str) -> list[Row]:
    sizes = []
    for tenth in range(10):
        numbers = range(tenth * requests // 10, (tenth + 1) * requests // 10)
        chats = ([{"role": "user", "content": f"{i:X}" * (1 + i % 3)}] for i in numbers)
        bodies = [
            dict(model="pocket", messages=chat, gen_length=2) | kind(i)
            for i, chat in zip(numbers, chats, strict=True)
        ]
        await crowd(port, bodies, 32)
        async with connect(port) as client:
            sizes.append(await client.metric("process_resident_memory_bytes") / 2**20)
    label = f"MiB resident after each tenth of {requests:,} requests, {name}"
    return [(label, ", ".join(f"{size:.0f}" for size in sizes))]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--queries", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--masks", type=int, default=256, help="of the large request")
    parser.add_argument("--requests", type=int, default=5000, help="for memory")
    parser.add_argument("--against", metavar="CHECKOUT", help="compare with another's server")
    parser.add_argument("--only", nargs="*", choices=PARTS, default=PARTS)
    options, rows = parser.parse_args(arguments), []
    with server() as port:
        parts = {
            "delay": lambda: delay(port, options.queries),
            "fairness": lambda: fairness(port, options.rounds, options.masks),
            "throughput": lambda: throughput(port, options.queries, options.rounds),
            "memory": lambda: memory(port, options.requests, mixed, "a fifth abandoned"),
            "templates": lambda: memory(port, options.requests, own_template, "a template each"),
        }
        for name in options.only:
            rows += asyncio.run(parts[name]())
        if options.against:
            with server(options.against) as other:
                rows += asyncio.run(against(port, other, options.queries, options.rounds))
    show(Table(environment.device_name("cpu"), ("Measure", "Found"), rows, []))


if __name__ == "__main__":
    main()
