"""A model, its plain twin and some prompts, from command-line options."""

import argparse
from dataclasses import dataclass

import torch
import transformers

import dllm_fast
from benchmarks.plain import FullForward
from benchmarks.shapes import SHAPES, TASKS, plain_twin, random_model, random_prompt
from dllm_fast import Model, Prompt
from dllm_fast.decoding.schedule import commit_counts
from dllm_fast.models.forward.transformer import Transformer
from dllm_fast.prompts.prompt import Row
from dllm_fast.tasks import get_task


@dataclass(frozen=True)
class Workload:
    name: str
    model: Model
    prompts: list[Prompt]
    gen_length: int
    trained: bool  # random weights make scores, and so every adaptive cost, meaningless

    def rows(self, prompt: Prompt) -> list[Row]:
        placements = range(len(prompt.examples) + 1)
        return [prompt.row(p, self.gen_length, self.model.mask_id) for p in placements]

    def counts(self, steps: int) -> list[int]:
        return commit_counts(self.model.family, self.gen_length, steps, None)

    def plain_forward(self) -> FullForward:
        if type(self.model.forward) is Transformer:  # a diffusion model, and not ModernBERT
            return plain_twin(self.model.forward)
        net = transformers.AutoModelForMaskedLM.from_pretrained(self.name, dtype=self.model.dtype)
        net.to(self.model.device)
        return lambda input_ids: net(input_ids=input_ids).logits


def parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    add = parser.add_argument
    add("--model", required=True, help=f"a hub id, a folder, or random {', '.join(SHAPES)}")
    add("--task", default="countdown", help=f"as for eval; with random weights {', '.join(TASKS)}")
    add("--data", help="the task's file")
    add("--gen-length", type=int, help="by default the task's")
    add("--shots", type=int, default=4)
    add("--queries", type=int, default=1)
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    return parser


def load(options: argparse.Namespace) -> Workload:
    if options.model in SHAPES:
        if options.task not in TASKS:
            raise SystemExit(f"with random weights, --task is one of {', '.join(TASKS)}")
        tokens, length = TASKS[options.task]
        dtype = torch.float32 if options.device == "cpu" else torch.bfloat16
        model = random_model(SHAPES[options.model], options.device, dtype)
        prompts = [random_prompt(tokens, length, options.shots)] * options.queries
        return Workload(options.model, model, prompts, options.gen_length or length, trained=False)

    from dllm_fast.evaluation.selection import select  # random weights need none of its packages

    task = get_task(options.task)
    chosen = select(task, data=options.data, shots=options.shots, limit=options.queries)
    model = dllm_fast.load(options.model, options.device)
    wording = dict(template=task.template, instruction=task.instruction, stop=task.stop)
    prompts = [Prompt.from_text(model, q.input, chosen.examples, **wording) for q in chosen.queries]
    length = options.gen_length or task.gen_length
    return Workload(options.model, model, prompts, length, trained=True)
