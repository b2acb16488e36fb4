"""Labelled texts that the pocket model can tell apart."""

import functools
import random

import dllm_fast


@functools.cache
def pocket():
    return dllm_fast.load("pocket", "cpu")


def pool(count, seed=0):
    """Return distinct texts and their labels: words, sums and grids in turn."""
    kinds = {"word": "CAFECAFE{}", "sum": "{} + 555", "grid": "1234\n3412\n2143\n00{}"}
    labels = [list(kinds)[i % 3] for i in range(count)]
    numbers = random.Random(seed).sample(range(10, 100), count)
    return [kinds[y].format(x) for x, y in zip(numbers, labels, strict=True)], labels
