"""Stand-ins for what only a GPU has, so that the CUDA branch gives real numbers on a CPU."""

import contextlib
import dataclasses
import time

import torch
import torch.nn.functional as F

from benchmarks.shapes import TOY, random_model
from dllm_fast.models.forward import transformer


def flash(q, k, v, first_q, first_k, max_q, max_k, dropout, causal, debug, *, seqused_k):
    """FlashAttention's variable-length form, as strict as it is. What it skips is left NaN."""
    assert first_q.dtype == first_k.dtype == seqused_k.dtype == torch.int32
    assert all(x.is_contiguous() for x in (first_q, first_k, seqused_k))
    assert len(first_q) == len(first_k) == len(seqused_k) + 1
    assert q.stride(-1) == k.stride(-1) == v.stride(-1) == 1
    assert (dropout, causal, debug) == (0, False, False)
    out, starts = torch.full(q.shape, torch.nan, dtype=q.dtype), first_q.tolist()
    for a, b, key, keys in zip(starts, starts[1:], first_k.tolist(), seqused_k.tolist()):  # noqa: B905
        assert 0 <= b - a <= max_q
        assert keys <= max_k
        assert key + keys <= len(k)
        if b > a:
            own = (x.transpose(0, 1)[None] for x in (q[a:b], k[key:][:keys], v[key:][:keys]))
            out[a:b] = F.scaled_dot_product_attention(*own, enable_gqa=True)[0].transpose(0, 1)
    return out, *[out.new_empty(0)] * 4


@contextlib.contextmanager
def flash_on_the_cpu():
    """Behind torch's real schema."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", flash, "CPU")
        yield


class StandIn:
    """Like a graph, it sees only the buffers that it was captured with, and reuses one pool."""

    def __init__(self):
        self.captures, self.replays, self.outputs = 0, 0, []

    def capture(self, work, device):
        output = torch.empty_like(work())
        self.captures += 1
        self.outputs.append(output)

        def replay():
            self.replays += 1
            for other in self.outputs:
                other.fill_(torch.nan)
            time.sleep(0)  # room for another thread to interfere
            output.copy_(work())

        return replay, output


def shape_of(family):
    """Of its own, so that no other test gets its uncompiled halves. Dream's shares its keys."""
    return dataclasses.replace(
        TOY, vocab=450, shifted=family == "dream", kv_heads=1 + (family != "dream")
    )


@contextlib.contextmanager
def graphed_twins(family, monkeypatch):
    """A plain model, the same on the CUDA branch, and the list of that one's recorders."""
    plain, graphed = (random_model(shape_of(family), "cpu", torch.float32) for _ in range(2))
    recorders, net = [], graphed.forward
    net.compiled, net.graphs = True, lambda: recorders.append(StandIn()) or recorders[-1]
    monkeypatch.setattr(transformer, "compile_rowwise", lambda method: method)
    monkeypatch.setattr(transformer, "has_flash", lambda like, _: like is net.like)
    with flash_on_the_cpu():
        yield plain, graphed, recorders
