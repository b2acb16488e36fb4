"""The public calls, which make a run, read a run, and turn its verdict into arguments."""

import os
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Unpack

import dllm_fast
from dllm_fast.declare import function_name, is_function
from dllm_fast.decoding.history import History
from dllm_fast.decoding.sampler import Order, Sampler
from dllm_fast.decoding.scores import SCORES, best
from dllm_fast.evaluation.metrics import AddedScore, Results, decide, summarize
from dllm_fast.evaluation.schema import Json, ScoredRecord, contenders
from dllm_fast.evaluation.selection import Rows
from dllm_fast.evaluation.store import read_manifest, read_query_records
from dllm_fast.evaluation.traces import ONLY_WITH_TRACES, from_traces, history, restore
from dllm_fast.routing.arguments import Keywords, takes_settings
from dllm_fast.routing.results import Placement, own_score
from dllm_fast.routing.settings import defaults
from dllm_fast.search import Conditions, read_search
from dllm_fast.tasks import Row

_OWN_EXAMPLES = (
    "this run's rows brought their own examples, which can't be repeated for new queries; give "
    "each {shots} of its own"
)
_OTHER_ROWS = r"Vanilla|Prefix|Random|Position \d+|Best static|Vote|Oracle|Routed.*"

Score = Callable[[Placement], float]


@dataclass(frozen=True)
class Run(Results):
    """A stored run, from `evaluate` or `read_run`.

    Attributes:
        folder: The folder that holds the run.
        manifest: The content of manifest.json: settings, examples, data, versions and hardware.
        settings: The manifest's settings. A setting that is newer than the run has the value
            that does what the run did.
        records: A dict for each query, in the order of their ids. Each has "id" (the row's index
            in the data), "input" and "gold", and "examples" if the row brought its own. A query
            that failed has an "error". The others have "position" (the winner), "forward_passes",
            "seconds", "shared" (true if the seconds are a share of passes that served other
            queries too) and "placements". A placement is a dict with "position", "finished",
            "text", "answer_length", "finish_reason", "parse_error" and "probabilities" as in
            `Placement`, "NAME_confidence" for each score, "answer" (what a vote counts) and
            "correct". A value that the run is too old to hold is None.

    >>> record = read_run("tests/stored/run-v1").records[0]
    >>> record["input"], record["placements"][record["position"]]["correct"]
    ('Japan', False)
    """

    # The user's functions that the run was made with. Only `evaluate` knows them.
    functions: Json = field(default_factory=dict, repr=False)

    def summary(self) -> Json:
        """Return the verdict, accuracies and costs, as `dllm-fast report --json` prints them.

        >>> summary = read_run("tests/stored/run-v1").summary()
        >>> summary["verdict"]["method"], summary["accuracy"]["Decoded confidence"] * 12
        ('Vanilla', 5.0)
        """
        return summarize(self)

    def like(
        self,
        *,
        score: Score | None = None,
        vote: Callable[[str], Any] | None = None,
        order: Order | None = None,
    ) -> Json:
        """Return the keyword arguments with which `route` answers as this run's verdict says.

        They suit `route_many` too. They hold the run's examples in their order, its wording,
        length, sampler and choices, and the positions, score, vote and search of the verdict's
        method. They don't hold the model. If `load` made the run's model, then
        `load(**run.manifest["loading"])` loads it again.

        Args:
            score: The run's score function, if it had one. A run stores only a function's name.
            vote: The run's vote function, if it had one.
            order: The order function of the run's sampler, if it had one.

        >>> like = read_run("tests/stored/run-v1").like()  # route(model, query, **like)
        >>> like["examples"], like["positions"]
        ([('France', 'Paris'), ('Egypt', 'Cairo')], [2])
        """
        if self.settings["own_examples"]:
            warnings.warn(_OWN_EXAMPLES.format(**self.settings), stacklevel=2)
        functions = {"score": score, "vote": vote, "order": order}
        given = {name: f for name, f in functions.items() if f is not None}
        return _route_arguments(self, self.functions | given)

    @property
    def conditions(self) -> Conditions:
        # Return the conditions of a calibration that is fitted on this run.
        if is_function(self.settings["score"]) or self.settings.get("choices"):
            raise ValueError(
                f"{self.folder} was made with choices or a score function, which need every "
                "placement, so there is no search to calibrate"
            )
        return Conditions.read(self.settings)

    def histories(self, record: ScoredRecord) -> dict[int, History]:
        # Return the history of each of a record's finished placements, by position.
        return from_traces(record, history, self.settings)


class StoredHistories:
    """The histories of a run's scored queries, read from the disk anew on each iteration."""

    def __init__(self, run: Run) -> None:
        self.run, self.records = run, run.scored

    def __len__(self) -> int:
        return len(self.records)

    def __iter__(self) -> Iterator[dict[int, History]]:
        return map(self.run.histories, self.records)


def read_run(folder: str | os.PathLike[str], scores: Mapping[str, Score] | None = None) -> Run:
    """Open a stored run, finished or not. No model is needed.

    Args:
        folder: A folder that `evaluate` or `dllm-fast eval` wrote.
        scores: More methods for the summary and the verdict, by name. Each is a function of a
            `Placement`, as `route` takes for `score`. A function can read `trace`, `tokens`,
            `input_ids` and `forward_passes` only if the run was made with `traces`.

    >>> run = read_run("tests/stored/run-v1", {"Latest": lambda placement: placement.position})
    >>> run.summary()["accuracy"]["Latest"] * 12
    8.0
    """
    folder = Path(folder)
    manifest = read_manifest(folder)
    records = sorted(read_query_records(folder, manifest), key=lambda record: record["id"])
    run = Run(folder, manifest, records)
    return run if scores is None else replace(run, added_scores=_add_scores(run, scores))


def _add_scores(run: Run, scores: Mapping[str, Score]) -> dict[str, AddedScore]:
    """Return each of a user's scores with the position that it picks for each query."""
    if not isinstance(scores, Mapping) or not all(map(callable, scores.values())):
        raise ValueError(f"scores must map each row's name to a function, got {scores!r:.80}")
    if scores and (search := run.settings["search"]["name"]) != "exhaustive":
        raise ValueError(f"a score needs every placement, and {run.folder} searched by {search}")
    taken = "|".join([*(score.method for score in SCORES.values()), _OTHER_ROWS])
    for name in scores:
        if not isinstance(name, str) or re.fullmatch(taken, name):
            raise ValueError(f"{name!r} can't name a new row of a report; choose another name")
    added = {name: AddedScore(function, {}) for name, function in scores.items()}
    for record in run.scored if added else ():
        restored = from_traces(record, restore, run.settings)
        placements = [restored[p["position"]] for p in contenders(record, run.settings)]
        for function, picks in added.values():
            picks[record["id"]] = _pick(function, placements)
    return added


def _pick(score: Score, placements: list[Placement]) -> int:
    """Return the position that `route` would take with this score."""
    try:
        return best({p.position: -own_score(score, p) for p in placements})
    except Exception as error:
        on_placement = isinstance(error, AttributeError) and isinstance(error.obj, Placement)
        name = getattr(error, "name", None)
        if on_placement and name in ONLY_WITH_TRACES:
            raise ValueError(
                f"this score reads a placement's {name}, which the run didn't keep; "
                "make a run with --traces (traces=True in Python)"
            ) from None
        raise ValueError(f"the score {function_name(score)} failed: {error!r:.200}") from error


def _route_arguments(run: Run, functions: Json) -> Json:
    """Return the arguments of `route` that repeat the method of the run's verdict.

    `functions` supply a score, a vote or an order of which the run has only the name.
    """
    if not run.scored:
        raise ValueError(f"{run.folder} has no scored query, so it has no verdict; resume it")
    verdict, method = decide(run)
    found = {name: run.settings.get(name, value) for name, value in defaults().items()}
    found |= method.settings | {"order": run.settings["sampler"]["order"]}
    for name in ("score", "vote", "order"):
        if is_function(found[name]):
            if name not in functions:
                raise ValueError(
                    f"the verdict of {run.folder}, {verdict.method}, needs the Python function "
                    f"{found[name]}, which a run can't store; in Python, call like({name}=...)"
                    + (", or give --order FILE.py:NAME" if name == "order" else "")
                )
            found[name] = functions[name]
    found["schema"] = functions.get("schema", found["schema"])  # a pydantic model
    order = found.pop("order")
    found["fast"] &= found["gen_length"] == "auto"
    if found["fast"]:  # every shortcut is given here, so `fast` only makes the length a cap
        found["gen_length"] = run.settings["longest"]
    every = len(found["positions"]) == run.settings["shots"] + 1
    if run.settings["own_examples"]:  # new queries may bring another number of examples
        found["positions"] = [-1 if p == run.settings["shots"] else p for p in found["positions"]]
    return found | {
        "examples": [tuple(example) for example in run.manifest["examples"]],
        "sampler": Sampler(**found["sampler"] | {"order": order}),
        "search": read_search(found["search"]),
        "positions": None if every else list(found["positions"]),
    }


@takes_settings
def evaluate(
    model: "dllm_fast.Model",
    task: str = "custom",
    *,
    out: str | os.PathLike[str],
    data: Rows | None = None,
    examples: Rows | None = None,
    pool: Rows | None = None,
    shots: int | None = None,
    limit: int | None = None,
    seed: int = 0,
    example_seed: int | None = None,
    input_key: str = "input",
    output_key: str = "output",
    clues: int | None = None,
    field: str | None = None,
    grader: Callable[[str, Row], bool] | None = None,
    allow_code_execution: bool = False,
    attention: int = 0,
    traces: bool = False,
    token_budget: int | None = None,
    **settings: Unpack[Keywords],
) -> Run:
    """Decode and grade every placement of a task's queries, store them in `out`, and read the run.

    The same call resumes the run, and a higher `limit` grows it. With a default process group,
    every rank makes this call, and the ranks share the queries.

    Args:
        model: A model from `load`, `adapt` or `Model`.
        task: A benchmark's name. "custom" is any `data`, graded by exact match or by `grader`.
        out: The run's folder.
        data: The queries: a file, or a list of (input, output) pairs or of mappings. By default
            the task's own. A row's own "examples" go before any others.
        examples: Use these examples in this order. They may have any form that `data` takes.
        pool: Draw the examples from here. By default from `data`, or the task's train split.
        shots: How many examples to draw, by default 4.
        limit: Score a seeded sample of this size.
        seed: Fixes the sample, the examples, and the draws of a sampler with no seed of its own.
        example_seed: Draws other examples for the same queries.
        input_key: The column of inputs.
        output_key: The column of outputs.
        clues: How many cells of a generated Sudoku are filled in.
        field: With `blanks`, the blank to grade against its column. By default the last.
        grader: Says whether a text answers a row, in place of the task's grader. The row is a dict
            of all the data's columns.
        allow_code_execution: Lets MBPP run the model's code on this machine.
        attention: Record attention flow for this many of the queries.
        traces: Store each placement's whole trace and tokens, for the `scores` of `read_run`.
        token_budget: Queries share a pass up to this many tokens, as in `route_many`.
        settings: The settings of `route`. The wording defaults to the task's. So does the
            length, unless a gold answer needs more.

    >>> import tempfile, dllm_fast
    >>> model = dllm_fast.load("tests/fixtures/tiny-llada", "cpu")
    >>> sums = [(f"{n} + {n}", 2 * n) for n in range(6)]
    >>> with tempfile.TemporaryDirectory() as out:
    ...     run = evaluate(model, data=sums, shots=2, gen_length=3, out=out)
    >>> run.summary()["scored"]
    4
    >>> result = dllm_fast.route(model, "7 + 7", **run.like())
    """
    parameters = dict(locals())  # all but the model go to `plan_experiment`

    # These modules import torch, which reading a run doesn't need.
    from dllm_fast.evaluation import runner
    from dllm_fast.evaluation.experiment import plan_experiment
    from dllm_fast.models.model import check_model

    check_model(parameters.pop("model"))
    sampler = settings.get("sampler", Sampler())
    if isinstance(sampler, Sampler) and sampler.seed is None:
        parameters["settings"] = {**settings, "sampler": replace(sampler, seed=seed)}
    runner.evaluate(plan_experiment(**parameters), lambda: model)
    given = {**settings, "order": sampler.order}
    functions = {name: value for name, value in given.items() if callable(value)}
    return replace(read_run(out), functions=functions)
