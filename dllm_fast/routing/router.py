"""Routing as a state object, for those who run the forward pass themselves."""

from typing import Any

from torch import Tensor

from dllm_fast.models.model import Model
from dllm_fast.prompts.prompt import Prompt
from dllm_fast.routing.contest import Contest
from dllm_fast.routing.request import Request
from dllm_fast.routing.results import RouteResult, choose
from dllm_fast.routing.settings import Settings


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

    def __init__(
        self,
        model: Model,
        prompt: Prompt,
        gen_length: int = 256,
        steps: int | None = None,
        **settings: Any,
    ) -> None:
        if not isinstance(prompt, Prompt):
            raise ValueError(f"prompt must be a dllm_fast.Prompt, got {prompt!r:.80}")
        asked = Settings(gen_length=gen_length, steps=steps, **settings)
        self._contest = Contest(Request.of(model, prompt, (), asked))

    @property
    def done(self) -> bool:
        """Whether there is no next pass."""
        return self._contest.batch is None

    @property
    def input_ids(self) -> Tensor:
        """The rows of the next pass, [B, L] int64."""
        return self._contest.pending.inputs.input_ids

    @property
    def answer_positions(self) -> Tensor:
        """The positions to predict, [B, G] int64. Under a cache they may be fewer than G."""
        return self._contest.pending.inputs.positions

    @property
    def window(self) -> Tensor | None:
        """Under a cache, the consecutive positions to compute, [B, W] int64. None means all.

        Their keys and values replace the kept ones, and they attend to the whole row. Where row
        i - 1 predicts position i, compute the position before the window too.
        """
        return self._contest.pending.inputs.window

    @property
    def cache_rows(self) -> list[int]:
        """For each row of the next pass, the row of your cache that holds its keys and values.

        They are below `max_rows`, and below the number of placements (twice that with guidance).
        A pass with no `window` fills them anew, so there is nothing to free or to track.
        """
        return list(self._contest.pending.slots)

    @property
    def progress(self) -> float:
        """The share of an exhaustive search that is behind us; 1 when done."""
        return self._contest.progress

    def advance(self, logits: Tensor) -> None:
        """Take a step, given the logits that predict `answer_positions`, [B, G, V]."""
        self._contest.advance(logits)

    def result(self) -> RouteResult:
        """What `route` would return. It needs `done`."""
        return choose(self._contest.decodes(), self._contest.request.settings)
