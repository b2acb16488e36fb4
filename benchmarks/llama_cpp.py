"""llama.cpp's pass on two layers of LLaDA-8B's width, in each of its formats, against ours.

It needs llama.cpp's programs and the `gguf` package. Its model is a Llama of the same shape, whose
attention is causal and so no more work than ours.
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path
from statistics import median

import gguf
import numpy as np
import torch

from benchmarks.quantized import cpu_pass
from benchmarks.shapes import TWO_LAYERS
from dllm_fast.models.forward.shape import Shape

FORMATS = ("BF16", "F16", "Q8_0", "Q4_0", "Q4_K_M")


def write_llama(shape: Shape, path: Path) -> None:
    writer, width = gguf.GGUFWriter(path, "llama"), shape.width
    writer.add_context_length(4096)
    writer.add_embedding_length(width)
    writer.add_block_count(shape.layers)
    writer.add_feed_forward_length(shape.mlp)
    writer.add_head_count(shape.heads)
    writer.add_layer_norm_rms_eps(shape.norm_eps)
    writer.add_vocab_size(shape.vocab)
    writer.add_tokenizer_model("none")
    layer = {f"attn_{name}": (width, width) for name in ("q", "k", "v", "output")}
    layer |= {"ffn_gate": (shape.mlp, width), "ffn_up": (shape.mlp, width)}
    layer |= {"ffn_down": (width, shape.mlp), "attn_norm": (width,), "ffn_norm": (width,)}
    sizes = {f"blk.{i}.{name}": size for i in range(shape.layers) for name, size in layer.items()}
    sizes |= {"token_embd": (shape.vocab, width), "output_norm": (width,)}
    for name, size in sizes.items():
        values = np.ones(size, "f") if len(size) == 1 else (0.02 * torch.randn(size)).half().numpy()
        writer.add_tensor(f"{name}.weight", values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def their_pass(programs: Path, model: Path, kind: str, tokens: int, rounds: int) -> float:
    """Seconds, with offloading or without, whichever is faster. `-embd` finishes every token."""
    rounded = model.with_name("rounded.gguf")
    quantize = [programs / "llama-quantize", model, rounded, kind]
    subprocess.run(quantize, check=True, capture_output=True)
    options = f"-p {tokens} -ub {tokens} -n 0 -embd 1 -nopo 0,1 -r {rounds} -o json"
    bench = [programs / "llama-bench", "-m", rounded, "-t", str(torch.get_num_threads())]
    runs = json.loads(subprocess.check_output([*bench, *options.split()]))
    return min(median(run["samples_ns"]) for run in runs) / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", type=Path, help="the folder with llama-bench")
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    work = options.tokens, options.rounds
    with tempfile.TemporaryDirectory() as folder:
        write_llama(TWO_LAYERS, model := Path(folder, "llama.gguf"))
        theirs = {kind: their_pass(options.programs, model, kind, *work) for kind in FORMATS}
    for kind, seconds in theirs.items():
        print(f"llama.cpp, {kind}: {seconds:.3f} s")
    for name, seconds in cpu_pass(TWO_LAYERS, *work).items():
        print(f"{name}: {seconds:.3f} s, {min(theirs.values()) / seconds:.2f}x as fast as its best")


if __name__ == "__main__":
    main()
