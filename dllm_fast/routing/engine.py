"""`Engine`: routing for many users at once, on a thread of its own."""

from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, Self

from dllm_fast.decoding.sampler import Length, Sampler
from dllm_fast.decoding.shapes import SchemaLike
from dllm_fast.engine.budget import Budget
from dllm_fast.engine.thread import EngineThread
from dllm_fast.models.model import Model
from dllm_fast.prompts.prompt import Example, Prompt
from dllm_fast.prompts.wording import SEPARATOR, TEMPLATE
from dllm_fast.routing.arguments import Scoring, settings_among, takes_settings
from dllm_fast.routing.options import Options
from dllm_fast.routing.programs import OnPass, Progress, routing, watching
from dllm_fast.routing.resolve import check_forward, resolve
from dllm_fast.routing.results import RouteResult
from dllm_fast.routing.settings import Extract
from dllm_fast.search import SearchLike


class Engine:
    """Routes queries from any number of threads in shared passes. Use it in a `with` block.

    A request joins at the next pass, and in float32 its result is that of a lone `route`, whatever
    runs beside it. Leaving the block finishes what was submitted; Ctrl-C cancels it.

    Args:
        model: From `load`, `adapt` or `Model`.
        token_budget: The rows under way hold at most this many tokens, and other requests wait. By
            default it follows the free memory. A longer request runs alone.

    >>> from dllm_fast import load
    >>> examples = [("DECADEBF", "EBADEBFC"), ("FACEBEAD", "CDABFBDE")]
    >>> cipher = dict(instruction="Replace each letter as the examples do.")
    >>> with Engine(load("pocket")) as engine:
    ...     futures = [engine.submit(q, examples, 12, **cipher) for q in ("BADCAFED", "BEEFDEAD")]
    >>> [future.result().text for future in futures]
    ['FDEADCBE', 'FBBCEBDE']
    """

    def __init__(self, model: Model, token_budget: int | None = None) -> None:
        check_forward(model)
        self._model, self._thread = model, EngineThread(model, Budget.of(model, token_budget))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._thread.close(cancel=kind is not None and issubclass(kind, KeyboardInterrupt))

    @takes_settings
    def submit(
        self,
        query: str | Prompt | Mapping[str, Any],
        examples: Iterable[Example] = (),
        gen_length: Length = 256,
        steps: int | None = None,
        *,
        fast: bool = False,
        template: str = TEMPLATE,
        blanks: Mapping[str, int] | None = None,
        separator: str = SEPARATOR,
        instruction: str = "",
        stop: str | Sequence[str] | None = None,
        chat: bool | None = None,
        sampler: Sampler = Sampler(),
        score: Scoring = "average",
        positions: Sequence[int] | None = None,
        search: SearchLike | None = None,
        vote: str | Extract | None = None,
        choices: Sequence[str] | None = None,
        weigh: str | None = None,
        schema: SchemaLike | None = None,
        regex: str | None = None,
        max_rows: int | None = None,
        backend: str | None = None,
        progress: Progress | None = None,
        on_pass: OnPass | None = None,
    ) -> Future[RouteResult]:
        """Start to route a query, from any thread. It takes `route`'s arguments, except `group`.

        A bad argument raises here. Any later failure, a callback's too, is this future's alone.
        `cancel()` works until the result is set, and frees the rows by the next pass. Callbacks run
        on the engine's thread, so keep them short, and never wait for a future in one.
        """
        options = Options.read(**settings_among(locals()))
        check_forward(self._model, options.sampler)
        plan = resolve(self._model, query, examples, options)
        return self._thread.submit(routing(plan), watching(progress, on_pass))
