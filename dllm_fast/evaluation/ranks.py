"""Join the other processes of `torchrun`, each on its own GPU."""

import datetime
import os

import torch
import torch.distributed as dist


def launched_with_others() -> bool:
    return int(os.environ.get("WORLD_SIZE", 1)) > 1


def own_gpu() -> str:
    """Make this rank's GPU the current one, and name it."""
    local = int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count()
    torch.cuda.set_device(local)
    return f"cuda:{local}"


def join() -> None:
    """Ranks exchange only a few small objects, and one may finish hours before another."""
    dist.init_process_group("gloo", timeout=datetime.timedelta(days=7))
