import dataclasses
import gc
import ipaddress
import re
import socket
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Context, Option

from dllm_fast.cli.examples import check_examples_fit
from dllm_fast.cli.flags import MachineOptions, decode_flags, route_options
from dllm_fast.cli.options import (
    ExampleOptions,
    ModelOptions,
    SearchOptions,
    TokenBudget,
    typed_options,
)
from dllm_fast.extras import require

if TYPE_CHECKING:
    from dllm_fast.models.model import Model

DecodeOptions: Any = decode_flags("blanks")  # a reply is one text
_KEY = "DLLM_FAST_API_KEY"


def command(
    *,
    context: Context,
    model: ModelOptions,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free one.")] = 8000,
    api_key: Annotated[
        str | None, Option(envvar=_KEY, help="Requests to /v1 must bring this key.")
    ] = None,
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
    token_budget: TokenBudget = None,
    like: Annotated[
        Path | None,
        Option(
            metavar="RUN", help="Use this run's model, examples, prompt, sampler and best method."
        ),
    ] = None,
    machine: MachineOptions,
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
    load_model: Callable[[], Model] = model.load
    if like is None:
        seeded = "seed" in typed_options(context)
        flags = decoding if seeded else dataclasses.replace(decoding, seed=None)
        options = route_options(machine, flags, search)
        pairs = examples.draw(decoding.seed, options)
    else:
        from dllm_fast.cli.like import read_like

        options, _, pairs, load_model = read_like(
            like, context, model, machine, examples, decoding, search
        )
        if options["blanks"]:
            raise ValueError(
                f"{like} fills blanks, and a reply is one text; to infill, send a suffix"
            )

    serving = require("dllm_fast.serving.server", "serve")
    from dllm_fast.decoding.shapes import Mismatch
    from dllm_fast.engine.budget import Budget
    from dllm_fast.engine.thread import EngineThread
    from dllm_fast.serving.served_model import ServedModel
    from dllm_fast.serving.warm_up import warm_up

    with _bound(host, port) as listener:  # a port in use shows before the weights are read
        address, port = listener.getsockname()[:2]
        warn_if_open(address, api_key)
        loaded = load_model()
        if pairs:
            check_examples_fit(loaded, pairs, {"gen_length": "auto"} | options)
        warnings.simplefilter("ignore", Mismatch)  # it would log a client's turns
        served = ServedModel(loaded, model.model or loaded.loading["name"], options, pairs)
        engine = EngineThread(loaded, Budget.of(loaded, token_budget))
        try:
            warm_up(served, engine)
            server = serving.Server(served, engine, api_key, max_queue, origins)
            gc.freeze()  # or each full collection walks torch's objects, and holds up every client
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
    """As a browser sends it, which is in lower case and with no path."""
    origin = text.lower().removesuffix("/")
    if not re.fullmatch(r"\*|null|[a-z][a-z\d+.-]*://[^/\s*,]+", origin):
        raise ValueError(
            f"--allow-origin takes a scheme and a host, as http://localhost:3000, got {text!r:.80}"
        )
    return re.sub(r"^(http://.+):80$|^(https://.+):443$", r"\1\2", origin)


def warn_if_open(address: str, key: str | None) -> None:
    if key is None and not ipaddress.ip_address(address).is_loopback:
        warnings.warn(
            f"anyone who can reach {address} can use this model; set --api-key or {_KEY}",
            stacklevel=1,
        )


def _bound(host: str, port: int) -> socket.socket:
    """It doesn't listen yet, so a proxy is refused, and tries another, while the model loads."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, 0, socket.SOCK_STREAM)[
            0
        ]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        raise OSError(f"can't listen on {host}, port {port}: {error.strerror}") from None
    return listener
