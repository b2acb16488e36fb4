"""Fused confidence and unmasking, for any masked-diffusion sampler. Needs only torch."""

from dllm_fast.ops.confidence_op import confidence
from dllm_fast.ops.unmask_op import unmask_step

__all__ = ["confidence", "unmask_step"]
