"""Small requests of each kind, so that no client pays for compiling kernels or capturing graphs."""

import contextlib
import dataclasses
import time

import numpy as np
import torch

from dllm_fast.decoding.sampler import Sampler
from dllm_fast.engine.budget import CPU_PASS
from dllm_fast.engine.jobs import Program
from dllm_fast.engine.weighing import LogProbabilities, Question, Weighing
from dllm_fast.engine.worker import Worker
from dllm_fast.models.forward.caching import CachingForward
from dllm_fast.models.forward.flat import Line
from dllm_fast.models.forward.onednn import _spare_rows
from dllm_fast.models.model import Model
from dllm_fast.prompts.prompt import Prompt
from dllm_fast.routing.likelihood import Candidate, Estimator, likelihoods
from dllm_fast.routing.programs import routing
from dllm_fast.routing.request import Request
from dllm_fast.routing.settings import Settings
from dllm_fast.serving.bodies import read_body
from dllm_fast.serving.offer import Offer
from dllm_fast.serving.refusal import Refusal

SHAPES_SECONDS = 5.0
_PROBED = 96  # masks: enough for an automatic length to ask the model


def warm_up(offer: Offer, worker: Worker) -> None:
    """A fault of the model's is raised here, before any client meets it."""
    model, own, backend = offer.model, offer.settings.sampler, offer.settings.backend
    prompt = Prompt(query=[model.mask_id] * 4, examples=[[model.mask_id] * 4])
    samplers = [own, *(dataclasses.replace(own, temperature=1.0, top_p=p) for p in (None, 0.9))]
    if isinstance(model.forward, CachingForward) and (model.forward.graphed or offer.settings.fast):
        # The first cached request has the whole arena made, and its graphs captured.
        samplers.insert(0, Sampler(share_examples=True, threshold=0.9))

    def decode(longest: int = 1, **settings: object) -> Program:
        checked = Settings(**settings, backend=backend)  # type: ignore[arg-type]
        return routing(Request(model, prompt, checked, longest=longest))

    programs = [decode(gen_length=2, sampler=sampler) for sampler in samplers]
    programs.append(decode(gen_length=1, positions=[-1]))  # one row is compiled apart from many
    if model.eos_ids:
        programs.append(decode(_PROBED, gen_length="auto", steps=1, positions=[-1], score=None))
    estimator = Estimator("chain", Settings(gen_length=1, backend=backend))
    programs.append(likelihoods([Candidate(prompt, 0, (0,))], estimator, model))
    for program in programs:
        worker.submit(program).result()
    if isinstance(model.forward, CachingForward) and torch.device(model.device).type == "cpu":
        most = min(CPU_PASS, worker.driver.budget.per_pass, model.max_length or CPU_PASS)
        worker.submit(_each_shape(model, model.forward.shape.width, most)).result()

    # The chat template is compiled too, and so is the vocabulary that grammars read.
    for fields in (b"", b', "regex": "a"'):
        chat = read_body(b'{"model": "", "input": "?"%b}' % fields, "responses")
        with contextlib.suppress(Refusal):
            offer.request(dataclasses.replace(chat, model=offer.name), chat.queries[0])


def _each_shape(model: Model, width: int, most: int) -> Program[None]:
    """A pass of each size for which oneDNN writes code and keeps it, while `SHAPES_SECONDS` last.

    Left to the traffic, the rare sizes would make memory creep up for hours.
    """
    reducer, end = LogProbabilities(1, 0.0, False, None), time.monotonic() + SHAPES_SECONDS
    tokens = 1
    while tokens <= most and time.monotonic() < end:
        line = Line(np.full(tokens, model.mask_id), np.arange(tokens))
        question = Question((line,), np.zeros((tokens, 1), np.int64), reducer, lambda _: None)
        yield Weighing([question], 1, tokens)
        tokens += 1 + _spare_rows(tokens + 1, width)
