"""How likely a given answer is, at any placement.

For a set S of an answer's L positions, l(S) is the sum over S of log p(token), in one pass with
just S masked. The bound is the sum over k of the mean l(S) among the sets of size k, over k.
"""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, combinations, groupby
from typing import Any, NamedTuple

import numpy as np

from dllm_fast.checks import check_choice, check_int
from dllm_fast.decoding.history import Floats
from dllm_fast.decoding.sampler import Sampler
from dllm_fast.engine.driver import Program, complete
from dllm_fast.engine.weighing import LogProbabilities, Question, Weighing
from dllm_fast.models.forward.caching import CachingForward
from dllm_fast.models.forward.flat import Ints, Line
from dllm_fast.models.model import Model
from dllm_fast.ops.step import MAX_LENGTH
from dllm_fast.prompts.choices import check_spelled, continuations
from dllm_fast.prompts.prompt import Example, Prompt, PromptTooLong, read_examples
from dllm_fast.prompts.sharing import shared
from dllm_fast.prompts.wording import SEPARATOR, TEMPLATE
from dllm_fast.routing.request import Request, check_forward
from dllm_fast.routing.settings import METHODS, Settings, settings_among, takes_settings

SAMPLES = 128
_LEAST = -1e4  # stands for log 0, so that weights can be subtracted


@takes_settings
def log_likelihood(
    model: Model,
    query: str | Prompt,
    answer: str | Sequence[int],
    examples: Iterable[Example] = (),
    position: int = -1,
    *,
    method: str = "bound",
    samples: int = SAMPLES,
    seed: int = 0,
    guidance: float = 0.0,
    share_examples: bool | None = None,
    fast: bool = False,
    template: str = TEMPLATE,
    separator: str = SEPARATOR,
    instruction: str = "",
    stop: str | Sequence[str] | None = None,
    chat: bool = False,
    max_rows: int | None = None,
    backend: str | None = None,
) -> float:
    """The natural log of the probability of `answer`, where `decode` would put its masks.

    The other arguments are those of `decode`. The answer is scored whole, whatever `stop` is.

    Args:
        answer: Text, as an example's output would be, or token ids. After a `Prompt`, text
            brings its own leading space.
        method: "bound" is the chain rule's mean over all orders of the tokens, a lower bound.
            "chain" goes from left to right. "confident" reveals the likeliest token each time.
        samples: The most rows for the bound. It is exact if they are 2^L - 1 for L tokens.
        seed: Fixes the draws of a bound that isn't exact.
        guidance: As in `Sampler`.
        share_examples: As in `Sampler`: each row computes only the query and the answer.
        fast: Share the examples if the model can, unless `share_examples` is False.

    >>> from dllm_fast import load
    >>> model, examples = load("pocket"), [("DECADEBF", "EBADEBFC"), ("FACEBEAD", "CDABFBDE")]
    >>> cipher = dict(instruction="Replace each letter as the examples do.", chat=True)
    >>> log_likelihood(model, "BADCAFED", "FDEADCBE", examples, method="chain", **cipher) > -1
    True
    """
    sharing: dict[str, Any] = {} if share_examples is None else {"share_examples": share_examples}
    settings = Settings(
        **settings_among(locals()),
        gen_length=1,
        positions=[position],
        sampler=Sampler(seed=seed, guidance=guidance, **sharing),
    )
    check_choice("method", method, METHODS)
    check_int("samples", samples, 1)
    pairs = read_examples(examples, template)
    check_forward(model, settings)
    if isinstance(query, Prompt) and query.blanks:
        raise ValueError("log_likelihood scores one answer, so its Prompt can't have blanks")
    request = Request.of(model, query, pairs, settings, whole=True)
    estimator = Estimator(method, request.settings, samples)
    if isinstance(answer, str):
        if model.tokenizer is None:
            raise ValueError("this model has no tokenizer; give the answer as token ids")
        lead = " " * request.prompt._spaces if answer and not isinstance(query, Prompt) else ""
        (ids,) = continuations(model.tokenizer, request.prompt.query, [lead + answer])
        check_spelled(model.tokenizer, "answer", answer, ids)
    else:
        ids = _answer_ids(model, answer)
    _check_room(request, len(ids))
    candidate = Candidate(request.prompt, request.positions[0], ids)
    return float(complete(model, likelihoods([candidate], estimator, model)).values[0])


def _answer_ids(model: Model, answer: Sequence[int]) -> tuple[int, ...]:
    if not isinstance(answer, Sequence):
        raise ValueError(f"answer must be text or a list of token ids, got {answer!r:.80}")
    if not answer:
        raise ValueError("the answer is empty: it has no token ids")
    if any(isinstance(token, str) for token in answer):
        raise ValueError(
            "answer is a list of texts, and log_likelihood scores one; call it for each, or "
            "compare them with route(..., choices=[...])"
        )
    last = model.forward.shape.vocab - 1 if isinstance(model.forward, CachingForward) else None
    for token in answer:
        check_int("a token id of the answer", token, 0, last)
    if model.mask_id in answer:
        raise ValueError(f"the answer holds the mask, id {model.mask_id}, which is never an answer")
    return tuple(map(int, answer))


def _check_room(request: Request, length: int) -> None:
    prompt, limit = request.prompt, request.model.max_length
    if length > (room := min(MAX_LENGTH, limit - prompt.length if limit else MAX_LENGTH)):
        raise PromptTooLong(
            f"the answer has {length:,} tokens, and {room:,} fit beside this {prompt.length:,}-"
            "token prompt; drop examples or score the answer in parts"
        )
    # This warns past the trained length.
    request.under(replace(request.settings, gen_length=length, steps=None))


@dataclass(frozen=True)
class Estimator:
    """A method, or "contrast" for its part in that way of weighing: l(S) with all masked."""

    method: str
    settings: Settings  # for the seed, the guidance, sharing, `max_rows` and the backend
    samples: int = SAMPLES
    greedy: bool = False  # whether to find out if each answer is the greedy one

    def terms(self, length: int) -> tuple[int, Iterable["_Term"]]:
        """At most how many, and the terms whose sum is the value, those with most masks first."""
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
        """The sizes are evenly spaced from one offset, so each has the chance 1 / L."""
        samples, rng = int(self.samples), np.random.default_rng([self.seed, length])
        offset = int(rng.integers(length))
        sizes = (length - (offset + i * length) // samples for i in range(samples))
        for k, draws in groupby(sizes):
            sets = Counter(tuple(np.sort(rng.permutation(length)[:k]).tolist()) for _ in draws)
            for masked, count in sets.items():
                yield _Term(masked, masked, count * length / (k * samples))

    @property
    def seed(self) -> int:
        return int(self.settings.sampler.seed or 0)


class _Term(NamedTuple):
    masked: tuple[int, ...]
    scored: tuple[int, ...]
    weight: float


class Candidate(NamedTuple):
    prompt: Prompt
    position: int
    ids: tuple[int, ...]


class Likelihoods(NamedTuple):
    """One entry for each candidate."""

    values: Floats
    greedy: list[bool]  # all False unless the estimator asks
    rows: list[float]  # its share of those that went through the model
    found: list[int]  # tokens of its row that somebody else had primed


def likelihoods(
    candidates: Sequence[Candidate], estimator: Estimator, model: Model
) -> Program[Likelihoods]:
    """A row that several candidates need is computed once."""
    members = defaultdict(list)
    for i, (prompt, position, ids) in enumerate(candidates):
        members[prompt, position, len(ids)].append(i)
    gaps = [
        _Gap(model, prompt, position, [candidates[i].ids for i in own], estimator)
        for (prompt, position, _), own in members.items()
    ]
    # One call of flash attention needs each row's keys in one range, so there a row gets a lease.
    # Elsewhere it reads its set in place, and holds only its window.
    settings, net = estimator.settings, model.forward
    leased = settings.sampler.share_examples and isinstance(net, CachingForward) and net.flash
    held = max(len(gap.shared.window if gap.shared and not leased else gap.row) for gap in gaps)
    rounds = [gap.rounds() for gap in gaps]
    while due := [*filter(None, (next(own, None) for own in rounds))]:
        most, questions = zip(*due, strict=True)
        yield Weighing(
            chain(*questions), sum(most), held, settings.twins, settings.max_rows, leased
        )

    count = len(candidates)
    found = Likelihoods(np.empty(count), [False] * count, [0.0] * count, [0] * count)
    for gap, own in zip(gaps, members.values(), strict=True):
        found.values[own] = gap.totals
        primed, kept = (gap.shared.passes, gap.shared.found) if gap.shared else (0, 0)
        for i, greedy in zip(own, gap.greedy.tolist(), strict=True):
            found.greedy[i], found.found[i] = greedy, kept
            found.rows[i] = (gap.computed + primed) / len(own)
    return found


class _Gap:
    """K answers of one length, for the masks of one row."""

    def __init__(
        self,
        model: Model,
        prompt: Prompt,
        position: int,
        answers: Sequence[Sequence[int]],
        estimator: Estimator,
    ) -> None:
        mask_id, shares = model.mask_id, estimator.settings.sampler.share_examples
        row = prompt.row(position, len(answers[0]), mask_id)
        self.shared = shared(model, prompt, position, row) if shares else None
        self.row, self._places = np.array(row.ids), np.array(row.answer)
        self._answers, self._estimator, self._mask_id = np.array(answers), estimator, mask_id
        self.totals, self.computed = np.zeros(len(answers)), 0
        self._decoded = np.full(len(row.answer), mask_id)  # the greedy decode so far
        self.greedy = np.full(len(answers), estimator.greedy)  # those that agree with it

    def rounds(self) -> Iterator[tuple[int, Iterable[Question]]]:
        """At most how many questions, and those questions. Each round needs the last's answers."""
        count, length = self._answers.shape
        if self._estimator.method == "confident":
            shown = np.full_like(self._answers, self._mask_id)
            for _ in range(length):
                yield count, self._ask(shown.copy(), None, functools.partial(self._reveal, shown))
        else:
            most, terms = self._estimator.terms(length)
            yield count * most, chain.from_iterable(map(self._ask_term, terms))
        # Those rows have taken the greedy decode part of the way, and the exact bound's all of it.
        while self.greedy.any() and self._mask_id in self._decoded:
            yield 1, self._ask(self._decoded[None].copy(), None, lambda *_: None)

    def _ask_term(self, term: _Term) -> Iterator[Question]:
        def add(members: list[int], scored: Ints, values: Floats) -> None:
            self.totals[members] += term.weight * values.sum(0)

        shown = self._answers.copy()
        shown[:, term.masked] = self._mask_id
        return self._ask(shown, np.array(term.scored), add)

    def _reveal(self, shown: Ints, members: list[int], scored: Ints, values: Floats) -> None:
        surest = scored[values.argmax(0)]
        self.totals[members] += values.max(0)
        shown[members, surest] = self._answers[members, surest]

    def _ask(
        self, shown: Ints, scored: Ints | None, use: Callable[[list[int], Ints, Floats], None]
    ) -> Iterator[Question]:
        """One for each distinct row of `shown`, [K, L]. By default every mask is scored."""
        estimator, settings = self._estimator, self._estimator.settings

        def take(members: list[int], wanted: Ints, values: Floats) -> None:
            self.computed += settings.twins
            use(members, wanted, values[:, : len(members)])
            if estimator.greedy:
                self._step(shown[members[0]], wanted, values[:, -2], values[:, -1])

        window, primers = self.shared or (None, (None, None))
        alike = defaultdict(list)
        for i, answer in enumerate(shown):
            alike[answer.tobytes()].append(i)
        for members in alike.values():
            answer = shown[members[0]]
            wanted = np.flatnonzero(answer == self._mask_id) if scored is None else scored
            rows = np.full((settings.twins, len(self.row)), self._mask_id)  # a twin has no prompt
            rows[0], rows[:, self._places] = self.row, answer
            yield Question(
                tuple(
                    Line(ids, self._places[wanted], window, primer=primers[i])
                    for i, ids in enumerate(rows)
                ),
                self._answers[members].T[wanted],
                LogProbabilities(
                    len(members), settings.sampler.guidance, estimator.greedy, settings.backend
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
