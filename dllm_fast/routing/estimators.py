"""Estimates of an answer's log-likelihood, for `log_likelihood`, choices and lm-eval.

For a set S of an answer's L positions, l(S) is the sum over S of log p(token), in one pass with
just S masked. The method "bound" is the sum over k of 1/k times the mean l(S) of the sets of
size k.
"""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, combinations, groupby
from typing import NamedTuple, Self

import numpy as np

from dllm_fast.decoding.history import Floats
from dllm_fast.engine.jobs import Program
from dllm_fast.engine.scoring_work import LogProbabilities, ScoringRow, ScoringWork
from dllm_fast.models.forward.caching import CachingForward
from dllm_fast.models.forward.packed_batch import BatchRow, Ints
from dllm_fast.models.forward.shared_prompts import Requester
from dllm_fast.models.model import Model
from dllm_fast.prompts.prompt import Prompt
from dllm_fast.prompts.sharing import shared_layout
from dllm_fast.routing.plan import Plan
from dllm_fast.routing.settings import Settings

SAMPLES = 128
_LEAST = -1e4  # stands for log 0, so that weights can be subtracted


@dataclass(frozen=True)
class Estimator:
    """How to estimate likelihoods. The method "contrast" takes l(S) with every position masked."""

    method: str
    samples: int = SAMPLES
    greedy: bool = False  # whether to find out if a greedy decode would give each answer
    seed: int = 0
    guidance: float = 0.0
    share_examples: bool = False
    max_rows: int | None = None
    backend: str | None = None
    requester: Requester = field(default_factory=Requester, repr=False, compare=False)

    @classmethod
    def of(cls, plan: Settings, method: str, samples: int = SAMPLES, greedy: bool = False) -> Self:
        sampler = plan.sampler
        draws = int(sampler.seed or 0), sampler.guidance
        shares, max_rows, backend = sampler.share_examples, plan.max_rows, plan.backend
        requester = plan.requester if isinstance(plan, Plan) else Requester()
        return cls(method, samples, greedy, *draws, shares, max_rows, backend, requester)

    @property
    def rows_per_placement(self) -> int:
        return 2 if self.guidance else 1

    def terms(self, length: int) -> tuple[int, Iterable["_Term"]]:
        """Return a bound on the number of terms, and the terms, those with most masks first."""
        whole = tuple(range(length))
        if self.method == "contrast":
            return 1, [_Term(whole, whole, 1.0)]
        if self.method == "chain":
            return length, (_Term(whole[i:], (i,), 1.0) for i in whole)
        if 2**length - 1 > self.samples:
            return self.samples, self._sampled(length)
        return 2**length - 1, (
            _Term(masked, masked, 1 / (k * math.comb(length, k)))
            for k in range(length, 0, -1)
            for masked in combinations(whole, k)
        )

    def _sampled(self, length: int) -> Iterator["_Term"]:
        """Draw sets whose sizes are evenly spaced from one offset, so each has chance 1 / L."""
        samples, rng = int(self.samples), np.random.default_rng([self.seed, length])
        offset = int(rng.integers(length))
        sizes = (length - (offset + i * length) // samples for i in range(samples))
        for k, draws in groupby(sizes):
            sets = Counter(tuple(np.sort(rng.permutation(length)[:k]).tolist()) for _ in draws)
            for masked, count in sets.items():
                yield _Term(masked, masked, count * length / (k * samples))


class _Term(NamedTuple):
    """One pass of an estimate: `weight` times the sum of log p over the `scored` positions."""

    masked: tuple[int, ...]
    scored: tuple[int, ...]
    weight: float


class Candidate(NamedTuple):
    """An answer to score, with the query at `position` in `prompt`."""

    prompt: Prompt
    position: int
    ids: tuple[int, ...]


class Likelihoods(NamedTuple):
    """The results of `likelihoods`. Each field has one entry for each candidate."""

    values: Floats
    greedy: list[bool]  # all False unless the estimator asks
    passes: list[float]  # its share of the rows that went through the model
    cached_tokens: list[int]  # of its row, which had been prefilled for another request


def likelihoods(
    candidates: Sequence[Candidate], estimator: Estimator, model: Model
) -> Program[Likelihoods]:
    """Estimate each candidate's likelihood. A row that several of them need is computed once."""
    members = defaultdict(list)
    for i, (prompt, position, ids) in enumerate(candidates):
        members[prompt, position, len(ids)].append(i)
    groups = [
        _CandidateGroup(model, prompt, position, [candidates[i].ids for i in own], estimator)
        for (prompt, position, _), own in members.items()
    ]
    cached = estimator.share_examples and needs_slots(model)
    held = max(
        len(group.shared.window if group.shared and not cached else group.row) for group in groups
    )
    rounds = [group.rounds() for group in groups]
    while due := [*filter(None, (next(own, None) for own in rounds))]:
        counts, rows = zip(*due, strict=True)
        each = estimator.rows_per_placement
        yield ScoringWork(chain(*rows), sum(counts), held, each, estimator.max_rows, cached)

    count = len(candidates)
    found = Likelihoods(np.empty(count), [False] * count, [0.0] * count, [0] * count)
    for group, own in zip(groups, members.values(), strict=True):
        found.values[own] = group.totals
        passes = group.passes + (group.shared.prefills if group.shared else 0)
        for i, greedy in zip(own, group.greedy.tolist(), strict=True):
            found.greedy[i] = greedy
            found.passes[i] = passes / len(own)
            found.cached_tokens[i] = group.shared.cached_tokens if group.shared else 0
    return found


def needs_slots(model: Model) -> bool:
    """Return whether a row that shares its examples needs slots in the KV cache to be scored.

    FlashAttention needs each row's keys in one range. Any other attention reads a shared prompt in
    place, so there a row holds only its window.
    """
    return isinstance(model.forward, CachingForward) and model.forward.flash


class _CandidateGroup:
    """K candidates of one length for the masks of one row, which can share passes."""

    def __init__(
        self,
        model: Model,
        prompt: Prompt,
        position: int,
        answers: Sequence[Sequence[int]],
        estimator: Estimator,
    ) -> None:
        mask_id, shares, requester = model.mask_id, estimator.share_examples, estimator.requester
        row = prompt.row(position, len(answers[0]), mask_id)
        self.shared = shared_layout(model, prompt, position, row, requester) if shares else None
        self.row, self._places = np.array(row.ids), np.array(row.answer)
        self._answers, self._estimator, self._mask_id = np.array(answers), estimator, mask_id
        self.totals, self.passes = np.zeros(len(answers)), 0
        self._decoded = np.full(len(row.answer), mask_id)  # the greedy decode so far
        self.greedy = np.full(len(answers), estimator.greedy)  # those that agree with it

    def rounds(self) -> Iterator[tuple[int, Iterable[ScoringRow]]]:
        """Yield rounds of rows, each with a bound on its size. A round needs the last's scores."""
        count, length = self._answers.shape
        if self._estimator.method == "confident":
            shown = np.full_like(self._answers, self._mask_id)
            for _ in range(length):
                yield count, self._rows(shown.copy(), None, functools.partial(self._reveal, shown))
        else:
            most, terms = self._estimator.terms(length)
            yield count * most, chain.from_iterable(map(self._rows_of_term, terms))
        # Those rows have taken the greedy decode part of the way, and the exact bound's all of it.
        while self.greedy.any() and self._mask_id in self._decoded:
            yield 1, self._rows(self._decoded[None].copy(), None, lambda *_: None)

    def _rows_of_term(self, term: _Term) -> Iterator[ScoringRow]:
        def add(members: list[int], scored: Ints, values: Floats) -> None:
            self.totals[members] += term.weight * values.sum(0)

        shown = self._answers.copy()
        shown[:, term.masked] = self._mask_id
        return self._rows(shown, np.array(term.scored), add)

    def _reveal(self, shown: Ints, members: list[int], scored: Ints, values: Floats) -> None:
        surest = scored[values.argmax(0)]
        self.totals[members] += values.max(0)
        shown[members, surest] = self._answers[members, surest]

    def _rows(
        self, shown: Ints, scored: Ints | None, use: Callable[[list[int], Ints, Floats], None]
    ) -> Iterator[ScoringRow]:
        """Yield a row for each distinct answer in `shown`, [K, L]. None scores every mask."""
        estimator = self._estimator

        def take(members: list[int], wanted: Ints, values: Floats) -> None:
            self.passes += estimator.rows_per_placement
            use(members, wanted, values[:, : len(members)])
            if estimator.greedy:
                self._step(shown[members[0]], wanted, values[:, -2], values[:, -1])

        window, shared_prompts = self.shared or (None, (None, None))
        alike = defaultdict(list)
        for i, answer in enumerate(shown):
            alike[answer.tobytes()].append(i)
        for members in alike.values():
            answer = shown[members[0]]
            wanted = np.flatnonzero(answer == self._mask_id) if scored is None else scored
            rows = np.full((estimator.rows_per_placement, len(self.row)), self._mask_id)
            rows[0] = self.row  # an unconditional row keeps its prompt masked
            rows[:, self._places] = answer
            yield ScoringRow(
                tuple(
                    BatchRow(ids, self._places[wanted], window, shared_prompt=shared_prompts[i])
                    for i, ids in enumerate(rows)
                ),
                self._answers[members].T[wanted],
                LogProbabilities(
                    len(members), estimator.guidance, estimator.greedy, estimator.backend
                ),
                functools.partial(take, members, wanted),
            )

    def _step(self, shown: Ints, wanted: Ints, confidence: Floats, tokens: Floats) -> None:
        """Commit a token of the greedy decode, if this is the row that it waits for."""
        if (shown == self._decoded).all() and len(wanted) == (shown == self._mask_id).sum():
            place, token = wanted[confidence.argmax()], int(tokens[confidence.argmax()])
            self._decoded[place] = token
            self.greedy &= self._answers[:, place] == token


def finite(values: Floats) -> Floats:
    return np.where(np.isneginf(values), _LEAST, values)
