"""A server of the pocket model in a process of its own, and clients for it.

The clients are bare asyncio streams, which take little of the processor from the server.
"""

import asyncio
import contextlib
import json
import re
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Iterator

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"


@contextlib.contextmanager
def server(device: str) -> Iterator[int]:
    """Start the server on a free loopback port, and yield that port."""
    flags = ["--model=pocket", f"--device={device}", "--port=0"]
    command = [sys.executable, "-m", "dllm_fast", "serve", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            if not (address := re.search(r":(\d+)/v1", process.stdout.readline())):
                raise RuntimeError("the server did not start")
            yield int(address[1])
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
        """Send a request, and return the head of its reply."""
        self.write(path, body)
        head = await self.reader.readuntil(b"\r\n\r\n")
        if not head.startswith(b"HTTP/1.1 200"):
            raise RuntimeError(head.decode())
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


async def timed(port: int, bodies: list[dict], clients: int = 1) -> float:
    began = time.perf_counter()
    await crowd(port, bodies, clients)
    return time.perf_counter() - began
