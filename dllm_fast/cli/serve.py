"""`dllm-fast serve`: loads a model, and serves it over the OpenAI API."""

import dataclasses
import gc
import ipaddress
import re
import socket
from typing import Annotated, Any

from typer import Context, Option

from dllm_fast.cli.examples import check_examples_fit
from dllm_fast.cli.flags import decode_flags
from dllm_fast.cli.like import route_setup
from dllm_fast.cli.options import (
    ExampleOptions,
    LikeRun,
    ModelOptions,
    SearchOptions,
    TokenBudget,
    typed_options,
)
from dllm_fast.extras import require

DecodeOptions: Any = decode_flags("blanks")  # a reply is one text
_KEY = "DLLM_FAST_API_KEY"


def command(
    *,
    context: Context,
    model: ModelOptions,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free one.")] = 8000,
    api_key: Annotated[
        str | None, Option(envvar=_KEY, help="Requests to /v1 and /metrics need this key.")
    ] = None,
    allow_keyless: Annotated[
        bool,
        Option(
            "--allow-keyless", help="Serve other machines with no key, so that anyone may call."
        ),
    ] = False,
    max_queue: Annotated[
        int, Option(min=1, help="Past this many requests, waiting or running, the reply is 429.")
    ] = 256,
    allow_origin: Annotated[
        list[str] | None,
        Option(
            metavar="ORIGIN",
            help="Let pages of this origin, such as http://localhost:3000, call the server from a "
            "browser (CORS). Repeatable; * allows every page.",
        ),
    ] = None,
    allow_host: Annotated[
        list[str] | None,
        Option(
            metavar="NAME",
            help="On a loopback address, answer to this name too, such as host.docker.internal. "
            "Repeatable.",
        ),
    ] = None,
    token_budget: TokenBudget = None,
    like: LikeRun = None,
    examples: ExampleOptions,
    decoding: DecodeOptions,
    search: SearchOptions,
) -> None:
    """Serve the OpenAI API, as the models NAME and NAME:routed.

    The flags of route are the defaults of each request. Here --gen-length is auto, there is no
    seed unless you give one, and a chat uses the model's chat template unless it has none or you
    give --template or --separator.
    """
    if api_key is not None and (not api_key or api_key != api_key.strip()):
        raise ValueError("the API key is empty or has whitespace at an end, so it can't be sent")
    origins = [*map(_origin, allow_origin or ())]
    hosts = [host.lower(), *map(_host, allow_host or ())]
    if like is None and "seed" not in typed_options(context):
        decoding = dataclasses.replace(decoding, seed=None)
    arguments, _, pairs, load_model = route_setup(like, context, model, examples, decoding, search)
    if arguments.get("blanks"):
        raise ValueError(f"{like} fills blanks, and a reply is one text; to infill, send a suffix")

    serving = require("dllm_fast.serving.server", "serve")
    from dllm_fast.engine.budget import Budget
    from dllm_fast.engine.thread import EngineThread
    from dllm_fast.serving.access import Access
    from dllm_fast.serving.served_model import ServedModel
    from dllm_fast.serving.warm_up import warm_up

    with _bound(host, port) as listener:  # a port in use shows before the weights are read
        address, port = listener.getsockname()[:2]
        if not allow_keyless:
            refuse_if_open(address, api_key)
        access = Access(api_key, ipaddress.ip_address(address).is_loopback, origins, hosts)
        loaded = load_model()
        if pairs:
            check_examples_fit(loaded, pairs, {"gen_length": "auto"} | arguments)
        served = ServedModel(loaded, model.model or loaded.loading["name"], arguments, pairs)
        engine = EngineThread(loaded, Budget.of(loaded, token_budget))
        try:
            warm_up(served, engine)
            server = serving.Server(served, engine, access, max_queue)
            gc.freeze()  # otherwise each full collection walks torch's objects, and stalls clients
            listener.listen()
            url = f"http://{f'[{address}]' if ':' in address else address}:{port}/v1"
            print(f"Serving {served.name} and {served.routed_name} at {url}", flush=True)
            server.run([listener])
        finally:
            engine.close(cancel=True)
            gc.unfreeze()
    if engine.lost.done():
        raise OSError(f"the device has failed, so the server has stopped: {engine.lost.result()}")


def _origin(text: str) -> str:
    """Return an origin as a browser sends it, which is in lower case and with no path."""
    origin = text.lower().removesuffix("/")
    if not re.fullmatch(r"\*|null|[a-z][a-z\d+.-]*://[^/\s*,]+", origin):
        raise ValueError(
            f"--allow-origin takes a scheme and a host, as http://localhost:3000, got {text!r:.80}"
        )
    return re.sub(r"^(http://.+):80$|^(https://.+):443$", r"\1\2", origin)


def _host(text: str) -> str:
    if not re.fullmatch(r"[\w.-]+|\[[\da-fA-F:.]+\]", text):
        raise ValueError(f"--allow-host takes a name with no scheme or port, got {text!r:.80}")
    return text.lower()


def refuse_if_open(address: str, key: str | None) -> None:
    """Raise if other machines could reach the server without an API key."""
    if key is None and not ipaddress.ip_address(address).is_loopback:
        raise ValueError(
            f"anyone who can reach {address} could use this model and read its metrics; set "
            f"--api-key or {_KEY}, or give --allow-keyless if the network is yours alone"
        )


def _bound(host: str, port: int) -> socket.socket:
    """Return a socket that is bound to the address, but doesn't listen yet.

    While the model loads, a proxy is therefore refused, and can try another server.
    """
    try:
        addresses = socket.getaddrinfo(host, port, 0, socket.SOCK_STREAM)
        family, kind, protocol, _, address = addresses[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        raise OSError(f"can't listen on {host}, port {port}: {error.strerror}") from None
    return listener
