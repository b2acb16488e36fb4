"""Ranks that are forks of one process, since each would otherwise spend seconds on imports."""

import multiprocessing
import os
from unittest import mock

import torch.multiprocessing

IMPORTS = ["tests.support", "dllm_fast.models.checkpoints.loading", "dllm_fast.routing.api"]
IMPORTS += ["transformers.tokenization_utils_tokenizers", "tests.commands"]
IMPORTS += ["dllm_fast.evaluation.runner"]


def spawn(function, arguments, ranks):
    """As `torch.multiprocessing.spawn`, with gloo on the loopback and one thread a rank."""
    multiprocessing.set_forkserver_preload(IMPORTS)
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1"):
        torch.multiprocessing.start_processes(function, arguments, ranks, start_method="forkserver")
