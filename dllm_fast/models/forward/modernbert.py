"""A lean forward for ModernBERT, the one model with real weights that a laptop can route.

RoPE is one complex multiplication, a sliding layer reads only the keys that it can see, and the
last layer finishes on the answer rows only. In float32 on a CPU its products run in oneDNN, on
weights packed once, with GELU, the gate and the residuals fused into them.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dllm_fast.models.forward.arena import Arena
from dllm_fast.models.forward.attention import Attention, Band
from dllm_fast.models.forward.caching import CachingForward
from dllm_fast.models.forward.flat import Flat
from dllm_fast.models.forward.onednn import pack
from dllm_fast.models.forward.shape import Shape

_onednn = torch.ops.mkldnn  # the ops that torch.compile lowers a frozen model's linear layers to


def fits(net: Any) -> bool:
    config = net.config
    return (
        config.model_type == "modernbert"
        and net.device.type in ("cpu", "cuda")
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
        kind, attention_norm, mlp_norm, *weights = self
        return _layer, (kind, attention_norm, mlp_norm, *map(Tensor.to_dense, weights))

    def project(self, x: Tensor) -> Tensor:
        x = self.attention_norm(x)
        if self.qkv.is_mkldnn:
            return _onednn._linear_pointwise(x, self.qkv, None, "none", [], "")
        return F.linear(x, self.qkv)

    def mix(self, x: Tensor, attended: Tensor) -> Tensor:
        if not self.qkv.is_mkldnn:
            h = self.mlp_norm(x := x + F.linear(attended, self.out))
            return x + F.linear(F.gelu(F.linear(h, self.gate)) * F.linear(h, self.up), self.down)
        linear = _onednn._linear_pointwise
        h = self.mlp_norm(x := linear.binary(attended, x, self.out, None, "add"))
        gate = linear(h, self.gate, None, "gelu", [], "none")
        return linear.binary(
            linear.binary(h, gate, self.up, None, "mul"), x, self.down, None, "add"
        )


def _layer(kind: str, attention_norm: Any, mlp_norm: Any, *weights: Tensor) -> _Layer:
    like = weights[0]
    packs = like.is_cpu and like.dtype == torch.float32 and torch.backends.mkldnn.is_available()
    return _Layer(kind, attention_norm, mlp_norm, *(map(pack, weights) if packs else weights))


def _read(kind: str, layer: Any, head_size: int) -> _Layer:
    # RoPE pairs channel j with j + size/2. As neighbours, they are one complex number.
    *qk, v = layer.attn.Wqkv.weight.detach().chunk(3)
    qk = [w.unflatten(0, (-1, 2, head_size // 2)).transpose(1, 2).flatten(0, 2) for w in qk]
    others = layer.attn.Wo.weight, *layer.mlp.Wi.weight.chunk(2), layer.mlp.Wo.weight
    weights = torch.cat([*qk, v]), *map(Tensor.detach, others)
    return _layer(kind, layer.attn_norm, layer.mlp_norm, *weights)


def _complex(x: Tensor) -> Tensor:
    return torch.view_as_complex(x.unflatten(-1, (-1, 2)))


class LeanModernBert(CachingForward):
    """A `Forward` with the weights of a `ModernBertForMaskedLM`, which it doesn't keep alive."""

    def __init__(self, net: Any) -> None:
        body, config = net.model, net.config
        thetas = {kind: config.rope_parameters[kind]["rope_theta"] for kind in config.layer_types}
        shape = Shape(
            width=config.hidden_size,
            layers=config.num_hidden_layers,
            heads=config.num_attention_heads,
            kv_heads=config.num_attention_heads,
            mlp=config.intermediate_size,
            vocab=config.vocab_size,
            norm_eps=config.norm_eps,
            rope_theta=max(thetas.values()),
            qkv_bias=False,
            rope_float32=True,
        )
        super().__init__(shape)
        self.embeddings, self.final_norm = body.embeddings, body.final_norm
        self.head, self._reach = nn.Sequential(net.head, net.decoder), config.sliding_window
        kinds = zip(config.layer_types, body.layers, strict=True)
        self.layers = [_read(kind, layer, shape.head_size) for kind, layer in kinds]
        channels = torch.arange(0, shape.head_size, 2, dtype=torch.float32, device=net.device)
        self._speeds = {k: 1 / theta ** (channels / shape.head_size) for k, theta in thetas.items()}

    __call__ = CachingForward.forward

    @property
    def like(self) -> Tensor:
        return self.final_norm.weight

    def packed(self, flat: Flat, arena: Arena | None = None) -> Tensor:
        with torch.autocast(self.like.device.type, enabled=False):
            return self.head(self._layers(flat, arena, Band(self._reach, self.like)))

    def encode(self, input_ids: Tensor) -> Tensor:
        """The final hidden states, [B, L, width]. Those who watch see whole rows attend."""
        band = Band(self._reach, self.like, chunk=input_ids.shape[1])
        x = self._layers(Flat.of_batch(input_ids, None), None, band)
        return x.unflatten(0, input_ids.shape)

    @torch.no_grad()
    def _layers(self, flat: Flat, arena: Arena | None, band: Band) -> Tensor:
        """The final hidden states of the wanted tokens."""
        x, attention = self.embeddings(flat.tokens[:1])[0], Attention(flat, arena, False, self)
        phases = self._phases(flat.tokens[1])
        for number, layer in enumerate(self.layers):
            qkv = layer.project(x).unflatten(-1, (3, self.shape.heads, -1))  # [N, 3, heads, size]
            self.turn(qkv[:, :2], phases[layer.kind], qkv[:, :2])
            q, kv, sliding = qkv[:, 0], qkv[:, 1:], layer.kind == "sliding_attention"
            # In the last layer, the other tokens serve only as keys and values.
            wanted = flat.wanted if layer is self.layers[-1] else None
            if sliding:
                attended = attention(number, q, kv, False, band)
                attended = attended if wanted is None else attended[wanted]
            else:
                attended = attention(
                    number, q if wanted is None else q[wanted], kv, wanted is not None
                )
            x = layer.mix(x if wanted is None else x[wanted], attended)
        return self.final_norm(x)

    def _phases(self, positions: Tensor) -> dict[str, Tensor]:
        """For each kind of layer, [N, 1, 1, size/2] unit complex numbers."""
        angles = {
            k: torch.outer(positions, speeds)[:, None, None] for k, speeds in self._speeds.items()
        }
        return {kind: torch.polar(torch.ones_like(own), own) for kind, own in angles.items()}

    def turns(self, distance: int) -> Tensor:
        phases = self._phases(torch.full((1,), distance, device=self.like.device))
        return torch.cat([phases[layer.kind] for layer in self.layers])

    def turn(self, keys: Tensor, turns: Tensor, out: Tensor) -> None:
        if keys.dtype == torch.float32:
            torch.mul(_complex(keys), turns, out=_complex(out))
        else:  # torch has no complex bfloat16
            out.copy_(torch.view_as_real(_complex(keys.float()) * turns).flatten(-2))
