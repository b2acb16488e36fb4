"""`dllm-fast calibrate`: fits the race's margin, and times the shortcuts, on a user's queries."""

import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

import dllm_fast
from dllm_fast.cli.examples import check_examples_fit
from dllm_fast.cli.flags import decode_flags, route_arguments
from dllm_fast.cli.options import (
    Checkpoints,
    ExampleOptions,
    ModelOptions,
    fraction,
    given,
    listed,
)
from dllm_fast.cli.progress import progress_bar
from dllm_fast.cli.queries import as_query, template_columns
from dllm_fast.formats.records import read_query_rows
from dllm_fast.formats.rows import EXAMPLES
from dllm_fast.formats.tables import Table, show
from dllm_fast.routing.options import Options
from dllm_fast.search import Race
from dllm_fast.search.calibration import Calibration, check_destination, conformal_rank, fit

if TYPE_CHECKING:
    from dllm_fast.diagnostics.speedups import Speedup

# A calibration compares searches that drop placements, and a vote or a choice needs them all.
DecodeOptions: Any = decode_flags("vote", "choices", "weigh")


def command(
    *,
    queries: Annotated[Path | None, Option(help="Queries like yours. They need no labels.")] = None,
    run: Annotated[
        Path | None, Option(help="Use a stored exhaustive run instead; it needs no model.")
    ] = None,
    out: Annotated[Path | None, Option(help="Save the calibration here, for --search.")] = None,
    coverage: Annotated[
        float, Option(help="How often the winner, or with --speedups its answer, should survive.")
    ] = 0.9,
    checkpoints: Checkpoints = None,
    speedups: Annotated[
        int,
        Option(
            min=0,
            metavar="N",
            help="Also time the shortcuts on the first N queries, and advise one.",
        ),
    ] = 0,
    as_json: Annotated[bool, Option("--json", help="Print the calibration as JSON.")] = False,
    model: ModelOptions,
    examples: ExampleOptions,
    decoding: DecodeOptions,
) -> None:
    """Compare the searches on your queries, and set the race margin."""
    if out is not None:
        _check_out(out)
    race = given(coverage=coverage, checkpoints=listed("--checkpoints", checkpoints, fraction))
    timed: list[Speedup] = []
    if run is not None and queries is None:
        if speedups:
            raise ValueError("--speedups decodes anew, so it needs --queries and a model")
        if any(group != type(group)() for group in (model, examples, decoding)):
            raise ValueError(
                "--run brings its own model, examples and settings; drop those options"
            )
        calibration = _from_run(run, race)
    elif queries is not None and run is None:
        arguments = route_arguments(decoding)
        records = list(read_query_rows(queries, examples.input_key))
        pairs, arguments = examples.draw(decoding.seed, arguments)
        options = Options.read(**arguments)
        columns = template_columns(records, options)
        asked = [as_query(record, examples, options, columns) for record in records]
        conformal_rank(len(asked), coverage)  # too few queries are refused before the model loads
        loaded = model.load()
        if not all(EXAMPLES in query for query in asked):
            check_examples_fit(loaded, pairs, arguments, for_rows=True)
        with progress_bar("Routing") as progress:
            calibration = dllm_fast.calibrate(
                loaded, asked, pairs, progress=progress, **arguments | race
            )
        if speedups:
            from dllm_fast.diagnostics.speedups import compare_speedups

            found = _race_by_flags(calibration)
            with progress_bar("Timing") as progress:
                timed = compare_speedups(loaded, asked[:speedups], pairs, options, found, progress)
    else:
        raise ValueError("give either --queries FILE or --run RUN")

    count = min(speedups, calibration.queries)
    advice = _advice(timed, count, coverage) if timed else None
    if as_json:
        more = {"speedups": [s._asdict() for s in timed], "advice": advice} if timed else {}
        print(json.dumps(calibration.to_dict() | more))
    else:
        show(_tradeoffs(calibration))
        if timed:
            print()
            show(_speedups(timed, count))
            print(f"\n{_in_words(advice, count, coverage)}")
    if out is not None:
        calibration.save(out)


def _check_out(out: Path) -> None:
    """Refuse an `--out` that can't be written, or that would overwrite another kind of file."""
    if out.is_dir() or not os.access(out.parent, os.W_OK):
        raise ValueError(f"--out {out} must be a file in a folder that exists and can be written")
    check_destination(out)


def _from_run(folder: Path, race: dict[str, Any]) -> Calibration:
    """Fit a calibration on a stored run's traces. `race` holds arguments of `fit`."""
    from dllm_fast.evaluation.runs import StoredHistories, read_run

    run = read_run(folder)
    if (search := run.settings["search"]["name"]) != "exhaustive":
        raise ValueError(f"{folder} was run with search {search}; calibration needs 'exhaustive'")
    with progress_bar("Replaying") as progress:
        return fit(StoredHistories(run), run.conditions, progress=progress, **race)


def _tradeoffs(calibration: Calibration) -> Table:
    rows = [(t.search, f"{t.decodes:.2f}", f"{t.agreement:.0%}") for t in calibration.tradeoffs]
    notes = [
        f"Race margin {calibration.margin:.4g}: on like queries the exhaustive winner survives "
        f"{calibration.coverage:.0%} of the time or more, on average.",
        f"A decode is {calibration.conditions.steps + 1} passes. "
        "The race's row is measured on the queries that set its margin.",
    ]
    return Table(f"{calibration.queries} queries", ("Search", "Decodes", "Agreement"), rows, notes)


def _race_by_flags(calibration: Calibration) -> dict[str, Race]:
    """Return the calibrated race, under the flags with which a user would ask for it."""
    race = Race(float(f"{calibration.margin:.4g}"), calibration.checkpoints)
    flags = f"--search race --margin {race.margin:g}"
    if race.checkpoints != Race.checkpoints:
        flags += f" --checkpoints {','.join(f'{x:g}' for x in race.checkpoints)}"
    return {flags: race}


def _advice(timed: list["Speedup"], queries: int, share: float) -> dict[str, Any] | None:
    """Return the fastest setting that kept the exact answer on `share` of the queries.

    Return None if that setting is the exact route itself.
    """
    from dllm_fast.diagnostics.speedups import advised
    from dllm_fast.evaluation.statistics import wilson

    best = advised(timed, share)
    if best is None:
        return None
    return {
        "flags": best.setting,
        "times_as_fast": timed[0].seconds / best.seconds,
        "same_answer": best.same_answer,
        "interval": wilson(best.same_answer, queries),
    }


def _in_words(advice: dict[str, Any] | None, queries: int, share: float) -> str:
    if advice is None:
        return (
            f"Advice: stay exact. No faster setting kept the exact answer {share:.0%} of the time."
        )
    low, high = advice["interval"]
    doubt = " Time more queries to be sure." if low < share else ""
    return (
        f"Advice: {advice['flags']}\nIt was {advice['times_as_fast']:.1f} times as fast as the "
        f"exact route, and kept its answer on {advice['same_answer']:.0%} of {queries} queries "
        f"(95% interval {low:.0%} to {high:.0%}).{doubt}"
    )


def _speedups(timed: list["Speedup"], queries: int) -> Table:
    rows = [
        (s.setting, f"{s.seconds:.3g}", f"{s.to_static:.2f}", f"{s.same_answer:.0%}") for s in timed
    ]
    columns = ("Setting", "Seconds a query", "Over one static decode", "Same answer")
    note = (
        "Same answer compares the text with the exact route's. It says nothing of which is right."
    )
    return Table(f"Speed-ups on {queries} queries", columns, rows, [note])
