"""A mixture of experts as two grouped products. No tensor's size depends on the routing."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dllm_fast.models.forward.shape import Shape


class GroupedLinear(nn.Module):
    """A linear layer for each expert."""

    def __init__(self, experts: int, inputs: int, outputs: int) -> None:
        super().__init__()
        bound = inputs**-0.5
        self.weight = nn.Parameter(torch.empty(experts, outputs, inputs).uniform_(-bound, bound))

    def forward(self, x: Tensor, ends: Tensor) -> Tensor:
        """Apply each expert to its rows. `x` is sorted by expert; expert e ends at `ends[e]`."""
        return F.grouped_mm(x, self.matrices().mT, offs=ends)

    def matrices(self) -> Tensor:
        return self.weight


class Experts(nn.Module):
    """An MLP that sends each token to its likeliest experts, and adds up their results.

    The results are weighted by the router's softmax over all experts, which is not renormalised.
    """

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.count, self.active = shape.experts, shape.active_experts
        self.router = nn.Linear(shape.width, shape.experts, bias=False)
        self.gate_up = GroupedLinear(shape.experts, shape.width, 2 * shape.mlp)
        self.down = GroupedLinear(shape.experts, shape.mlp, shape.width)

    def forward(self, x: Tensor) -> Tensor:
        """Return the mixture's output for tokens `x`. Both are [N, width]."""
        shares, chosen = self.router(x).softmax(-1, dtype=torch.float32).topk(self.active)
        experts, order = chosen.flatten().sort(stable=True)  # [N * active]
        every = torch.arange(self.count, device=x.device)
        ends = torch.searchsorted(experts, every, right=True, out_int32=True)
        gate, up = self.gate_up(x[order // self.active], ends).chunk(2, -1)
        results = self.down(F.silu(gate) * up, ends)
        # Unsort the results and then sum them, since atomic adds would round differently each run.
        results = torch.empty_like(results).index_copy(0, order, results)
        return (results.unflatten(0, (-1, self.active)) * shares.to(x.dtype)[..., None]).sum(1)


def compilable(shape: Shape, like: Tensor) -> bool:
    """Return whether the model can be compiled. Grouped products compile in bfloat16 only."""
    return not shape.experts or like.dtype == torch.bfloat16


def capturable(shape: Shape, like: Tensor) -> bool:
    """Return whether a CUDA graph can capture the model's passes.

    Where torch has no kernel for grouped products, it reads their sizes on the host, which a graph
    can't do.
    """
    if not shape.experts:
        return True
    fits = like.is_cuda and like.dtype == torch.bfloat16
    return fits and torch.cuda.get_device_capability(like.device)[0] in (9, 10)
