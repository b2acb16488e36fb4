"""Plans a run before any model is loaded: its task, queries and options, and how it grades."""

import functools
import os
import re
import sys
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from dllm_fast.checks import check_choice, check_int
from dllm_fast.evaluation.schema import Json, StoredPlacement
from dllm_fast.evaluation.selection import Query, Selection, select, warn_of_missing_classes
from dllm_fast.formats.rows import Input, Pairs, listing, texts_of
from dllm_fast.models.model import POCKET, Model
from dllm_fast.models.tokens import decode, encode
from dllm_fast.ops.step import MAX_LENGTH
from dllm_fast.prompts.prompt import answer_lead
from dllm_fast.prompts.wording import SEPARATOR, emptied, other_names, split_template, with_system
from dllm_fast.routing.length import LONGEST
from dllm_fast.routing.options import Options
from dllm_fast.routing.plan import Plan
from dllm_fast.routing.resolve import resolve
from dllm_fast.routing.results import final_text
from dllm_fast.routing.settings import extractor
from dllm_fast.tasks import Row, Task, get_task
from dllm_fast.tasks.sudoku import with_clues

_SPACED_SYMBOL = re.compile(r" ?([^\w\s]) ?")
_FORMAT = ("chat", "template", "separator")
_ENDING = 4  # positions after the longest gold answer, for its end token or stop string


@dataclass(frozen=True)
class Experiment:
    """Everything that decides a run except for its model. `plan_experiment` builds it."""

    task: Task
    selection: Selection
    folder: Path
    options: Options
    attention: int  # how many queries have their attention flow recorded
    grader: Callable[[str, Row], bool] | None  # the user's grader, which replaces the task's
    traces: bool  # whether whole traces are stored
    token_budget: int | None
    field: str | None  # the blank that is graded
    length_given: bool  # whether the user set the length, as a number or by blanks or choices
    chat_given: bool  # whether the user chose for or against a chat, as by giving a template

    def examples_of(self, query: Query) -> Pairs:
        return self.selection.examples if query.examples is None else query.examples

    def plan(self, model: Model, query: Query | None, options: Options | None = None) -> Plan:
        """Return a query's plan, by default under the run's own options.

        With no query, return the shortest plan that this run could make. That plan serves to check
        the settings and to warm up.
        """
        options = options or self.options
        given: Input
        if query is None:
            given = emptied(self.selection.queries[0].shown)
            empty = (given, *("" for _ in self.options.blanks or ["output"]))
            examples = self.selection.examples or [empty] * self.selection.shots
            if self.options.choices:  # an empty query gets no choice
                given = {**texts_of(given), "input": "x"}
        else:
            given, examples = query.shown, self.examples_of(query)
            options = _with_system(options, query.system)
        return resolve(model, given, examples, options)

    def graded(
        self, model: Model, query: Query, placements: list[StoredPlacement]
    ) -> list[StoredPlacement]:
        """Return a query's placements with "answer" and "correct" set on those that finished.

        "answer" is the final answer that a vote counts. Grading may be slow, so equal texts are
        graded only once.
        """
        vote = self.options.vote
        extract = functools.cache(self.task.extract if vote is None else extractor(vote))
        is_right = functools.cache(lambda text: self._is_right(model, query, text))

        def with_grade(placement: StoredPlacement) -> StoredPlacement:
            text, fields = placement["text"], placement.get("fields")
            answer = extract(final_text(text, fields))
            final = answer if answer is None or isinstance(answer, str) else repr(answer)
            correct = is_right(fields[self.field] if fields and self.field else text)
            return {**placement, "answer": final, "correct": correct}

        return [with_grade(p) if p["finished"] else p for p in placements]

    def _is_right(self, model: Model, query: Query, text: str) -> bool:
        spellings = [text] if self.options.choices else _spellings(model, text, query.gold)
        if self.grader is None:
            return any(self.task.grade(spelling, query.row) for spelling in spellings)
        try:
            right = self.grader(spellings[0], query.row)
        except Exception as error:
            raise ValueError(
                f"the grader raised {error!r:.200} on query {query.id}, for the text {text!r:.60}; "
                "finished queries are kept, so mend it and resume"
            ) from error
        if not isinstance(right, bool | np.bool_):
            raise ValueError(
                f"the grader must return True or False, got {right!r:.60} on query {query.id}"
            )
        return bool(right)


def _with_system(options: Options, system: str) -> Options:
    instruction = with_system(options.instruction, system)
    return replace(options, instruction=instruction) if system else options


def _spellings(model: Model, text: str, gold: str) -> list[str]:
    """Return the texts that the model may have meant by `text`, the likeliest first.

    A tokenizer may give several texts the same tokens. WordPiece drops newlines and perhaps
    capitals, and writes "1,200" as "1, 200".
    """
    tokenizer = model.tokenizer
    ids = encode(tokenizer, text)
    if tokenizer.unk_token_id in ids:
        return [text]
    others = dict.fromkeys([gold, text, _SPACED_SYMBOL.sub(r"\1", text)])
    return [other for other in others if other == text or encode(tokenizer, other) == ids]


def _task_options(task: Task, arguments: Json) -> Options:
    """Return the options that `route`'s `arguments` give, with the task's own as defaults."""
    own: Json = {n: getattr(task, n) for n in ("template", "instruction", "stop", "gen_length")}
    frame = {"template": task.template, "separator": SEPARATOR}
    if any(arguments.get(name, value) != value for name, value in frame.items()):
        own["stop"] = None  # the task's stop strings suit only its own template and separator
    if arguments.get("chat"):
        del own["template"]
    if arguments.get("blanks"):
        del own["gen_length"]
    return Options.read(**own | arguments)


def plan_experiment(
    task: str,
    out: str | os.PathLike[str],
    settings: Json,
    *,
    attention: int = 0,
    allow_code_execution: bool = False,
    clues: int | None = None,
    grader: Callable[[str, Row], bool] | None = None,
    traces: bool = False,
    token_budget: int | None = None,
    field: str | None = None,
    **source: Any,
) -> Experiment:
    """Check the arguments of `evaluate`, read the data, and draw the examples and queries.

    `settings` are keyword arguments of `route`, and `source` those of `select`.
    """
    benchmark = get_task(task)
    if clues is not None:
        if task != "sudoku" or source.get("data") is not None:
            raise ValueError("--clues is for generated Sudokus: task sudoku, with no --data")
        benchmark = with_clues(clues)
    if grader is None:
        benchmark.check_consent(allow_code_execution)
    if grader is not None and not callable(grader):
        raise ValueError(f"grader must be a function of a text and a row, got {grader!r:.80}")
    check_int("attention", attention, 0)
    if token_budget is not None:
        check_int("token_budget", token_budget, 1)
    options = _task_options(benchmark, settings)
    if options.score is None:
        raise ValueError("a run stores every score, so score can't be None")
    if blanks := list(options.blanks or ()):
        field = field or blanks[-1]
        check_choice("field", field, blanks)
    elif field is not None:
        raise ValueError(f"field names the blank to grade, and {field!r:.40} is none; add blanks")
    selection = select(
        benchmark,
        whole_rows=grader is not None,
        blanks=blanks,
        graded=field,
        names=other_names(options.template, blanks),
        settings=vars(options.sampler) | vars(options),
        **source,
    )
    options = _with_system(options, selection.system)
    shown = [(x, ys[blanks.index(field)] if field else ys[0]) for x, *ys in selection.examples]
    warn_of_missing_classes(shown, selection.pool, options.choices)
    if options.choices and grader is None and task == "custom":
        _warn_of_unlisted_golds(selection.queries, options.choices)
    return Experiment(
        task=benchmark,
        selection=selection,
        folder=Path(out),
        options=options,
        attention=attention,
        grader=grader,
        traces=traces,
        token_budget=token_budget,
        field=field,
        length_given=bool("gen_length" in settings or blanks or options.choices),
        chat_given=any(settings.get(name) is not None for name in _FORMAT),
    )


def chats_by_default(experiment: Experiment, model: Model) -> bool:
    """Return whether the model's chat template replaces the task's template.

    The pocket model learned the built-in tasks in their own wording, so it keeps that.
    """
    return model.chat and (model.name != POCKET or experiment.task.name == "custom")


def fitting_length(experiment: Experiment, model: Model) -> int:
    """Return the default length: the task's own, or more if a gold answer needs more.

    Every row of the data counts, so that a run keeps its length when its sample grows.
    """
    if experiment.task.many_solutions:
        return experiment.task.gen_length
    plan, tokenizer, space = experiment.plan(model, None), model.tokenizer, _lead(experiment, model)
    longest = usual = experiment.task.gen_length
    for gold in experiment.selection.golds:
        # A token holds at least a byte, apart from a leading space, so short golds are skipped.
        if len(gold.encode()) + len(space) >= longest:
            longest = max(longest, len(encode(tokenizer, space + gold)))
    if longest == usual:
        return usual
    room = min(MAX_LENGTH, (model.max_length or sys.maxsize) - plan.prompt.length)
    if longest + _ENDING > room:
        raise ValueError(
            f"the longest gold answer has {longest:,} tokens, and there is room for "
            f"{room - _ENDING:,} after the examples; drop that row, use fewer --shots, or choose "
            "a --gen-length that cuts such answers"
        )
    return longest + _ENDING


def _lead(experiment: Experiment, model: Model) -> str:
    """Return the spaces that the model must write before a gold answer."""
    options, first = experiment.options, experiment.selection.queries[0]
    template, examples = options.template, experiment.examples_of(first)
    if options.blanks and experiment.field:  # treat the graded blank as the only output
        i = list(options.blanks).index(experiment.field)
        template = f"{{input}}{split_template(template, options.blanks)[i]}{{output}}"
        examples = [(x, ys[i]) for x, *ys in examples]
    return "" if options.chat else answer_lead(model.tokenizer, template, examples, first.input)


def _warn_of_unlisted_golds(queries: list[Query], choices: Sequence[str]) -> None:
    if unlisted := [query.gold for query in queries if query.gold not in choices]:
        warnings.warn(
            f"{len(unlisted):,} of {len(queries):,} gold answers are none of the choices, so those "
            f"queries can't be right: {listing(dict.fromkeys(unlisted))}",
            stacklevel=1,
        )


def warn_of_unreachable_golds(experiment: Experiment, model: Model) -> None:
    """Warn of gold answers that are too long, or that the model's tokenizer can't spell."""
    options, queries = experiment.options, experiment.selection.queries
    most = LONGEST if options.gen_length == "auto" else options.gen_length
    limit, flag = f"gen_length {options.gen_length}", "--gen-length "
    if options.blanks and experiment.field:
        most = options.blanks[experiment.field]
        limit, flag = f"the blank's {most}", f"--blank {experiment.field}="
    tokenizer, space = model.tokenizer, _lead(experiment, model)
    golds = [encode(tokenizer, space + query.gold) for query in queries]
    if long := sum(len(ids) > most for ids in golds):
        warnings.warn(
            f"{long:,} of {len(queries):,} gold answers don't fit {limit}; "
            f"the longest needs {flag}{max(map(len, golds))}",
            stacklevel=1,
        )
    pairs = zip(queries, golds, strict=True)
    if unknown := [query.gold for query, ids in pairs if tokenizer.unk_token_id in ids]:
        warnings.warn(
            f"{len(unknown):,} of {len(queries):,} gold answers have a character that this "
            f"tokenizer doesn't know, so the model can't write them: {listing(unknown)}",
            stacklevel=1,
        )
    if experiment.task.runs_code and "\n" not in decode(tokenizer, encode(tokenizer, "a\nb")):
        warnings.warn(
            "this tokenizer drops newlines, so a program of several lines is right only if it has "
            "the gold's own tokens",
            stacklevel=1,
        )
