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
        self._packed = pack(linear.weight)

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
        super().__setstate__(state | {"_packed": pack(state["_packed"])})


class TiedLinear(nn.Linear):
    """A head whose weight is also the embedding. Packing would double it; oneDNN still pays."""

    def forward(self, x: Tensor) -> Tensor:
        return _onednn._linear_pointwise(x, self.weight, self.bias, "none", [], "")


def pack(weight: Tensor) -> Tensor:
    return _onednn._reorder_linear_weight(weight, _USUAL_ROWS)


def pack_linears(net: nn.Module) -> None:
    """Pack each plain float32 CPU layer in place, one at a time."""
    if not torch.backends.mkldnn.is_available():
        return
    embeddings = [x.weight for x in net.modules() if isinstance(x, nn.Embedding)]
    for name in [name for name, x in net.named_modules() if type(x) is nn.Linear]:
        layer: Any = net.get_submodule(name)
        weight = layer.weight
        if type(weight) is not nn.Parameter or not weight.is_cpu or weight.dtype != torch.float32:
            continue
        if any(weight is embedding for embedding in embeddings):
            layer.__class__ = TiedLinear
        else:
            net.set_submodule(name, PackedLinear(layer))


def unpack_linears(module: nn.Module) -> None:
    """The reverse, for the compiler, which can't read a packed weight."""
    for name, child in list(module.named_children()):
        if isinstance(child, PackedLinear):
            plain = nn.Linear(1, 1, bias=False, device="meta")
            plain.weight, plain.bias = nn.Parameter(child.weight, requires_grad=False), child.bias
            setattr(module, name, plain)
        elif isinstance(child, TiedLinear):
            child.__class__ = nn.Linear  # type: ignore[assignment]
        else:
            unpack_linears(child)
