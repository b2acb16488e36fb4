"""The server under load: its delay and throughput, its fairness, and its memory."""

import asyncio
import contextlib
import random
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from statistics import median

import dllm_fast
from benchmarks.figures import Figure, speedup, time_ratio
from benchmarks.serving.clients import CHAT, TEXT, connect, crowd, server, timed
from dllm_fast.evaluation.selection import select
from dllm_fast.tasks import get_task

TASK = get_task("cipher")
_UNDER_WAY = 0.3  # seconds for heavy requests to be read and to begin


def workload(
    shots: int, count: int, gen_length: int = TASK.gen_length, name: str = "pocket"
) -> tuple[list, list[dict]]:
    """Return the examples, and a request for each query."""
    chosen = select(TASK, shots=shots, limit=count)
    turns = [("system", TASK.instruction)]
    turns += [turn for x, y in chosen.examples for turn in (("user", x), ("assistant", y))]
    chats = ([*turns, ("user", query.input)] for query in chosen.queries)
    messages = ([{"role": role, "content": text} for role, text in chat] for chat in chats)
    return chosen.examples, [dict(model=name, messages=x, gen_length=gen_length) for x in messages]


async def _delay(port: int, device: str, queries: int, gen_length: int) -> Figure:
    """Time one client against `Engine.submit`. The two take turns at going first."""
    examples, bodies = workload(1, queries, gen_length)
    settings = dict(instruction=TASK.instruction, chat=True, positions=[-1], score=None)

    async def direct(body: dict) -> str:
        query = body["messages"][-1]["content"]
        return engine.submit(query, examples, gen_length, **settings).result().text

    times = defaultdict(list)
    with dllm_fast.Engine(dllm_fast.load("pocket", device)) as engine:
        async with connect(port) as client:
            ways = {"one client's request": client.answer, "Engine.submit": direct}
            for i, body in enumerate(bodies):
                texts = set()
                for name in reversed(ways) if i % 2 else ways:
                    await asyncio.sleep(0.02)  # for the other's OpenMP threads to stop spinning
                    began = time.perf_counter()
                    texts.add(await ways[name](body))
                    times[name].append(time.perf_counter() - began)
                if len(texts) > 1:
                    raise RuntimeError("the server and the Engine give different answers")
    return time_ratio({name: median(spans) for name, spans in times.items()}, *ways)


async def _crowded(port: int, name: str, bodies: list[dict], rounds: int) -> Figure:
    clients, times, answers = {name: 32, "one client": 1}, defaultdict(list), set()
    for _ in range(rounds):
        for label, count in clients.items():
            began = time.perf_counter()
            answers.add(tuple(await crowd(port, bodies, count)))
            times[label].append(time.perf_counter() - began)
    if len(answers) > 1:
        raise RuntimeError("32 clients get other answers than one")
    return speedup({label: median(spans) for label, spans in times.items()}, *clients)


def throughput(
    device: str, queries: int = 64, rounds: int = 3, gen_length: int = TASK.gen_length
) -> Iterator[Figure]:
    with server(device) as port:
        yield asyncio.run(_delay(port, device, queries, gen_length))
        for name, (_, bodies) in {
            "32 clients, 1 shot, in order": workload(1, queries, gen_length),
            "32 clients, 4 shots, routed": workload(4, queries // 2, gen_length, "pocket:routed"),
        }.items():
            yield asyncio.run(_crowded(port, name, bodies, rounds))


def heavy_requests(masks: int) -> dict[str, tuple[str, list[dict]]]:
    """Return sets of requests, with their path, that each load another part of the server."""
    text, draw = dict(model="pocket", prompt="ABCDEF", max_tokens=4), random.Random()
    patterns = ["(?i)" + "[\x00-\U0010ffff]" * count for count in (1990, 1989)]
    ones = {"type": "array", "items": {"const": 1}, "minItems": 600}
    forcing = {"anyOf": [ones | {"maxItems": 601 + i} for i in range(100)]}
    labelling = dict(model="pocket:routed", choices=["A", "B"], positions=[-1], fast=True)

    def own_example() -> dict:  # new each time, so that it must be prefilled
        turns = ("user", "".join(draw.choices("ABCDEF", k=700))), ("assistant", "A"), ("user", "AB")
        return labelling | {"messages": [{"role": role, "content": x} for role, x in turns]}

    return {
        f"one of 17 placements and {masks} masks": (
            CHAT,
            workload(16, 1, masks, "pocket:routed")[1],
        ),
        "two patterns that are slow to compile": (TEXT, [text | {"regex": x} for x in patterns]),
        "1,024 answers that begin with forced text": (
            TEXT,
            [dict(model="pocket", prompt=["A"] * 64, n=16, gen_length=1, schema=forcing)],
        ),
        "24 requests with a long example each": (CHAT, [own_example() for _ in range(24)]),
    }


async def _beside(port: int, rounds: int, masks: int) -> list[Figure]:
    """Time a short request alone, and then while heavy ones are under way. Their clients leave."""
    short, alone, beside = workload(1, 1)[1], defaultdict(list), defaultdict(list)
    for _ in range(rounds):
        for heavy, (path, bodies) in heavy_requests(masks).items():
            name = f"a short request beside {heavy}"
            alone[name].append(await timed(port, short))
            async with contextlib.AsyncExitStack() as stack:
                for body in bodies:
                    (await stack.enter_async_context(connect(port))).write(path, body)
                await asyncio.sleep(_UNDER_WAY)
                beside[name].append(await timed(port, short))
            await asyncio.sleep(_UNDER_WAY)
            await timed(port, short)  # by its end, the heavy ones' last pass is over
    seconds = ({name: median(beside[name]), "alone": median(alone[name])} for name in alone)
    return [time_ratio(pair, *pair, at_most=4) for pair in seconds]


def fairness(device: str, rounds: int = 7, masks: int = 256) -> Iterator[Figure]:
    with server(device) as port:
        yield from asyncio.run(_beside(port, rounds, masks))


def mixed(i: int) -> dict:
    """Return the fields of short requests of several kinds. A stream's client leaves at once."""
    kinds = [{"stream": True, "gen_length": 8}, {}, {"temperature": 1}, {"cache": "examples"}, {}]
    return kinds[i % 5]


def own_template(i: int) -> dict:
    """Return fields that make the server prefill and keep another shared prompt."""
    template = f"Row {i:04}: {{input}} {{output}}"
    return dict(template=template, instruction=TASK.instruction * 4, share_examples=True)


async def _growth(port: int, requests: int, kind: Callable[[int], dict], name: str) -> Figure:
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
    label = f"the most memory over {requests:,} requests, {name}"
    baseline = f"after the first {requests // 10:,}, {sizes[0]:,.0f} MiB"
    return Figure(label, max(sizes[1:]) / sizes[0], "x", baseline)


def resident(device: str, requests: int = 5000) -> Iterator[Figure]:
    with server(device) as port:
        for name, kind in {"a template each": own_template, "a fifth abandoned": mixed}.items():
            yield asyncio.run(_growth(port, requests, kind, name))
