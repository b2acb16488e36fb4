"""Routing as a state object, for those who run the forward pass themselves."""

from collections import deque
from collections.abc import Sequence

from torch import Tensor

from dllm_fast.checks import SettingError
from dllm_fast.decoding.sampler import Sampler
from dllm_fast.decoding.shapes import SchemaLike
from dllm_fast.decoding.token_pool import TokenPool
from dllm_fast.engine.model_runner import DenseBatch, grouped, shape_of
from dllm_fast.models.model import Model
from dllm_fast.prompts.prompt import Prompt
from dllm_fast.routing.arguments import Scoring, settings_among, takes_settings
from dllm_fast.routing.options import Options
from dllm_fast.routing.outputs import decodes_of
from dllm_fast.routing.programs import decode_work
from dllm_fast.routing.resolve import resolve
from dllm_fast.routing.results import RouteResult, choose
from dllm_fast.routing.settings import Extract
from dllm_fast.search import SearchLike


class Router:
    """One query being routed. Read its rows, run your forward pass, hand back the logits.

    The settings are those of `route` that apply to a finished `Prompt`. The batch changes from pass
    to pass as placements finish or are dropped; the length doesn't.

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
        sampler: Sampler = Sampler(),
        score: Scoring = "average",
        positions: Sequence[int] | None = None,
        search: SearchLike | None = None,
        vote: str | Extract | None = None,
        schema: SchemaLike | None = None,
        regex: str | None = None,
        max_rows: int | None = None,
        backend: str | None = None,
    ) -> None:
        options = Options.read(**settings_among(locals()))
        if options.gen_length == "auto":
            raise SettingError(
                "gen_length",
                'the rows of a Router keep one length, so gen_length="auto" can\'t apply; give a '
                "number, or use route()",
            )
        if options.sampler.share_examples:
            raise SettingError(
                "share_examples",
                "share_examples needs our forward, and a Router leaves the keys and values to "
                'yours; use cache="examples", or route()',
            )
        if not isinstance(prompt, Prompt):
            raise ValueError(f"prompt must be a dllm_fast.Prompt, got {prompt!r:.80}")
        self._plan = resolve(model, prompt, (), options)
        self._work = decode_work(self._plan)
        self._pool = TokenPool(model.mask_id, model.device)
        # The rows of the user's cache take the place of slots, and are never freed.
        rows = range(self._work.rows_wanted(per_pass=1))
        slots = rows if self._work.cached else [None] * len(rows)
        self._passes = self._work.passes(self._pool, slots, free_slots=lambda row: None)
        self._batches: deque[DenseBatch] = deque()
        self._fetch_next_pass()

    def _fetch_next_pass(self) -> None:
        if not self._batches:
            groups = grouped(next(filter(None, self._passes), []), shape_of)
            self._batches.extend(DenseBatch(self._pool, group) for group in groups)

    @property
    def _batch(self) -> DenseBatch:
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
        return self._work.fraction_done

    def advance(self, logits: Tensor) -> None:
        """Take a step, given the logits that predict `answer_positions`, [B, G, V]."""
        self._batch.consume(logits)
        self._batches.popleft()
        self._fetch_next_pass()

    def result(self) -> RouteResult:
        """What `route` would return. It needs `done`."""
        if not self.done:
            raise ValueError("routing is not done; advance until `done` is true")
        return choose(decodes_of(self._plan, self._work), self._plan)
