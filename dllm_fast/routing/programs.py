"""Auto-ICL as a program for the engine: what a request needs done, and what it makes of that."""

import dataclasses
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import zip_longest
from typing import NamedTuple, cast

from dllm_fast.decoding.ending import Pieces
from dllm_fast.decoding.history import History
from dllm_fast.decoding.scores import SCORES
from dllm_fast.engine.budget import Budget
from dllm_fast.engine.contest import Contest
from dllm_fast.engine.driver import Program, Watch, Work, complete, stream
from dllm_fast.models.model import Model
from dllm_fast.routing.labelling import Priors, labelling
from dllm_fast.routing.length import probing
from dllm_fast.routing.request import Request, check_forward
from dllm_fast.routing.results import Decodes, Placement, RouteResult, choose

Progress = Callable[[float], object]
OnPass = Callable[[int, str], object]


def routing(request: Request, priors: Priors | None = None) -> Program[RouteResult]:
    """The paper's Algorithm 1, given the N+1 placements (Eq. 1)."""
    decodes = yield from decoding(request, priors)  # each one's answer and trace
    return choose(decodes, request.settings)  # the most confident (Eq. 6 and 7)


def decoding(request: Request, priors: Priors | None = None) -> Program[Decodes]:
    check_forward(request.model, request.settings)
    if request.choices is not None:
        return (yield from labelling(request, {} if priors is None else priors))
    request, probes = yield from _starting(request)
    spent = [0] * request.shots + [probes]  # rows of each placement, on lengths that didn't serve
    while True:
        contest = contest_of(request)
        yield contest
        decodes = decodes_of(request, contest, spent)
        if not contest.course.provisional:
            return decodes
        if choose(decodes, request.settings).winner.finish_reason != "length":
            return decodes
        spent = [placement.forward_passes for placement in decodes.placements]
        request = request.at(2 * request.gen_length)


def _starting(request: Request) -> Program[tuple[Request, int]]:
    """The request at its first length, and the rows that it took to find that."""
    settings, end_ids = request.settings, request.ending.end_ids
    if settings.gen_length != "auto" or request.outputs or not end_ids:
        return request, 0
    hint = request.gen_length if request.replies else None
    length, rows = yield from probing(
        request.model, request.prompt, end_ids, request.limit, settings.backend, hint
    )
    return request.at(length), rows


def contest_of(request: Request) -> Contest:
    settings, mask_id = request.settings, request.model.mask_id
    rows = {p: request.prompt.row(p, request.gen_length, mask_id) for p in request.positions}
    score = "average" if callable(settings.score) else settings.score
    return Contest(rows, request.course, request.search, score, settings.max_rows)


def decodes_of(request: Request, contest: Contest, spent: Sequence[int] = ()) -> Decodes:
    """`spent` counts each placement's rows before this contest."""
    pairs = [_placement(request, contest, position) for position in range(request.shots + 1)]
    histories = {p.position: history for p, history in pairs if history is not None}
    placements = [
        dataclasses.replace(p, forward_passes=p.forward_passes + rows) if rows else p
        for (p, _), rows in zip_longest(pairs, spent)
    ]
    return Decodes(placements, histories)


def _placement(
    request: Request, contest: Contest, position: int
) -> tuple[Placement, History | None]:
    placement, ending = request.unstarted(position), contest.course.ending
    if (decode := contest.decodes.get(position)) is None:
        return placement, None
    ledger, (tokens, unmask_step) = decode.ledger, decode.cells().tolist()
    primed, kept = (decode.shared.passes, decode.shared.found) if decode.shared else (0, 0)
    found = dict(
        input_ids=decode.row.ids,
        tokens=tokens,
        unmask_step=unmask_step,
        forward_passes=decode.forward_passes + primed,
        trace=ledger.trace,
        _found=kept,
    )
    if not contest.finished(position):
        return dataclasses.replace(placement, **found), None
    answer = decode.answer
    history = ledger.closed(() if ending.decode is not None and answer.empty else answer.columns)
    scores = {
        name: 1 - score.shortfall(history)
        for name, score in SCORES.items()
        if contest.scored or not score.needs_final_pass
    }
    return dataclasses.replace(
        placement,
        **found,
        text=answer.text,
        finished=True,
        average_confidence=scores.get("average"),
        decoded_confidence=scores.get("decoded"),
        answer_length=len(answer.columns),
        fields=answer.fields,
        scores=scores,
        finish_reason=answer.reason,
        _pieces=Pieces(_only(tokens, answer.columns, request.model.mask_id), ending.decode),
        _leads=ending.leads,
        _parse=shape.parse if (shape := request.settings.shape) and decode.parses else None,
    ), history


def _only(tokens: list[int], columns: Sequence[int], mask_id: int) -> list[int]:
    """Up to the last of `columns`, with masks, which spell nothing, after each blank's end."""
    kept = set(columns)
    return [tokens[i] if i in kept else mask_id for i in range(max(kept, default=-1) + 1)]


def watching(progress: Progress | None, on_pass: OnPass | None) -> Watch | None:
    """The user's callbacks. Progress never goes back, though a program may start a new work."""
    for name, callback in (("progress", progress), ("on_pass", on_pass)):
        if callback is not None and not callable(callback):
            raise ValueError(f"{name} must be a function, got {callback!r:.80}")
    most = 0.0

    def watch(work: Work) -> None:
        nonlocal most
        if progress is not None:
            progress(most := max(most, work.share_done))
        if on_pass is not None and isinstance(work, Contest):
            on_pass(*work.leader())

    return None if progress is None and on_pass is None else watch


def decode_one(request: Request, watch: Watch | None = None) -> Decodes:
    return complete(request.model, decoding(request), watch)


class Decoded(NamedTuple):
    request: Request | None
    outcome: Decodes | Exception
    seconds: float  # its share of the time, by its share of each pass's tokens


def decode_each(
    model: Model, requests: Iterable[Request | Exception], token_budget: int | None = None
) -> Iterator[Decoded]:
    """In order, several to a pass. An exception among `requests` is that query's outcome."""
    priors: Priors = {}
    asked: deque[Request | None] = deque()

    def program(request: Request | Exception) -> Program[Decodes]:
        asked.append(request if isinstance(request, Request) else None)
        if isinstance(request, Exception):
            raise request
        return (yield from decoding(request, priors))

    return (
        Decoded(asked.popleft(), cast(Decodes | Exception, job.outcome), job.seconds)
        for job in stream(model, map(program, requests), Budget.of(model, token_budget))
    )
