"""The HTTP server: its routes, its API key, its queue, and how requests and the server end."""

import asyncio
import contextlib
import functools
import hmac
import logging
import signal
import time
from collections.abc import AsyncIterator, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import FrameType

import fastapi
import msgspec
import prometheus_client
import uvicorn
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import Response, StreamingResponse
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from dllm_fast.checks import SettingError
from dllm_fast.decoding.shapes import AnswerShape
from dllm_fast.engine.budget import RowTooLarge
from dllm_fast.engine.thread import EngineThread
from dllm_fast.routing.plan import Plan
from dllm_fast.serving.access import Access
from dllm_fast.serving.bodies import MOST_BYTES, Body, read_body
from dllm_fast.serving.completions import CompletionsWriter
from dllm_fast.serving.errors import ApiError
from dllm_fast.serving.fields import Api
from dllm_fast.serving.metrics import Metrics
from dllm_fast.serving.replies import Json, Reply
from dllm_fast.serving.responses import ResponsesWriter
from dllm_fast.serving.served_model import ServedModel, blaming_the_client
from dllm_fast.serving.trial import GrammarTrials, TooSlow

# A client that stalls must hold neither the queue nor the exit.
BODY_SECONDS = 30.0  # to send its request
READ_SECONDS = 30.0  # to take what has been written to it
_KEEP_ALIVE = 75  # seconds: longer than a client or nginx keeps an idle connection
_CLIENT_LEFT = 499  # the status that the metrics record, as nginx does
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_UNBUFFERED = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}

_Writer = CompletionsWriter | ResponsesWriter


class Server(uvicorn.Server):
    """Serves a model behind the OpenAI API.

    `max_queue` bounds the requests that wait or run. `run` returns once the server has been
    stopped, or the device has failed.
    """

    def __init__(
        self, served_model: ServedModel, engine: EngineThread, access: Access, max_queue: int
    ) -> None:
        self.served_model, self.engine = served_model, engine
        self.metrics = Metrics(engine.core, served_model.model)
        # Two threads, so that one slow request stalls nobody. More would starve the engine's.
        self._preparing = ThreadPoolExecutor(2, "dllm-fast tokenizer")
        self._compiling = ThreadPoolExecutor(2, "dllm-fast grammar")  # for requests that bring one
        self._trials = GrammarTrials()
        self._key, self._max_queue, self._held = access.key, max_queue, 0
        self._began = int(time.time())

        app = fastapi.FastAPI(openapi_url=None, exception_handlers={HTTPException: self._no_route})
        self._routes = {
            "POST /v1/chat/completions": functools.partial(self._reply, "chat"),
            "POST /v1/completions": functools.partial(self._reply, "completions"),
            "POST /v1/responses": functools.partial(self._reply, "responses"),
            "GET /v1/models": self._models,
            "GET /v1/models/NAME": self._models,
            "GET /health": self._health,
            "GET /metrics": self._metrics,
        }
        for route, handler in self._routes.items():
            method, path = route.replace("NAME", "{name:path}").split()
            app.add_route(path, handler, [method])  # type: ignore[arg-type]
        if access.origins:
            app.add_middleware(
                CORSMiddleware,
                allow_origins=list(access.origins),
                allow_methods=["GET", "POST"],
                allow_headers=["*"],
                expose_headers=["Retry-After"],
            )
        app.add_middleware(_Guard, access)  # which comes first, since it is added last
        config = uvicorn.Config(
            app, http=_Http, log_level="warning", access_log=False, timeout_keep_alive=_KEEP_ALIVE
        )
        super().__init__(config)
        # A replica that fails at once would attract all of a proxy's traffic.
        engine.lost.add_done_callback(lambda _: setattr(self, "should_exit", True))

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Stop as uvicorn does, but don't raise the signal again, so a clean exit has status 0."""
        self.force_exit, self.should_exit = self.should_exit and sig == signal.SIGINT, True

    def check_key(self, http: fastapi.Request) -> None:
        scheme, _, key = http.headers.get("authorization", "").partition(" ")
        if self._key is not None and not (
            hmac.compare_digest(key.encode("latin-1"), self._key.encode())
            and scheme.lower() == "bearer"
        ):
            message = "send this server's key, as Authorization: Bearer KEY"
            raise ApiError(message, status=401, code="invalid_api_key")

    @contextlib.contextmanager
    def queue_place(self) -> Iterator[None]:
        if self._held >= self._max_queue:
            raise ApiError("the queue is full; try again", status=429, code="rate_limit_exceeded")
        self._held += 1
        try:
            yield
        finally:
            self._held -= 1

    async def plans(self, body: Body) -> list[Plan]:
        """Return a plan for each query. They are made one by one, so that requests take turns."""
        run, threads = asyncio.get_running_loop().run_in_executor, self._preparing
        if body.is_constrained:
            with blaming_the_client(body):
                body, threads = replace(body, shape=await self._shape(body)), self._compiling
        return [await run(threads, self.served_model.plan, body, query) for query in body.queries]

    async def _shape(self, body: Body) -> AnswerShape:
        """Return the reply's shape. If that is too slow, tools that aren't strict lose theirs."""
        setting = "regex" if "regex" in body.settings else "schema"
        try:
            return await self._trials.make(body.shape_maker(), setting)
        except TooSlow:
            if all(tool.strict for tool in body.structure.tools):
                raise
        return await self._trials.make(body.structure.shape_maker(loose=True), setting)

    async def _reply(self, api: Api, http: fastapi.Request) -> Response:
        return _ReplyHandler(self, api, http)

    async def _models(self, http: fastapi.Request) -> Response:
        facts = {"object": "model", "created": self._began, "owned_by": "dllm-fast"}
        try:
            self.check_key(http)
            if name := http.path_params.get("name"):
                self.served_model.is_routed(name)  # refuses an unknown name
                return _json({"id": name, **facts})
        except ApiError as error:
            return _refused(error)
        names = self.served_model.name, self.served_model.routed_name
        return _json({"object": "list", "data": [{"id": name, **facts} for name in names]})

    async def _health(self, _: fastapi.Request) -> Response:
        if self.engine.lost.done():
            return _refused(ApiError("the device has failed, and the server is ending", status=503))
        return _json({"status": "ok"})

    async def _metrics(self, http: fastapi.Request) -> Response:
        try:
            self.check_key(http)
        except ApiError as error:
            return _refused(error)
        text = prometheus_client.generate_latest(self.metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    async def _no_route(self, _: fastapi.Request, error: HTTPException) -> Response:
        message = f"{error.detail}; the routes are {', '.join(self._routes)}"
        return _refused(ApiError(message, status=error.status_code), error.headers)


class _Guard:
    """Middleware that refuses a request for its `Host` or its `Origin`, on every route."""

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._access = app, access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        error = self._access.refusal(Headers(scope=scope)) if scope["type"] == "http" else None
        await (self._app if error is None else _refused(error))(scope, receive, send)


class _Http(H11Protocol):
    """An HTTP connection that is dropped once data has lain unsent for `READ_SECONDS`."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.set_write_buffer_limits(0)  # closing waits for even one byte
        self._stalled: asyncio.TimerHandle | None = None

    def pause_writing(self) -> None:
        super().pause_writing()
        self._stalled = self.loop.call_later(READ_SECONDS, self.transport.abort)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._stalled is not None:
            self._stalled.cancel()


class _ReplyHandler(Response):
    """Handles one request, from its first byte until it is answered or its client has left."""

    def __init__(self, server: Server, api: Api, http: fastapi.Request) -> None:
        self._server, self._api, self._http = server, api, http
        self._status, self._began = _CLIENT_LEFT, time.perf_counter()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            self._server.check_key(self._http)
            address = self._http.client.host if self._http.client else ""
            body = read_body(await _receive_body(self._http), self._api, address)
            answering = asyncio.create_task(self._answer(body, send))
            leaving = asyncio.create_task(_wait_for_disconnect(receive))
            leaving.add_done_callback(lambda _: answering.cancel())
            try:
                await answering
            finally:
                leaving.cancel()
        except (ClientDisconnect, asyncio.CancelledError):
            pass  # nobody is left to tell
        except Exception as error:
            await _refused(self._record_error(error))(scope, receive, send)
        finally:
            self._server.metrics.requests.labels(self._status).inc()

    async def _answer(self, body: Body, send: Send) -> None:
        server = self._server
        server.served_model.is_routed(body.model)  # refuses an unknown name before it is queued
        writer = ResponsesWriter(body) if body.api == "responses" else CompletionsWriter(body)
        with server.queue_place():
            plans = await server.plans(body)
            reply = Reply(server.engine, body, plans, server.served_model.continues(body))
            try:
                if body.stream:
                    events = self._events(reply, writer)
                    response = StreamingResponse(events, 200, _UNBUFFERED, "text/event-stream")
                    await response.stream_response(send)
                else:
                    ended = [update async for update in reply.updates() if update.outcome]
                    ended.sort(key=lambda update: update.choice)
                    whole = _json(writer.whole(ended, reply.usage))
                    self._record_success(reply)
                    await whole(self._http.scope, self._http.receive, send)
            finally:
                reply.cancel()

    async def _events(self, reply: Reply, writer: _Writer) -> AsyncIterator[bytes]:
        first = True
        try:
            yield b"".join(writer.opening())
            async for update in reply.updates():
                if first:
                    self._server.metrics.first_text_seconds.observe(self._seconds())
                first = False
                yield b"".join(writer.events(update))
            self._record_success(reply)
            yield b"".join(writer.closing(reply.usage))
        except Exception as error:  # the status line has been sent, so the error is an event
            yield b"".join(writer.failure(self._record_error(error)))

    def _record_error(self, error: Exception) -> ApiError:
        """Note the error's status for the metrics, and return the error that the client sees.

        Only two of a client's faults show as late as in the engine: a row that is too large, and a
        grammar that costs too much. Any other error from there is the model's.
        """
        grammar = isinstance(error, SettingError) and error.setting in ("schema", "regex")
        if grammar or isinstance(error, RowTooLarge):
            error = ApiError(str(error))
        elif not isinstance(error, ApiError):
            logging.getLogger("uvicorn.error").error("A request failed", exc_info=error)
            error = ApiError("the model failed; the server's log has the cause", status=500)
        self._status = error.status
        return error

    def _record_success(self, reply: Reply) -> None:
        metrics, self._status = self._server.metrics, 200
        metrics.reply_seconds.observe(self._seconds())
        for kind, tokens in reply.usage._asdict().items():
            metrics.tokens.labels(kind).inc(tokens)

    def _seconds(self) -> float:
        return time.perf_counter() - self._began


async def _receive_body(http: fastapi.Request) -> bytes:
    data, declared = bytearray(), int(http.headers.get("content-length", 0))
    try:
        async with asyncio.timeout(BODY_SECONDS):
            parts = http.stream()
            while max(declared, len(data)) <= MOST_BYTES:
                if not (part := await anext(parts)):
                    return bytes(data)
                data += part
    except TimeoutError:
        raise ApiError(f"the body took over {BODY_SECONDS:g} seconds", status=408) from None
    raise ApiError(f"the body may have at most {MOST_BYTES:,} bytes", status=413)


async def _wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


def _refused(error: ApiError, headers: Mapping[str, str] | None = None) -> Response:
    return _json(error.to_dict(), error.status, headers or _HEADERS.get(error.status))


def _json(content: Json, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(content), status, headers, "application/json")
