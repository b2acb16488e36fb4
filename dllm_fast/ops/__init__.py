"""Fused kernels on logits, for any masked-diffusion sampler. Needs only torch."""

from dllm_fast.ops.softmax_ops import confidence, log_probability
from dllm_fast.ops.unmask_op import unmask_step

__all__ = ["confidence", "log_probability", "unmask_step"]
