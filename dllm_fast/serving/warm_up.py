"""Warms the server up, so that no client waits while kernels compile or graphs are captured."""

import contextlib
import dataclasses
import time
from typing import Any

import numpy as np
import torch

from dllm_fast.decoding.sampler import Sampler
from dllm_fast.engine.budget import CPU_PASS
from dllm_fast.engine.jobs import Program
from dllm_fast.engine.scoring_work import LogProbabilities, ScoringRow, ScoringWork
from dllm_fast.engine.thread import EngineThread
from dllm_fast.models.forward.caching import CachingForward
from dllm_fast.models.forward.onednn import spare_rows
from dllm_fast.models.forward.packed_batch import BatchRow
from dllm_fast.models.model import Model
from dllm_fast.prompts.prompt import Prompt
from dllm_fast.routing.estimators import Candidate, Estimator, likelihoods
from dllm_fast.routing.options import Options
from dllm_fast.routing.programs import routing
from dllm_fast.routing.resolve import resolve
from dllm_fast.serving.bodies import read_body
from dllm_fast.serving.errors import ApiError
from dllm_fast.serving.served_model import ServedModel

SHAPES_SECONDS = 5.0
_PROBED = 96  # masks: enough for an automatic length to ask the model


def warm_up(served_model: ServedModel, engine: EngineThread) -> None:
    """Run a small request of each kind. A fault of the model's shows here, before any client."""
    model, options = served_model.model, served_model.options
    own, backend = options.sampler, options.backend
    prompt = Prompt(query=[model.mask_id] * 4, examples=[[model.mask_id] * 4])
    samplers = [own, *(dataclasses.replace(own, temperature=1.0, top_p=p) for p in (None, 0.9))]
    if isinstance(model.forward, CachingForward) and (model.forward.graphed or options.fast):
        # The first cached request allocates the whole KV cache, and captures its graphs.
        samplers.insert(0, Sampler(share_examples=True, threshold=0.9))

    def decode(cap: int = 1, **settings: Any) -> Program:
        return routing(resolve(model, prompt, (), Options(**settings, backend=backend), cap=cap))

    programs = [decode(gen_length=2, sampler=sampler) for sampler in samplers]
    programs.append(decode(gen_length=1, positions=[-1]))  # one row is compiled apart from many
    if model.eos_ids:
        programs.append(decode(_PROBED, gen_length="auto", steps=1, positions=[-1], score=None))
    estimator = Estimator("chain", backend=backend)
    programs.append(likelihoods([Candidate(prompt, 0, (0,))], estimator, model))
    for program in programs:
        engine.submit(program).result()
    if isinstance(model.forward, CachingForward) and torch.device(model.device).type == "cpu":
        most = min(CPU_PASS, engine.core.budget.per_pass, model.max_length or CPU_PASS)
        engine.submit(_each_shape(model, model.forward.shape.width, most)).result()

    # The chat template is compiled too, and so is the vocabulary that grammars read.
    for fields in (b"", b', "regex": "a"'):
        chat = read_body(b'{"model": "", "input": "?"%b}' % fields, "responses")
        with contextlib.suppress(ApiError):
            served_model.plan(dataclasses.replace(chat, model=served_model.name), chat.queries[0])


def _each_shape(model: Model, width: int, most: int) -> Program[None]:
    """Run a pass of each size for which oneDNN generates code, for up to `SHAPES_SECONDS`.

    oneDNN keeps that code, so if the rare sizes were left to the traffic, memory would creep up for
    hours.
    """
    consumer, end = LogProbabilities(1, 0.0, False, None), time.monotonic() + SHAPES_SECONDS
    tokens = 1
    while tokens <= most and time.monotonic() < end:
        row = BatchRow(np.full(tokens, model.mask_id), np.arange(tokens))
        ids = np.zeros((tokens, 1), np.int64)
        yield ScoringWork([ScoringRow((row,), ids, consumer, lambda _: None)], 1, tokens)
        tokens += 1 + spare_rows(tokens + 1, width)
