"""A lean forward for ModernBERT in float32 on a CPU, the model that people try on a laptop.

transformers' own spends a quarter of a batched pass on temporaries and their page faults. This
one reuses two buffers, adds residuals inside the matrix products, rotates with one complex
multiplication in place, and finishes the last layer on the answer rows only.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dllm_fast.models.transformer import take_rows


def fits(net: Any) -> bool:
    config = net.config
    return (
        config.model_type == "modernbert"
        and (net.device.type, net.dtype) == ("cpu", torch.float32)
        and not (config.attention_bias or config.mlp_bias)
        and config.hidden_activation == "gelu"
        and all(
            config.rope_parameters[kind]["rope_type"] == "default" for kind in config.layer_types
        )
    )


class LeanModernBert:
    """A `Forward` that takes over, and rearranges, the weights of a `ModernBertForMaskedLM`."""

    def __init__(self, net: Any) -> None:
        self._net, self.config = net, net.config
        self.head_size = self.config.hidden_size // self.config.num_attention_heads
        for layer in net.model.layers:
            # RoPE pairs channel j with j + size/2. As neighbours, they are one complex number.
            qk = layer.attn.Wqkv.weight[: 2 * self.config.hidden_size]
            qk.copy_(qk.unflatten(0, (-1, 2, self.head_size // 2)).transpose(1, 2).flatten(0, 2))

    def __call__(self, input_ids: Tensor, positions: Tensor) -> Tensor:
        return self._net.decoder(self._net.head(self.encode(input_ids, positions)))

    @torch.no_grad()
    def encode(self, input_ids: Tensor, rows: Tensor | None = None) -> Tensor:
        """The final hidden states, [B, L, width], or of `rows` [B, G] alone."""
        body, config, (batch, length) = self._net.model, self.config, input_ids.shape
        x = body.embeddings(input_ids)
        qkv = x.new_empty(batch, length, 3, config.num_attention_heads, self.head_size)
        gate_up = x.new_empty(batch * length, 2 * config.intermediate_size)
        q, k, v = qkv.permute(2, 0, 3, 1, 4)  # [B, heads, L, size] each
        qk = torch.view_as_complex(qkv[:, :, :2].unflatten(-1, (-1, 2)))
        phases = {kind: self._phases(kind, length) for kind in set(config.layer_types)}
        far = (torch.arange(length)[:, None] - torch.arange(length)).abs() > config.sliding_window
        window = torch.zeros(length, length).masked_fill_(far, -torch.inf)

        for layer, kind in zip(body.layers, config.layer_types, strict=True):
            normed = layer.attn_norm(x).flatten(0, 1)
            torch.mm(normed, layer.attn.Wqkv.weight.T, out=qkv.view(batch * length, -1))
            qk.mul_(phases[kind])
            if rows is not None and layer is body.layers[-1]:
                x, window = take_rows(x, rows), window[rows][:, None]
                q = take_rows(qkv[:, :, 0].flatten(2), rows)
                q = q.unflatten(2, qkv.shape[3:]).transpose(1, 2)
            mask = window if kind == "sliding_attention" else None
            attended = F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2)
            flat = x.view(-1, config.hidden_size)
            flat.addmm_(attended.reshape(flat.shape), layer.attn.Wo.weight.T)
            both = torch.mm(layer.mlp_norm(flat), layer.mlp.Wi.weight.T, out=gate_up[: len(flat)])
            gate, up = both.chunk(2, -1)
            flat.addmm_(F.gelu(gate.contiguous()).mul_(up), layer.mlp.Wo.weight.T)
        return body.final_norm(x)

    def _phases(self, kind: str, length: int) -> Tensor:
        """[L, 1, 1, size/2] unit complex numbers."""
        theta, size = self.config.rope_parameters[kind]["rope_theta"], self.head_size
        angles = torch.arange(length)[:, None] * (1 / theta ** (torch.arange(0, size, 2) / size))
        return torch.polar(torch.ones_like(angles), angles)[:, None, None]
