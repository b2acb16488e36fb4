"""Products on a CPU, with weights that are laid out for oneDNN once instead of at every call."""

from typing import Any

import torch
from torch import Tensor, nn

_onednn = torch.ops.mkldnn  # the ops that torch.compile lowers a frozen model's linear layers to
_USUAL_ROWS = 256


class PackedLinear(nn.Module):
    """An `nn.Linear` for inference. The packed weight is the only copy."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.bias = linear.bias
        self._packed = _onednn._reorder_linear_weight(linear.weight, _USUAL_ROWS)

    @property
    def weight(self) -> Tensor:
        """A plain copy."""
        return self._packed.to_dense()

    def forward(self, x: Tensor) -> Tensor:
        return _onednn._linear_pointwise(x, self._packed, self.bias, "none", [], "")

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination[f"{prefix}weight"] = self.weight
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_packed": self.weight}

    def __setstate__(self, state: dict[str, Any]) -> None:
        packed = _onednn._reorder_linear_weight(state["_packed"], _USUAL_ROWS)
        super().__setstate__(state | {"_packed": packed})


def pack_linears(module: nn.Module) -> None:
    """Pack each float32 CPU layer in place, one at a time."""
    if not torch.backends.mkldnn.is_available():
        return
    for name in [name for name, _ in module.named_children()]:
        child = getattr(module, name)
        if type(child) is not nn.Linear:
            pack_linears(child)
        elif child.weight.is_cpu and child.weight.dtype == torch.float32:
            setattr(module, name, PackedLinear(child))


def unpack_linears(module: nn.Module) -> None:
    """The reverse, for the compiler, which can't read a packed weight."""
    for name, child in list(module.named_children()):
        if isinstance(child, PackedLinear):
            plain = nn.Linear(1, 1, bias=False, device="meta")
            plain.weight, plain.bias = nn.Parameter(child.weight, requires_grad=False), child.bias
            setattr(module, name, plain)
        else:
            unpack_linears(child)
