"""Vanilla's accuracy on validation queries at several difficulties, to set each task's own."""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count, islice

import dllm_fast
from dllm_fast.tasks import Task, arithmetic, cipher, sudoku

Pair = tuple[str, str]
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


def grades(model: dllm_fast.Model, task: Task, draw: Draw, sets: int, size: int) -> Iterator[bool]:
    own = {name: getattr(task, name) for name in ("template", "instruction", "stop", "gen_length")}
    for number in range(sets):
        pairs = draw(number, 4 + size)
        for text, gold in pairs[4:]:
            answer = dllm_fast.decode(model, text, pairs[:4], score=None, **own).text
            yield task.grade(answer, {"input": text, "output": gold})


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    for knob in LEVELS:
        parser.add_argument(f"--{knob}", type=int, nargs="*", default=[])
    parser.add_argument("--sets", type=int, default=20, help="of four examples")
    parser.add_argument("--queries", type=int, default=5, help="for each set")
    options = parser.parse_args(arguments)
    model = dllm_fast.load(options.model)
    for knob, (task, draw) in LEVELS.items():
        for level in getattr(options, knob):
            right = list(grades(model, task, draw(level), options.sets, options.queries))
            print(f"{task.name}, {knob} {level}: {sum(right)} of {len(right)}", flush=True)


if __name__ == "__main__":
    main()
