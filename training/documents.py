"""Training documents: the prompts that `eval` builds, closed and with any of their answers masked.

An open example is laid out as a query is: its answer, the text that ends it, then EOS up to the
task's length. As in LLaDA, a uniform share of those positions is masked, and only they have a loss.
"""

import dataclasses
import random
from collections.abc import Container, Iterable, Iterator, Sequence
from itertools import count
from typing import NamedTuple

import torch
from torch import Tensor

from dllm_fast import Model, Prompt
from dllm_fast.models.tokens import encode
from dllm_fast.tasks import Task, arithmetic, cipher, sudoku

TASKS = [sudoku.SUDOKU, arithmetic.ARITHMETIC, cipher.CIPHER]
MOST_EXAMPLES = 9
CLUES = (4, 5, 5, 6, 6, 7, 8, 9, 10, 11, 12)
_TERMS = (1, 1, 1, 1, 2, 2, 2, 3, 3, 4, 5, 7, 9, 9, 9)  # six at a time, moving to the right
_FACTORS = {1: 400, 2: 200, 3: 160, 4: 100, 5: 60, 6: 30, 7: 15, 8: 7, 9: 3}  # and how often
_CHAT_SHARE = 0.1

Pair = tuple[str, str]
Document = tuple[list[int], list[range]]  # a finished row, and each open example's answer in it


class Batch(NamedTuple):
    input_ids: Tensor  # [B, L]
    targets: Tensor  # [B, L]
    weights: Tensor  # [B, L]: zero where nothing is masked, and 1 in all


def _key(seed: str, level: float, rng: random.Random) -> dict[str, str]:
    """Early keys have few letters and leave most alone, so that copying the input pays first."""
    letters = list(cipher.draw_key(seed, rng.randint(3 + int(3 * level), 6 + int(10 * level))))
    moved = [letter for letter in letters if rng.random() < 0.5 + level]
    return dict(zip(letters, letters, strict=True)) | dict(
        zip(moved, rng.sample(moved, len(moved)), strict=True)
    )


def _pairs(
    task: Task, sizes: Sequence[int], level: float, held_out: Container[str], rng: random.Random
) -> list[Pair]:
    """One document's examples, at a difficulty of its own. Only arithmetic varies in size."""
    base = rng.getrandbits(64)
    seeds = (f"pocket/{base}/{n}" for n in count())
    if task.name == "cipher":
        key = _key(next(seeds), level, rng)
        return [cipher.word(key, next(seeds)) for _ in sizes]
    if task.name == "arithmetic":  # sums of uniform digits give a gradient nothing to start from
        term = rng.choice(_TERMS[int(9 * level) :][:6])
        factor = rng.choices(list(_FACTORS), list(_FACTORS.values()))[0] if level > 0.6 else 1
        return [arithmetic.problem(next(seeds), steps, term, factor) for steps in sizes]
    clues = rng.choice(CLUES)
    drawn = (sudoku.puzzle(seed, clues) for seed in seeds)
    fresh = (pair for pair in drawn if pair is not None and pair[0] not in held_out)
    return [next(fresh) for _ in sizes]


def document(
    model: Model, task: Task, pairs: Sequence[Pair], opened: Sequence[bool], chat: bool
) -> Document:
    frame = {"chat": True} if chat else {"template": task.template}
    prompt = Prompt.from_text(model, "", pairs, instruction=task.instruction, **frame)
    items, answers = [list(example) for example in prompt.examples], {}
    for i, (_, output) in enumerate(pairs):
        if opened[i]:
            answer = [*encode(model.tokenizer, output), *prompt.after]
            start = len(items[i]) - len(answer)
            padded = [*answer, *prompt.end_ids, *[model.eos_ids[0]] * task.gen_length]
            items[i][start:] = [*padded[: task.gen_length], *prompt.after]
            answers[i] = slice(start, start + task.gen_length)
    closed = dataclasses.replace(prompt, query=items[0], after=(), examples=items[1:], _trim=0)
    row = closed.row(0, 0, 0)
    spans = [row.query, *row.examples]
    return row.ids, [spans[i][answer] for i, answer in answers.items()]


def masked_batch(model: Model, documents: Iterable[Document], rng: random.Random) -> Batch:
    """Documents of one length, with a uniform share of each open answer masked."""
    rows, weights = [], []
    for ids, answers in documents:
        rows.append(ids)
        weights.append([0.0] * len(ids))
        for answer in answers:
            masked = rng.sample(answer, rng.randint(1, len(answer)))
            for position in masked:
                weights[-1][position] = 1 / len(masked)
    targets, weight = torch.tensor(rows), torch.tensor(weights)
    return Batch(targets.masked_fill(weight > 0, model.mask_id), targets, weight / weight.sum())


def batch(
    model: Model, task: Task, tokens: int, step: int, held_out: Container[str], rng: random.Random
) -> Batch:
    """About `tokens` tokens in documents that grow longer and harder with `step`.

    They shuffle one list of sizes and open flags, so they have one length and need no padding.
    """
    most = min((4 if task.name == "cipher" else 1) + step // 800, MOST_EXAMPLES)
    level = min(step / 4500, 1)
    examples, chat, share = rng.randint(1, most), rng.random() < _CHAT_SHARE, rng.random() ** 0.5
    plan = [(rng.choice(arithmetic.STEPS), i == 0 or rng.random() < share) for i in range(examples)]

    def documents() -> Iterator[Document]:
        for done in count(1):
            sizes, opened = zip(*rng.sample(plan, examples), strict=True)
            pairs = _pairs(task, sizes, level, held_out, rng)
            ids, answers = document(model, task, pairs, opened, chat)
            yield ids, answers
            if done >= 2 and (done + 0.5) * len(ids) >= tokens:
                return

    return masked_batch(model, documents(), rng)
