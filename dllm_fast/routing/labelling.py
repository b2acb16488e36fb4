"""A request whose answer is one of a set of choices. Nothing is decoded: each choice is weighed.

The number of masks tells a model how long its answer is, so each choice is weighed under as many
masks as it has tokens, by the product of their probabilities. That favours short choices, so where
lengths differ, a choice counts for how much likelier the query makes each of its tokens, on
average, than an empty query does.
"""

from collections.abc import Generator, Iterator

import numpy as np
import torch
from torch import Tensor

from dllm_fast import ops
from dllm_fast.decoding.history import Floats, History
from dllm_fast.decoding.ledger import check_softmax
from dllm_fast.decoding.scores import SCORES
from dllm_fast.decoding.state import Inputs
from dllm_fast.prompts.choices import Choices
from dllm_fast.prompts.prompt import Prompt
from dllm_fast.routing.contest import Batch
from dllm_fast.routing.request import Request
from dllm_fast.routing.results import Decodes, Placement

Priors = dict[Choices, Floats]  # the weights under an empty query, which queries can share
_LEAST = -1e4  # stands for log 0, so that weights can be subtracted


class Labelling:
    """It is driven like a `Contest`."""

    cache_rows = 0

    def __init__(self, request: Request, priors: Priors) -> None:
        assert request.choices is not None
        self.request, self._choices, self._priors = request, request.choices, priors
        self._logits, self._passes = torch.empty(0), 0
        self._probabilities = np.empty((0, 0))  # [placements, choices]
        self._batches = self._all_batches()
        self.batch: Batch | None = next(self._batches, None)

    def _all_batches(self) -> Iterator[Batch]:
        weights = yield from self._weigh(self.request.prompt)
        if (blank := self._choices.blank) is not None:
            if (prior := self._priors.get(self._choices)) is None:
                prior = yield from self._weigh(blank)
                self._priors.clear()  # queries with examples of their own would pile up here
                self._priors[self._choices] = prior
            weights = (weights - prior) / [len(own) for own in self._choices.ids]
        odds = np.exp(weights - weights.max(1, keepdims=True))
        self._probabilities = odds / odds.sum(1, keepdims=True)

    def _weigh(self, prompt: Prompt) -> Generator[Batch, None, Floats]:
        model, positions, ids = self.request.model, self.request.positions, self._choices.ids
        size = self.request.settings.max_rows or len(positions)
        weights = np.empty((len(positions), len(ids)))
        for length in self._choices.lengths:
            members = [i for i, own in enumerate(ids) if len(own) == length]
            tokens = torch.tensor([ids[i] for i in members], device=model.device).T  # [G, members]
            for start in range(0, len(positions), size):
                rows = [prompt.row(p, length, model.mask_id) for p in positions[start:][:size]]
                input_ids = torch.tensor([row.ids for row in rows], device=model.device)
                answer = torch.tensor([row.answer for row in rows], device=model.device)
                yield Batch([], Inputs(input_ids, answer, None), [], False)
                weights[start : start + size, members] = self._log_probabilities(tokens).sum(1)
            self._passes += 1
        return weights

    def _log_probabilities(self, tokens: Tensor) -> Floats:
        """[B, G, members]: log p = logit - max + log confidence, from one read of the logits."""
        logits, self._logits = self._logits, torch.empty(0)
        confidence, top = ops.confidence(logits, self.request.settings.backend)
        check_softmax(confidence.cpu().numpy())
        lead = logits.gather(2, tokens.expand(len(logits), -1, -1)).float()
        lead -= logits.gather(2, top[..., None])
        return (lead + confidence.log()[..., None]).clamp(min=_LEAST).cpu().double().numpy()

    @property
    def progress(self) -> float:
        passes = len(self._choices.lengths) * (1 if self._choices.blank is None else 2)
        return 1.0 if self.batch is None else self._passes / passes

    def advance(self, logits: Tensor) -> None:
        assert self.batch is not None
        self.batch.check(logits)
        self._logits = logits
        self.batch = next(self._batches, None)

    def decodes(self) -> Decodes:
        """Each score of a placement, and all of its trace, is the probability of its choice."""
        request, choices = self.request, self._choices
        length, mask_id = request.settings.gen_length, request.model.mask_id
        placements = [request.unstarted(position) for position in range(request.shots + 1)]
        histories = {}
        for position, shares in zip(request.positions, self._probabilities, strict=True):
            chosen = int(shares.argmax())
            p, tokens = float(shares[chosen]), list(choices.ids[chosen])
            histories[position] = History(
                step_confidence=np.full(2, p),
                unmask_step=np.zeros(length, np.int64),
                token_confidence=np.full(length, p),
                total=2,
                by_tokens=False,
                masked_confidence=np.array([p, 1]),
                answer_confidence=p,
            )
            placements[position] = Placement(
                position=position,
                text=choices.texts[chosen],
                finished=True,
                average_confidence=p,
                decoded_confidence=p,
                input_ids=request.prompt.row(position, len(tokens), mask_id).ids,
                tokens=tokens,
                unmask_step=[0] * len(tokens),
                answer_length=len(tokens),
                forward_passes=self._passes,
                trace=np.full((2, len(tokens)), p, np.float32),
                scores=dict.fromkeys(SCORES, p),
                finish_reason="choice",
                probabilities=dict(zip(choices.texts, shares.tolist(), strict=True)),
            )
        return Decodes(placements, histories)
