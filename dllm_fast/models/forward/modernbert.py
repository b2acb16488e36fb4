"""A lean forward for ModernBERT in float32 on a CPU, the model that people try on a laptop.

Its products run in oneDNN, on weights packed once, with GELU, the gate and the residuals fused
into them. RoPE is one complex multiplication in place, and the last layer finishes on the answer
rows only.
"""

import functools
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dllm_fast.models.forward.arena import as_batch
from dllm_fast.models.forward.flat import Flat, PackedForward
from dllm_fast.models.forward.onednn import pack

_onednn = torch.ops.mkldnn  # the ops that torch.compile lowers a frozen model's linear layers to
_arange = functools.partial(torch.arange, dtype=torch.float32, device="cpu")


def fits(net: Any) -> bool:
    config = net.config
    return (
        config.model_type == "modernbert"
        and torch.backends.mkldnn.is_available()
        and (net.device.type, net.dtype) == ("cpu", torch.float32)
        and not (config.attention_bias or config.mlp_bias)
        and config.hidden_activation == "gelu"
        and all(
            config.rope_parameters[kind]["rope_type"] == "default" for kind in config.layer_types
        )
    )


class _Layer(NamedTuple):
    kind: str
    attention_norm: nn.Module
    mlp_norm: nn.Module
    qkv: Tensor
    out: Tensor
    gate: Tensor
    up: Tensor
    down: Tensor

    def __reduce__(self) -> tuple[Any, ...]:
        return _packed_layer, (*self[:3], *(weight.to_dense() for weight in self[3:]))


def _packed_layer(kind: str, attention_norm: Any, mlp_norm: Any, *weights: Tensor) -> _Layer:
    return _Layer(kind, attention_norm, mlp_norm, *map(pack, weights))


def _pack(kind: str, layer: Any, head_size: int) -> _Layer:
    # RoPE pairs channel j with j + size/2. As neighbours, they are one complex number.
    *qk, v = layer.attn.Wqkv.weight.chunk(3)
    qk = [w.unflatten(0, (-1, 2, head_size // 2)).transpose(1, 2).flatten(0, 2) for w in qk]
    weights = torch.cat([*qk, v]), layer.attn.Wo.weight, *layer.mlp.Wi.weight.chunk(2)
    return _packed_layer(kind, layer.attn_norm, layer.mlp_norm, *weights, layer.mlp.Wo.weight)


class LeanModernBert(PackedForward):
    """A `Forward` with the weights of a `ModernBertForMaskedLM`, which it doesn't keep alive."""

    def __init__(self, net: Any) -> None:
        body, config = net.model, net.config
        self.config, self.head_size = config, config.hidden_size // config.num_attention_heads
        self.embeddings, self.final_norm = body.embeddings, body.final_norm
        self.head = nn.Sequential(net.head, net.decoder)
        self.layers = [
            _pack(kind, layer, self.head_size)
            for kind, layer in zip(config.layer_types, body.layers, strict=True)
        ]

    __call__ = PackedForward.forward

    def packed(self, flat: Flat) -> Tensor:
        with torch.autocast("cpu", enabled=False):
            return self.head(self._layers(flat))

    def encode(self, input_ids: Tensor) -> Tensor:
        """The final hidden states of every row, [B, L, width]."""
        return self._layers(Flat.of_batch(input_ids, None)).unflatten(0, input_ids.shape)

    @torch.no_grad()
    def _layers(self, flat: Flat) -> Tensor:
        """The final hidden states of the wanted tokens."""
        x, linear = self.embeddings(flat.tokens[:1])[0], _onednn._linear_pointwise
        at, longest = flat.tokens[1], max(stripe.keys for stripe in flat.stripes)
        phases = {kind: self._phases(kind, longest)[at] for kind in set(self.config.layer_types)}
        far = (_arange(longest)[:, None] - _arange(longest)).abs() > self.config.sliding_window
        window = x.new_zeros(longest, longest).masked_fill_(far, -torch.inf)

        for layer in self.layers:
            qkv = linear(layer.attention_norm(x), layer.qkv, None, "none", [], "")
            qkv = qkv.unflatten(-1, (3, -1, self.head_size))  # [N, 3, heads, size]
            torch.view_as_complex(qkv[:, :2].unflatten(-1, (-1, 2))).mul_(phases[layer.kind])
            (q, k, v), attended, first = qkv.unbind(1), [], 0
            kept = flat.wanted if layer is self.layers[-1] else None
            if kept is not None:
                x, q, at = x[kept], q[kept], at[kept]
            for rows, queries, wanted, keys, first_key in flat.stripes:
                count, mask = queries if kept is None else wanted, None
                if layer.kind == "sliding_attention":
                    own = at[first : first + rows * count].view(rows, 1, count)
                    mask = window[:keys, :keys] if kept is None else window[own, :keys]
                own_k, own_v = (as_batch(t, first_key, rows, keys) for t in (k, v))
                own_q = as_batch(q, first, rows, count)
                result = F.scaled_dot_product_attention(own_q, own_k, own_v, mask)
                attended.append(result.transpose(1, 2).flatten(0, 1))
                first += rows * count
            x = linear.binary(torch.cat(attended).flatten(1), x, layer.out, None, "add")
            h = layer.mlp_norm(x)
            gate = linear(h, layer.gate, None, "gelu", [], "none")
            x = linear.binary(
                linear.binary(h, gate, layer.up, None, "mul"), x, layer.down, None, "add"
            )
        return self.final_norm(x)

    def _phases(self, kind: str, length: int) -> Tensor:
        """[L, 1, 1, size/2] unit complex numbers."""
        theta, size = self.config.rope_parameters[kind]["rope_theta"], self.head_size
        angles = _arange(length)[:, None] * (1 / theta ** (_arange(0, size, 2) / size))
        return torch.polar(torch.ones_like(angles), angles)[:, None, None]
