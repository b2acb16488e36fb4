"""Fused kernels on logits, for any masked-diffusion sampler. They need only torch.

In shapes, B is the batch, G the answer's positions and V the vocabulary. On a CPU, a call of
`unmask_step` goes through these files:

    unmask_op.py          checks the arguments (settings.py), and packs them into a `Step` (step.py)
    backends.py           picks the backend for the tensors' device
    native.py             turns the tensors into addresses and strides
    csrc/cpu.cpp          turns those into the structs of kernels/include/dllm_fast/kernels.h
    kernels/cpu/ops.cpp   shares the positions among threads, and commits the best positions
    kernels/cpu/path.cpp  finds one position's confidence, token and rank

reference.py computes the same results in plain PyTorch, and is the shortest account of them.
"""

from dllm_fast.ops.sample_op import sample
from dllm_fast.ops.softmax_ops import confidence, log_probability
from dllm_fast.ops.unmask_op import unmask_step

__all__ = ["confidence", "log_probability", "sample", "unmask_step"]
