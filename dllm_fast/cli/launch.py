"""Run experiments in this process, alone or as one rank of `torchrun`."""

import dataclasses
import warnings
from collections.abc import Sequence

import torch
import torch.distributed as dist

from dllm_fast.cli.examples import no_room
from dllm_fast.cli.options import ModelOptions
from dllm_fast.cli.progress import progress_bar
from dllm_fast.evaluation import environment
from dllm_fast.evaluation.experiment import Experiment
from dllm_fast.evaluation.runner import evaluate
from dllm_fast.prompts.prompt import PromptTooLong


def run_experiments(experiments: Sequence[Experiment], model: ModelOptions) -> bool:
    """Whether this process is the one that should report."""
    if not environment.launched_with_others():
        _run(experiments, model)
        return True
    if model.device in (None, "cuda") and torch.cuda.is_available():
        model = dataclasses.replace(model, device=environment.own_gpu())
    environment.join()
    try:
        _run(experiments, model)
        return dist.get_rank() == 0
    finally:
        dist.destroy_process_group()


def _run(experiments: Sequence[Experiment], model: ModelOptions) -> None:
    for number, experiment in enumerate(experiments, 1):
        label = (
            experiment.task.name
            if len(experiments) == 1
            else f"{number}/{len(experiments)} {experiment.folder.name}"
        )
        with progress_bar(label) as update:

            def progress(done: int, total: int, scored: int, right: int) -> None:
                accuracy = f", accuracy {right / scored:.1%}" if scored else ""
                update(done / max(total, 1), f" ({done:,}/{total:,}){accuracy}")

            try:
                evaluate(experiment, model.load, progress)
            except PromptTooLong as error:  # the examples alone are; the other runs may fit
                if len(experiments) == 1:
                    raise ValueError(no_room(error, len(experiment.selection.examples))) from None
                warnings.warn(f"skipping {experiment.folder.name}: {error}", stacklevel=1)
