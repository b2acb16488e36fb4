"""HTTP: the routes, the key, the queue, and a client's or the server's leaving."""

import asyncio
import contextlib
import hmac
import logging
import signal
import time
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ThreadPoolExecutor
from types import FrameType

import fastapi
import msgspec
import prometheus_client
import torch
import uvicorn
from fastapi.responses import Response, StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from dllm_fast.engine.worker import Worker
from dllm_fast.serving.bodies import MOST_BYTES, Body, Refusal, read_body
from dllm_fast.serving.gauges import Gauges
from dllm_fast.serving.offer import Offer
from dllm_fast.serving.replies import Json, Reply

BODY_SECONDS = 30.0  # a stalled upload must not hold up the exit
_KEEP_ALIVE = 75  # seconds: longer than a client or nginx keeps an idle connection
_LEFT = 499
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_UNBUFFERED = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


class Server(uvicorn.Server):
    """`max_queue` bounds the choices that wait or run. `run` returns once it has been stopped."""

    def __init__(self, offer: Offer, worker: Worker, key: str | None, max_queue: int) -> None:
        self.offer, self.worker, self.gauges = offer, worker, Gauges(worker.driver)
        # One thread: tokenizers take turns anyway, and more would starve the engine's.
        self.tokenizing = ThreadPoolExecutor(1, "dllm-fast tokenizer")
        self._key, self._max_queue, self._held = key, max_queue, 0
        self._device_lost, self._began = False, int(time.time())

        app = fastapi.FastAPI(openapi_url=None, exception_handlers={HTTPException: _no_route})
        app.add_route("/v1/chat/completions", self._completions, ["POST"])
        app.add_route("/v1/completions", self._completions, ["POST"])
        app.add_route("/v1/models", self._models)
        app.add_route("/health", self._health)
        app.add_route("/metrics", self._metrics)
        super().__init__(
            uvicorn.Config(
                app, log_level="warning", access_log=False, timeout_keep_alive=_KEEP_ALIVE
            )
        )

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """As uvicorn's own, but the signal isn't raised again, so a clean exit has status 0."""
        self.force_exit, self.should_exit = self.should_exit and sig == signal.SIGINT, True

    def check_key(self, http: fastapi.Request) -> None:
        scheme, _, key = http.headers.get("authorization", "").partition(" ")
        if self._key is not None and not (
            hmac.compare_digest(key.encode("latin-1"), self._key.encode())
            and scheme.lower() == "bearer"
        ):
            message = "send this server's key, as Authorization: Bearer KEY"
            raise Refusal(message, status=401, code="invalid_api_key")

    @contextlib.contextmanager
    def holding(self, choices: int) -> Iterator[None]:
        if choices > self._max_queue:
            raise Refusal(f"{choices} choices exceed the whole queue, of {self._max_queue}", "n")
        if self._held + choices > self._max_queue:
            raise Refusal("the queue is full; try again", status=429, code="rate_limit_exceeded")
        self._held += choices
        try:
            yield
        finally:
            self._held -= choices

    def refusal(self, error: Exception) -> Refusal:
        if isinstance(error, Refusal):
            return error
        if isinstance(error, ValueError | MemoryError):  # ours, which say what to change
            return Refusal(str(error))
        self._device_lost |= isinstance(error, torch.AcceleratorError)
        logging.getLogger("uvicorn.error").error("A request failed", exc_info=error)
        return Refusal("the model failed; the server's log has the cause", status=500)

    async def _completions(self, http: fastapi.Request) -> Response:
        return _Exchange(self, http)

    async def _models(self, http: fastapi.Request) -> Response:
        try:
            self.check_key(http)
        except Refusal as refusal:
            return _refused(refusal)
        facts = {"object": "model", "created": self._began, "owned_by": "dllm-fast"}
        names = self.offer.name, self.offer.routed_name
        return _json({"object": "list", "data": [{"id": name, **facts} for name in names]})

    async def _health(self, _: fastapi.Request) -> Response:
        if self._device_lost:
            return _refused(Refusal("the device has failed; restart the server", status=503))
        return _json({"status": "ok"})

    async def _metrics(self, _: fastapi.Request) -> Response:
        text = prometheus_client.generate_latest(self.gauges.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)


class _Exchange(Response):
    """One request for completions, from its first byte until it is answered or its client left."""

    def __init__(self, server: Server, http: fastapi.Request) -> None:
        self._server, self._http, self._began = server, http, time.perf_counter()
        self._status = _LEFT

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            self._server.check_key(self._http)
            body = read_body(await _upload(self._http), scope["path"].endswith("chat/completions"))
            answering = asyncio.create_task(self._answer(body, send))
            leaving = asyncio.create_task(_departure(receive))
            leaving.add_done_callback(lambda _: answering.cancel())
            try:
                await answering
            finally:
                leaving.cancel()
        except (ClientDisconnect, asyncio.CancelledError):
            pass  # nobody is left to tell
        except Exception as error:
            refusal = self._server.refusal(error)
            self._status = refusal.status
            await _refused(refusal)(scope, receive, send)
        finally:
            self._server.gauges.requests.labels(self._status).inc()

    async def _answer(self, body: Body, send: Send) -> None:
        server, offer, loop = self._server, self._server.offer, asyncio.get_running_loop()
        routed, share = offer.is_routed(body), server.worker.driver.budget.tokens // 2
        with server.holding(len(body.queries) * body.n):
            requests = await loop.run_in_executor(server.tokenizing, offer.requests, body, share)
            reply = Reply(server.worker, body, requests, routed, offer.continues(body))
            try:
                if body.stream:
                    events = self._events(reply)
                    response = StreamingResponse(events, 200, _UNBUFFERED, "text/event-stream")
                    await response.stream_response(send)
                else:
                    whole = await reply.whole()
                    self._finished(reply)
                    await _json(whole)(self._http.scope, self._http.receive, send)
            finally:
                reply.cancel()

    async def _events(self, reply: Reply) -> AsyncIterator[bytes]:
        first = True
        try:
            async for chunk in reply.chunks():
                if first:
                    self._server.gauges.first_text_seconds.observe(self._seconds())
                first = False
                yield _event(chunk)
            self._finished(reply)
        except Exception as error:  # the status line has gone, so this is an event
            refusal = self._server.refusal(error)
            self._status = refusal.status
            yield _event(refusal.to_dict())
        yield b"data: [DONE]\n\n"

    def _finished(self, reply: Reply) -> None:
        gauges, usage, self._status = self._server.gauges, reply.usage, 200
        gauges.reply_seconds.observe(self._seconds())
        for kind in ("prompt", "completion"):
            gauges.tokens.labels(kind).inc(usage[f"{kind}_tokens"])

    def _seconds(self) -> float:
        return time.perf_counter() - self._began


async def _upload(http: fastapi.Request) -> bytes:
    data, declared = bytearray(), int(http.headers.get("content-length", 0))
    try:
        async with asyncio.timeout(BODY_SECONDS):
            parts = http.stream()
            while max(declared, len(data)) <= MOST_BYTES:
                if not (part := await anext(parts)):
                    return bytes(data)
                data += part
    except TimeoutError:
        raise Refusal(f"the body took over {BODY_SECONDS:g} seconds", status=408) from None
    raise Refusal(f"the body may have at most {MOST_BYTES:,} bytes", status=413)


async def _departure(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def _no_route(_: fastapi.Request, error: HTTPException) -> Response:
    refusal = Refusal(error.detail, status=error.status_code)
    return _json(refusal.to_dict(), refusal.status, dict(error.headers or {}))


def _refused(refusal: Refusal) -> Response:
    return _json(refusal.to_dict(), refusal.status, _HEADERS.get(refusal.status))


def _json(content: Json, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(content), status, headers, "application/json")


def _event(content: Json) -> bytes:
    return b"data: " + msgspec.json.encode(content) + b"\n\n"
