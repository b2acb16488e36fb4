"""One run to make: its task, queries and settings, and how an answer is judged."""

import re
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dllm_fast.checks import check_choice, check_int
from dllm_fast.evaluation.schema import Json
from dllm_fast.evaluation.selection import Pairs, Query, Selection, select, warn_of_missing_classes
from dllm_fast.formats.rows import listing
from dllm_fast.models.model import Model
from dllm_fast.models.tokens import decode, encode
from dllm_fast.prompts.prompt import answer_lead
from dllm_fast.prompts.wording import SEPARATOR, split_template, warn_of_unfilled
from dllm_fast.routing.length import LONGEST
from dllm_fast.routing.options import Options
from dllm_fast.routing.plan import Plan
from dllm_fast.routing.resolve import resolve
from dllm_fast.routing.results import final_text
from dllm_fast.routing.settings import extractor
from dllm_fast.tasks import Row, Task, get_task
from dllm_fast.tasks.sudoku import with_clues

_SPACED_SYMBOL = re.compile(r" ?([^\w\s]) ?")


class Said(NamedTuple):
    graded: str
    voted: str


@dataclass(frozen=True)
class Experiment:
    task: Task
    selection: Selection
    folder: Path
    draw: Json  # the limit and seeds of `selection`, for the manifest
    options: Options
    attention: int  # queries whose attention flow is recorded
    grader: Callable[[str, Row], bool] | None = None  # the user's, in place of the task's
    traces: bool = False  # whether they are stored whole
    token_budget: int | None = None
    field: str | None = None  # the blank that is graded

    def examples_of(self, query: Query) -> Pairs:
        return self.selection.examples if query.examples is None else query.examples

    def plan(self, model: Model, query: Query | None, options: Options | None = None) -> Plan:
        """Return a query's plan, by default under the run's own options.

        With no query, it is the shortest plan that this run could make, to check or to warm up.
        """
        if query is None:
            empty = ("", *("" for _ in self.options.blanks or ["output"]))
            text = "x" if self.options.choices else ""  # an empty query gets no choice
            examples = self.selection.examples or [empty] * self.selection.shots
        else:
            text, examples = query.input, self.examples_of(query)
        return resolve(model, text, examples, options or self.options)

    def said(self, text: str, fields: Mapping[str, str] | None) -> Said:
        """Of a finished placement."""
        return Said(fields[self.field] if fields and self.field else text, final_text(text, fields))

    def judge(self, model: Model, said: Said, query: Query) -> tuple[str | None, bool]:
        """The final answer that a vote counts, and whether the graded text is right."""
        vote, (text, last) = self.options.vote, said
        answer = self.task.extract(last) if vote is None else extractor(vote)(last)
        final = answer if answer is None or isinstance(answer, str) else repr(answer)
        spellings = [text] if self.options.choices else _spellings(model, text, query.gold)
        if self.grader is None:
            return final, any(self.task.grade(spelling, query.row) for spelling in spellings)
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
        return final, bool(right)


def _spellings(model: Model, text: str, gold: str) -> list[str]:
    """What the model may have meant by `text`, the likeliest first.

    A tokenizer may give several texts the same tokens. WordPiece drops newlines and perhaps
    capitals, and writes "1,200" as "1, 200".
    """
    tokenizer = model.tokenizer
    ids = encode(tokenizer, text)
    if tokenizer.unk_token_id in ids:
        return [text]
    others = dict.fromkeys([gold, text, _SPACED_SYMBOL.sub(r"\1", text)])
    return [other for other in others if other == text or encode(tokenizer, other) == ids]


def task_options(task: Task, arguments: Json) -> Options:
    """The task's own settings, under the `arguments` of `route` that were given."""
    own: Json = {n: getattr(task, n) for n in ("template", "instruction", "stop", "gen_length")}
    frame = {"template": task.template, "separator": SEPARATOR}
    if any(arguments.get(name, value) != value for name, value in frame.items()):
        own["stop"] = None  # the task's stop strings belong to its own frame
    if arguments.get("chat"):
        del own["template"]
    if arguments.get("blanks"):
        del own["gen_length"]
    return Options.read(**own | arguments)


def plan_experiment(
    name: str,
    folder: Path,
    arguments: Json,
    *,
    attention: int = 0,
    allow_code_execution: bool = False,
    limit: int | None = None,
    seed: int = 0,
    example_seed: int | None = None,
    clues: int | None = None,
    grader: Callable[[str, Row], bool] | None = None,
    traces: bool = False,
    token_budget: int | None = None,
    field: str | None = None,
    **source: Any,
) -> Experiment:
    """Read and check the data, before any model is loaded. `source` goes to `select`."""
    task = get_task(name)
    if clues is not None:
        if name != "sudoku" or source.get("data") is not None:
            raise ValueError("--clues is for generated Sudokus: task sudoku, with no --data")
        task = with_clues(clues)
    if task.runs_code and grader is None and not allow_code_execution:
        raise ValueError(
            f"{name} grades by running the model's code on this machine; "
            "pass --allow-code-execution to agree"
        )
    if grader is not None and not callable(grader):
        raise ValueError(f"grader must be a function of a text and a row, got {grader!r:.80}")
    check_int("attention", attention, 0)
    if token_budget is not None:
        check_int("token_budget", token_budget, 1)
    draw: Json = {"limit": limit, "seed": seed}
    draw["example_seed"] = seed if example_seed is None else example_seed
    options = task_options(task, arguments)
    if options.score is None:
        raise ValueError("a run stores every score, so score can't be None")
    source |= {"limit": limit, "seed": seed, "example_seed": example_seed}
    if blanks := list(options.blanks or ()):
        check_choice("field", field := field or blanks[-1], blanks)
    elif field is not None:
        raise ValueError(f"field names the blank to grade, and {field!r:.40} is none; add blanks")
    selection = select(task, whole_rows=grader is not None, blanks=blanks, graded=field, **source)
    warn_of_unfilled(options.template, selection.columns, blanks)
    shown = [(x, ys[blanks.index(field)] if field else ys[0]) for x, *ys in selection.examples]
    warn_of_missing_classes(shown, selection.pool, options.choices)
    experiment = Experiment(
        task,
        selection,
        folder,
        draw,
        options,
        attention,
        grader,
        traces,
        token_budget,
        field=field,
    )
    _warn_of_unlisted_golds(experiment)
    return experiment


def _warn_of_unlisted_golds(experiment: Experiment) -> None:
    choices, queries = experiment.options.choices, experiment.selection.queries
    if choices is None or experiment.grader is not None or experiment.task.name != "custom":
        return
    if unlisted := [query.gold for query in queries if query.gold not in choices]:
        warnings.warn(
            f"{len(unlisted):,} of {len(queries):,} gold answers are none of the choices, so those "
            f"queries can't be right: {listing(dict.fromkeys(unlisted))}",
            stacklevel=1,
        )


def warn_of_unreachable_golds(experiment: Experiment, model: Model) -> None:
    options, queries = experiment.options, experiment.selection.queries
    examples = experiment.examples_of(queries[0])
    most = LONGEST if options.gen_length == "auto" else options.gen_length
    template, limit, cure = options.template, f"gen_length {options.gen_length}", "--gen-length "
    if options.blanks and (field := experiment.field):  # as if it were the only one
        i, most = list(options.blanks).index(field), options.blanks[field]
        template = f"{{input}}{split_template(template, options.blanks)[i]}{{output}}"
        examples = [(x, ys[i]) for x, *ys in examples]
        limit, cure = f"the blank's {most}", f"--blank {field}="
    space = answer_lead(model.tokenizer, template, examples, queries[0].input)
    if options.chat:
        space = ""
    golds = [encode(model.tokenizer, space + query.gold) for query in queries]
    lengths = [*map(len, golds)]
    if long := sum(length > most for length in lengths):
        warnings.warn(
            f"{long:,} of {len(queries):,} gold answers don't fit {limit}; "
            f"the longest needs {cure}{max(lengths)}",
            stacklevel=1,
        )
    if unknown := [
        query.gold
        for query, ids in zip(queries, golds, strict=True)
        if model.tokenizer.unk_token_id in ids
    ]:
        warnings.warn(
            f"{len(unknown):,} of {len(queries):,} gold answers have a character that this "
            f"tokenizer doesn't know, so the model can't write them: {listing(unknown)}",
            stacklevel=1,
        )
    if experiment.task.runs_code and "\n" not in decode(
        model.tokenizer, encode(model.tokenizer, "a\nb")
    ):
        warnings.warn(
            "this tokenizer drops newlines, so a program of several lines is right only if it has "
            "the gold's own tokens",
            stacklevel=1,
        )
