"""Accuracy on validation queries at several difficulties, to set each task's own by no score."""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count, islice

import numpy as np

import dllm_fast
from dllm_fast.tasks import Task, arithmetic, cipher, sudoku
from training import drift
from training.documents import Pair

Draw = Callable[[int, int], list[Pair]]  # a set's number and a count, to that many pairs


def _drawn(attempt: Callable[[str], Pair | None], number: int, size: int) -> list[Pair]:
    attempts = (attempt(f"validation/{number}/{n}") for n in count())
    return list(islice(filter(None, attempts), size))


def _words(letters: int, number: int, size: int) -> list[Pair]:
    key = cipher.draw_key(f"validation/{number}", letters)
    return _drawn(partial(cipher.word, key), number, size)


def _puzzles(clues: int, number: int, size: int) -> list[Pair]:
    rows = sudoku.puzzles("validation", (number + 1) * size, clues).load()[-size:]
    return [(row["input"], row["output"]) for row in rows]


LEVELS: dict[str, tuple[Task, Callable[[int], Draw]]] = {
    "clues": (sudoku.SUDOKU, lambda n: partial(_puzzles, n)),
    "factor": (
        arithmetic.ARITHMETIC,
        lambda n: partial(_drawn, partial(arithmetic.problem, factor=n)),
    ),
    "letters": (cipher.CIPHER, lambda n: partial(_words, n)),
}


def wording(task: Task) -> dict:
    return {name: getattr(task, name) for name in ("template", "instruction", "stop", "gen_length")}


def grades(model: dllm_fast.Model, task: Task, draw: Draw, sets: int, size: int) -> Iterator[bool]:
    for number in range(sets):
        pairs = draw(number, 4 + size)
        for text, gold in pairs[4:]:
            answer = dllm_fast.decode(model, text, pairs[:4], score=None, **wording(task)).text
            yield task.grade(answer, {"input": text, "output": gold})


def placements(
    model: dllm_fast.Model, sets: int, size: int, *level: int, **how: object
) -> np.ndarray:
    """Which placements of the constructed task are right, [sets, size, placements]."""
    right = []
    for number in range(sets):
        examples, queries = drift.example_set(f"validation/{number}", size, *level)
        for text, gold in queries:
            result = dllm_fast.route(model, text, examples, **wording(cipher.CIPHER), **how)
            right.append([placement.text == gold for placement in result.placements])
    return np.reshape(right, (sets, size, -1))


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    for knob in LEVELS:
        parser.add_argument(f"--{knob}", type=int, nargs="*", default=[])
    parser.add_argument(
        "--drift",
        type=int,
        nargs=2,
        action="append",
        default=[],
        metavar=("LETTERS", "QUERY_LETTERS"),
        help="the constructed task's static placements and Oracle",
    )
    parser.add_argument("--sets", type=int, default=20, help="of four examples")
    parser.add_argument("--queries", type=int, default=5, help="for each set")
    options = parser.parse_args(arguments)
    model = dllm_fast.load(options.model)
    for knob, (task, draw) in LEVELS.items():
        for level in getattr(options, knob):
            right = list(grades(model, task, draw(level), options.sets, options.queries))
            print(f"{task.name}, {knob} {level}: {sum(right)} of {len(right)}", flush=True)
    for level in options.drift:
        grid = 100 * placements(model, options.sets, options.queries, *level)
        print(
            f"drift {level}: placements {grid.mean((0, 1)).round(1)}, each set's best "
            f"{grid.mean(1).max(1).mean():.1f}, Oracle {grid.max(2).mean():.1f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
