"""Routing as a state object, for those who run the forward pass themselves."""

from collections import deque
from collections.abc import Mapping, Sequence

from torch import Tensor

from dllm_fast.decoding.pool import Pool
from dllm_fast.decoding.sampler import Sampler
from dllm_fast.decoding.shapes import SchemaLike
from dllm_fast.engine.passes import Batch, grouped, shape_of
from dllm_fast.models.model import Model
from dllm_fast.prompts.prompt import Prompt
from dllm_fast.prompts.wording import SEPARATOR, TEMPLATE
from dllm_fast.routing.programs import contest_of, decodes_of
from dllm_fast.routing.request import Request
from dllm_fast.routing.results import RouteResult, choose
from dllm_fast.routing.settings import Extract, Scoring, Settings, settings_among, takes_settings
from dllm_fast.search import SearchLike


class Router:
    """One query being routed. Read its rows, run your forward pass, hand back the logits.

    The settings are those of `route`, which is this loop. The batch changes from pass to pass
    as placements finish or are dropped; the length doesn't.

    >>> import torch
    >>> router = Router(Model(mask_id=0), Prompt([1], [[2, 3]]), gen_length=2)
    >>> while not router.done:
    ...     batch, length = router.answer_positions.shape  # of router.input_ids
    ...     router.advance(torch.arange(4.0).expand(batch, length, 4))
    >>> router.result().placements[0].tokens
    [3, 3]
    """

    @takes_settings
    def __init__(
        self,
        model: Model,
        prompt: Prompt,
        gen_length: int = 256,
        steps: int | None = None,
        *,
        template: str = TEMPLATE,
        blanks: Mapping[str, int] | None = None,
        separator: str = SEPARATOR,
        instruction: str = "",
        stop: str | Sequence[str] | None = None,
        chat: bool = False,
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
    ) -> None:
        settings = Settings(**settings_among(locals()))
        if settings.gen_length == "auto":
            raise ValueError(
                'the rows of a Router keep one length, so gen_length="auto" can\'t apply; give a '
                "number, or use route()"
            )
        if settings.sampler.share_examples:
            raise ValueError(
                "share_examples needs our forward, and a Router leaves the keys and values to "
                'yours; use cache="examples", or route()'
            )
        if not isinstance(prompt, Prompt):
            raise ValueError(f"prompt must be a dllm_fast.Prompt, got {prompt!r:.80}")
        self._request = Request.of(model, prompt, (), settings)
        self._contest, self._pool = contest_of(self._request), Pool(model.mask_id, model.device)
        rows = range(self._contest.rows(per_pass=1))  # of the user's cache, which is never freed
        leases = rows if self._contest.cached else [None] * len(rows)
        self._passes = self._contest.passes(self._pool, leases, give_back=lambda row: None)
        self._batches: deque[Batch] = deque()
        self._ask()

    def _ask(self) -> None:
        if not self._batches:
            groups = grouped(next(self._passes, []), shape_of)
            self._batches.extend(Batch(self._pool, group) for group in groups)

    @property
    def _batch(self) -> Batch:
        if self.done:
            raise ValueError("routing is done, so there is no next pass; call result()")
        return self._batches[0]

    @property
    def done(self) -> bool:
        """Whether there is no next pass."""
        return not self._batches

    @property
    def input_ids(self) -> Tensor:
        """The rows of the next pass, [B, L] int64."""
        return self._batch.input_ids

    @property
    def answer_positions(self) -> Tensor:
        """The positions to predict, [B, G] int64. Under a cache they may be fewer than G."""
        return self._batch.positions

    @property
    def window(self) -> Tensor | None:
        """Under a cache, the consecutive positions to compute, [B, W] int64. None means all.

        Their keys and values replace the kept ones, and they attend to the whole row. Where row
        i - 1 predicts position i, compute the position before the window too.
        """
        return self._batch.window

    @property
    def cache_rows(self) -> list[int]:
        """For each row of the next pass, the row of your cache that holds its keys and values.

        They are below `max_rows`, and below the number of placements (twice that with guidance).
        A pass with no `window` fills them anew, so there is nothing to free or to track.
        """
        return list(self._batch.cache_rows)

    @property
    def progress(self) -> float:
        """The share of an exhaustive search that is behind us; 1 when done."""
        return self._contest.share_done

    def advance(self, logits: Tensor) -> None:
        """Take a step, given the logits that predict `answer_positions`, [B, G, V]."""
        self._batch.reduce(logits)
        self._batches.popleft()
        self._ask()

    def result(self) -> RouteResult:
        """What `route` would return. It needs `done`."""
        if not self.done:
            raise ValueError("routing is not done; advance until `done` is true")
        return choose(decodes_of(self._request, self._contest), self._request.settings)
