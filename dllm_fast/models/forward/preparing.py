"""How a transformer runs where it lies: compiled, as CUDA graphs, or on packed weights."""

from dllm_fast.models.forward import experts
from dllm_fast.models.forward.onednn import pack_linears
from dllm_fast.models.forward.transformer import Transformer


def prepare(net: Transformer, compile: bool | None) -> None:
    like = net.embedding.weight
    compilable = experts.compilable(net.shape, like)
    if compile and not compilable:
        raise ValueError("torch compiles experts in bfloat16 only; drop compile=True, or set dtype")
    net.compiled = like.is_cuda and compilable if compile is None else compile
    if not experts.capturable(net.shape, like):
        net.graphs = None
    if not net.compiled:
        pack_linears(net)
