"""Run evaluation jobs in this process, alone or as one rank of `torchrun`."""

import dataclasses
import warnings
from collections.abc import Sequence

import torch
import torch.distributed as dist

from dllm_fast.analysis.attention import attention_record
from dllm_fast.cli.examples import no_room
from dllm_fast.cli.options import ModelOptions
from dllm_fast.cli.progress import progress_bar
from dllm_fast.evaluation import ranks
from dllm_fast.evaluation.runner import Job, evaluate
from dllm_fast.prompts.prompt import PromptTooLong


def run_jobs(jobs: Sequence[Job], model: ModelOptions) -> bool:
    """Whether this process is the one that should report."""
    if not ranks.launched_with_others():
        _run(jobs, model)
        return True
    if model.device in (None, "cuda") and torch.cuda.is_available():
        model = dataclasses.replace(model, device=ranks.own_gpu())
    ranks.join()
    try:
        _run(jobs, model)
        return dist.get_rank() == 0
    finally:
        dist.destroy_process_group()


def _run(jobs: Sequence[Job], model: ModelOptions) -> None:
    for number, job in enumerate(jobs, 1):
        label = job.task.name if len(jobs) == 1 else f"{number}/{len(jobs)} {job.folder.name}"
        with progress_bar(label) as update:

            def progress(done: int, total: int, scored: int, right: int) -> None:
                accuracy = f", accuracy {right / scored:.1%}" if scored else ""
                update(done / max(total, 1), f" ({done:,}/{total:,}){accuracy}")

            try:
                evaluate(job, model.load, attention_record, progress)
            except PromptTooLong as error:  # the examples alone are; the other runs may fit
                if len(jobs) == 1:
                    raise ValueError(no_room(error, len(job.selection.examples))) from None
                warnings.warn(f"skipping {job.folder.name}: {error}", stacklevel=1)
