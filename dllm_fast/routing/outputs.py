"""Turns the engine's finished sequences into the `Placement` objects that users get."""

import dataclasses
from collections.abc import Sequence
from functools import partial
from itertools import zip_longest
from typing import cast

import numpy as np

from dllm_fast.decoding.ending import Pieces
from dllm_fast.decoding.history import History
from dllm_fast.decoding.scores import SCORES
from dllm_fast.engine.decode_work import DecodeWork
from dllm_fast.prompts.prompt import Prompt
from dllm_fast.routing.placement import Placement
from dllm_fast.routing.plan import Plan
from dllm_fast.routing.results import Decodes


def decodes_of(plan: Plan, work: DecodeWork, earlier_passes: Sequence[int] = ()) -> Decodes:
    """Return all N+1 placements. `earlier_passes` counts each one's passes before this work."""
    placements, histories = [], {}
    for position, passes in zip_longest(range(plan.shots + 1), earlier_passes, fillvalue=0):
        placement, history = _placement(plan, work, position)
        if passes:
            passes += placement.forward_passes
            placement = dataclasses.replace(placement, forward_passes=passes)
        placements.append(placement)
        if history is not None:
            histories[position] = history
    return Decodes(placements, histories)


def unstarted(plan: Plan, position: int) -> Placement:
    """Return a placement that got no pass. Its `input_ids` are laid out only if they are read."""
    length, mask_id = plan.gen_length, plan.model.mask_id
    return Placement(
        position=position,
        text="",
        finished=False,
        average_confidence=None,
        decoded_confidence=None,
        input_ids=cast(list[int], partial(_row_ids, plan.prompt, position, length, mask_id)),
        tokens=[mask_id] * length,
        unmask_step=[-1] * length,
        answer_length=0,
        forward_passes=0,
        trace=np.empty((0, length), np.float32),
        _settings=plan.chosen_by_fast,
    )


def _row_ids(prompt: Prompt, position: int, length: int, mask_id: int) -> list[int]:
    return prompt.row(position, length, mask_id).ids


def _placement(plan: Plan, work: DecodeWork, position: int) -> tuple[Placement, History | None]:
    """Return one placement and, if it finished, its history."""
    placement, ending = unstarted(plan, position), plan.ending
    if (sequence := work.sequences.get(position)) is None:
        return placement, None
    recorder, shared = sequence.recorder, sequence.shared
    tokens, unmask_step = sequence.cells().tolist()
    so_far = dict(
        input_ids=sequence.row.ids,
        tokens=tokens,
        unmask_step=unmask_step,
        forward_passes=sequence.forward_passes + (shared.prefills if shared else 0),
        trace=recorder.trace,
        _cached_tokens=shared.cached_tokens if shared else 0,
    )
    if not work.finished(position):
        return dataclasses.replace(placement, **so_far), None

    answer = sequence.answer
    history = recorder.closed(answer.columns, sequence.flaw)
    scores = {
        name: 1 - score.shortfall(history)
        for name, score in SCORES.items()
        if work.scored or not score.needs_final_pass
    }
    finished = dataclasses.replace(
        placement,
        **so_far,
        text=answer.text,
        finished=True,
        average_confidence=scores.get("average"),
        decoded_confidence=scores.get("decoded"),
        answer_length=len(answer.columns),
        fields=answer.fields,
        scores=scores,
        finish_reason=answer.reason,
        parse_error=answer.parse_error,
        _pieces=Pieces(_answer_only(tokens, answer.columns, plan.model.mask_id), ending.decode),
        _leads=ending.leads,
        _parsed=answer.parsed,
        _flaw=history.flaw,
    )
    return finished, history


def _answer_only(tokens: list[int], columns: Sequence[int], mask_id: int) -> list[int]:
    """Cut `tokens` after the last of `columns`, and mask those that follow each blank's end."""
    kept = set(columns)
    return [tokens[i] if i in kept else mask_id for i in range(max(kept, default=-1) + 1)]
