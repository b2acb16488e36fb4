"""A model and some queries to time it on: a user's own, or random weights of a true shape."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers

import dllm_fast
from benchmarks.plain import FullForward
from benchmarks.shapes import (
    SHAPES,
    TASKS,
    fastest_dtype,
    few_shot_prompt,
    plain_twin,
    random_model,
)
from dllm_fast import Model, Prompt
from dllm_fast.models.forward.transformer import Transformer
from dllm_fast.tasks import get_task, sudoku

SHOTS = 4


@dataclass(frozen=True)
class Workload:
    model: Model
    queries: list[dict[str, Any]]  # each has the arguments of `route` that give its prompt
    prompts: list[Prompt]  # the same queries, tokenized
    gen_length: int
    trained: bool  # random weights make scores, and so every adaptive cost, meaningless

    def plain_forward(self) -> FullForward:
        if type(self.model.forward) is Transformer:  # a diffusion model, and not a masked LM
            return plain_twin(self.model.forward)
        name, dtype = self.model.name, self.model.dtype
        net = transformers.AutoModelForMaskedLM.from_pretrained(name, dtype=dtype)
        net.to(self.model.device)
        return lambda input_ids: net(input_ids=input_ids).logits


def on_random_weights(
    shape: str, task: str, device: str, queries: int, gen_length: int | None
) -> Workload:
    if task not in TASKS:
        raise ValueError(f"with random weights, --task is gsm8k or sudoku; got {task!r}")
    tokens, length = TASKS[task]
    model = random_model(SHAPES[shape], device, fastest_dtype(device))
    prompts = [few_shot_prompt(tokens, length, min(26, tokens // 8))] * queries
    asked = [dict(query=prompt) for prompt in prompts]
    return Workload(model, asked, prompts, gen_length or length, trained=False)


def on_real_weights(
    name: str, task: str, file: Path | None, device: str, queries: int, gen_length: int | None
) -> Workload:
    """The queries are worded by the task's own template, also for a chat model."""
    from dllm_fast.evaluation.selection import select  # random weights need none of its packages

    # The pocket model was trained on Sudokus of five clues.
    own = sudoku.with_clues(5) if (name, task) == ("pocket", "sudoku") else get_task(task)
    chosen = select(own, data=file, shots=SHOTS, limit=queries)
    model = dllm_fast.load(name, device)
    wording = dict(template=own.template, instruction=own.instruction, stop=own.stop)
    asked = [dict(query=x.input, examples=chosen.examples, **wording) for x in chosen.queries]
    prompts = [Prompt.from_text(model, **arguments) for arguments in asked]
    return Workload(model, asked, prompts, gen_length or own.gen_length, trained=True)
