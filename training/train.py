"""Train the pocket model, or the constructed one, from generated data. The same command resumes."""

import argparse
import json
import random
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from dllm_fast import Model, load
from dllm_fast.formats.records import read_pairs
from dllm_fast.models.checkpoints.layouts import LLADA, read_shape
from dllm_fast.models.checkpoints.tensors import slots
from dllm_fast.models.forward.transformer import Transformer
from dllm_fast.tasks import sudoku
from training import drift
from training.documents import CLUES, TASKS, Batch, batch
from training.tokenizer import build_tokenizer

CONFIG = {
    "architectures": ["LLaDAModelLM"],
    "model_type": "llada",
    "d_model": 128,
    "n_layers": 4,
    "n_heads": 4,
    "n_kv_heads": 4,
    "mlp_hidden_size": 256,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "max_sequence_length": 4096,
    **LLADA.fixed,
}
TOKENS = {"sudoku": 600, "arithmetic": 1800, "cipher": 800}  # in one step
DRIFT_DOCUMENTS = 16  # in one step
SAVE_EVERY = 100


class Recipe(NamedTuple):
    name: str  # of the checkpoint's folder
    steps: int
    batches: Callable[[Model, int, random.Random], dict[str, Batch]]  # of one step, by task
    start: str | None = None  # the model whose weights it starts from
    dtype: torch.dtype = torch.float32  # of the checkpoint


def pocket(held_out: set[str]) -> Recipe:
    def batches(model: Model, step: int, rng: random.Random) -> dict[str, Batch]:
        return {t.name: batch(model, t, TOKENS[t.name], step, held_out, rng) for t in TASKS}

    return Recipe("pocket", 7500, batches)


def constructed() -> Recipe:
    """It starts as the pocket model, whose cipher took thousands of steps to form."""

    def batches(model: Model, step: int, rng: random.Random) -> dict[str, Batch]:
        return {"drift": drift.batch(model, DRIFT_DOCUMENTS, rng)}

    return Recipe("constructed", 1500, batches, "pocket", torch.bfloat16)


def held_out_puzzles(files: list[Path]) -> set[str]:
    """Those of `files`, and the generator's test and validation puzzles."""
    splits = [sudoku.puzzles(s, 500, n) for s in ("test", "validation") for n in set(CLUES)]
    generated = {row["input"] for split in splits for row in split.load()}
    return generated | {puzzle for path in files for puzzle, _ in read_pairs(path)}


def optimizers(net: Transformer) -> list[torch.optim.Optimizer]:
    """Muon for the blocks' matrices, and AdamW for the rest."""
    matrices = [p for p in net.blocks.parameters() if p.ndim == 2]
    others = [p for p in net.parameters() if all(p is not matrix for matrix in matrices)]
    return [
        torch.optim.Muon(matrices, 3e-3, weight_decay=0.05, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(others, 3e-3, betas=(0.9, 0.98), weight_decay=0, fused=True),
    ]


def rate(step: int, steps: int) -> float:
    """A short warm-up, a plateau, and a straight line down over the last 40%."""
    return min((step + 1) / 100, 1, (steps - step) / (0.4 * steps))


def loss_of(net: Transformer, data: Batch) -> Tensor:
    masked = data.weights > 0
    # On a CPU, plain attention's backward pass takes half the time of the fused one's.
    with torch.autocast("cpu", torch.bfloat16), sdpa_kernel(SDPBackend.MATH):
        logits = net.head(net.norm(net.encode(data.input_ids)[masked]))
    losses = F.cross_entropy(logits.float(), data.targets[masked], reduction="none")
    return losses @ data.weights[masked]


def export(net: Transformer, model: Model, config: dict, folder: Path, dtype: torch.dtype) -> None:
    model.tokenizer.save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(config, indent=1) + "\n")
    weights = {name: x.detach().to(dtype, copy=True) for name, x in slots(LLADA, net).items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def train(folder: Path, recipe: Recipe, stop_after: int, compiled: bool) -> None:
    tokenizer = build_tokenizer(TASKS)
    mask_id, eos_id = tokenizer.mask_token_id, tokenizer.eos_token_id
    model = Model(mask_id=mask_id, eos_ids=(eos_id,), tokenizer=tokenizer)
    config = CONFIG | dict(vocab_size=len(tokenizer), mask_token_id=mask_id, eos_token_id=eos_id)
    torch.manual_seed(0)
    torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)  # the CPU heeds it too
    net = Transformer(read_shape(LLADA, config)).requires_grad_()
    nn.init.normal_(net.embedding.weight, std=0.3)
    if recipe.start:
        net.load_state_dict(load(recipe.start, "cpu", "float32").forward.state_dict())
    parts = [net, *optimizers(net)]
    saved, first = folder / "state.pt", 0
    if saved.exists():
        first, *states = torch.load(saved)
        for part, state in zip(parts, states, strict=True):
            part.load_state_dict(state)
    if compiled:  # the pattern matcher would fuse attention again
        net.encode = torch.compile(net.encode, dynamic=True, options={"pattern_matcher": False})

    totals, start, last = Counter(), time.perf_counter(), min(recipe.steps, stop_after)
    for step in range(first, last):
        rng = random.Random(step)  # so a resumed run sees the same documents
        for task, data in recipe.batches(model, step, rng).items():
            loss = loss_of(net, data)
            loss.backward()
            totals[task] += loss.item()
        nn.utils.clip_grad_norm_(net.parameters(), 1.0)
        for optimizer in parts[1:]:
            optimizer.param_groups[0]["lr"] = optimizer.defaults["lr"] * rate(step, recipe.steps)
            optimizer.step()
        net.zero_grad()

        if (step + 1) % SAVE_EVERY == 0 or step + 1 == last:
            export(net, model, config, folder / recipe.name, recipe.dtype)
            torch.save([step + 1, *(part.state_dict() for part in parts)], folder / "state.partial")
            (folder / "state.partial").replace(saved)
            losses = ", ".join(f"{name} {x / (step + 1 - first):.4f}" for name, x in totals.items())
            print(f"step {step + 1}, {time.perf_counter() - start:.0f} s: {losses}", flush=True)
            totals, first = Counter(), step + 1


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("out", type=Path, help="gets the checkpoint's folder, and the state to resume from")
    add("--drift", action="store_true", help="train the constructed model, on a drifting cipher")
    add("--hold-out", type=Path, nargs="*", default=[], help="files of Sudokus never to train on")
    add("--steps", type=int, help="in place of the model's own number")
    add("--stop-after", type=int, help="stop at this step, to resume later")
    add("--eager", action="store_true", help="don't compile the blocks")
    options = parser.parse_args(arguments)
    recipe = constructed() if options.drift else pocket(held_out_puzzles(options.hold_out))
    recipe = recipe._replace(steps=options.steps or recipe.steps)
    train(options.out, recipe, options.stop_after or recipe.steps, not options.eager)


if __name__ == "__main__":
    main()
