"""A lean forward for ModernBERT in float32 on a CPU, the model that people try on a laptop.

Its products run in oneDNN, on weights packed once, with GELU, the gate and the residuals fused
into them. RoPE is one complex multiplication in place, and the last layer finishes on the answer
rows only.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dllm_fast.models.forward.onednn import pack
from dllm_fast.models.forward.parts import Part, join, places, split, take_rows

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


class LeanModernBert:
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

    def __call__(self, input_ids: Tensor, positions: Tensor) -> Tensor:
        return self.together([Part(input_ids, positions)])[0]

    def together(self, parts: Sequence[Part]) -> list[Tensor]:
        """Each part's logits, from one read of the weights."""
        tokens, rows = [part.input_ids for part in parts], [part.positions for part in parts]
        with torch.autocast("cpu", enabled=False):
            return split(self.head(self._layers(tokens, rows)), rows)

    def encode(self, input_ids: Tensor) -> Tensor:
        """The final hidden states of every row, [B, L, width]."""
        return self._layers([input_ids], [places(input_ids)]).unflatten(0, input_ids.shape)

    @torch.no_grad()
    def _layers(self, tokens: Sequence[Tensor], rows: Sequence[Tensor]) -> Tensor:
        """The final hidden states of `rows`, end to end."""
        x, linear = self.embeddings(join(tokens)[None])[0], _onednn._linear_pointwise
        at, longest = join([places(ids) for ids in tokens]), max(ids.shape[1] for ids in tokens)
        phases = {kind: self._phases(kind, longest)[at] for kind in set(self.config.layer_types)}
        far = (_arange(longest)[:, None] - _arange(longest)).abs() > self.config.sliding_window
        window = x.new_zeros(longest, longest).masked_fill_(far, -torch.inf)

        for layer in self.layers:
            qkv = linear(layer.attention_norm(x), layer.qkv, None, "none", [], "")
            qkv = qkv.unflatten(-1, (3, -1, self.head_size))  # [N, 3, heads, size]
            torch.view_as_complex(qkv[:, :2].unflatten(-1, (-1, 2))).mul_(phases[layer.kind])
            last, attended = layer is self.layers[-1], []
            for own, wanted in zip(split(qkv, tokens), rows, strict=True):
                (q, k, v), near = own.unbind(2), window[: own.shape[1], : own.shape[1]]
                if last:
                    q, near = take_rows(q, wanted), near[wanted][:, None]
                mask = near if layer.kind == "sliding_attention" else None
                q, k, v = (t.transpose(1, 2) for t in (q, k, v))
                attended.append(F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2))
            if last:
                x = join(list(map(take_rows, split(x, tokens), rows)))
            x = linear.binary(join(attended).flatten(1), x, layer.out, None, "add")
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
