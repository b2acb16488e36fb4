"""Four placements on several ranks against one. A rank has one GPU, or one CPU thread."""

import argparse
import json
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist

from benchmarks import workload
from benchmarks.measure import medians
from dllm_fast import route


def _rank(rank: int, options: argparse.Namespace, folder: Path) -> None:
    torch.set_num_threads(1)
    if options.device == "cuda":
        torch.cuda.set_device(rank)
    dist.init_process_group("gloo", f"file://{folder}/store", world_size=options.ranks, rank=rank)
    work = workload.load(argparse.Namespace(**vars(options) | {"shots": 3}))
    query = work.model, work.prompts[0], [], work.gen_length
    works = {
        "alone": lambda: rank or route(*query),
        "shared": lambda: route(*query, group=dist.group.WORLD),
    }
    seconds = medians(works, options.device, 3, before=dist.barrier)
    if rank == 0:
        (folder / "seconds").write_text(json.dumps(seconds))
    dist.destroy_process_group()


def measure(options: argparse.Namespace) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_rank, (options, Path(folder)), options.ranks)
        seconds = json.loads(Path(folder, "seconds").read_text())
    return seconds | {"ranks": options.ranks, "ratio": seconds["shared"] / seconds["alone"]}


def describe(found: dict[str, float]) -> str:
    return (
        "Four placements: {shared:.3g} s on {ranks} ranks, {ratio:.2f}x the {alone:.3g} s of one."
    ).format(**found)
