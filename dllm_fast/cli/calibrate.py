import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

import dllm_fast
from dllm_fast.cli.examples import check_examples_fit
from dllm_fast.cli.options import (
    Checkpoints,
    ExampleOptions,
    ModelOptions,
    fraction,
    given,
    listed,
)
from dllm_fast.cli.progress import progress_bar
from dllm_fast.cli.settings import DecodeOptions, MachineOptions, route_options
from dllm_fast.formats.tables import Table, show
from dllm_fast.prompts.wording import TEMPLATE

if TYPE_CHECKING:
    from dllm_fast.search import Calibration


def command(
    *,
    queries: Annotated[Path | None, Option(help="Queries like yours. They need no labels.")] = None,
    run: Annotated[
        Path | None, Option(help="Use a stored exhaustive run instead; it needs no model.")
    ] = None,
    out: Annotated[Path | None, Option(help="Save the calibration here, for --search.")] = None,
    coverage: Annotated[float, Option(help="How often the winner should survive.")] = 0.9,
    checkpoints: Checkpoints = None,
    as_json: Annotated[bool, Option("--json", help="Print the calibration as JSON.")] = False,
    model: ModelOptions,
    machine: MachineOptions,
    examples: ExampleOptions,
    decoding: DecodeOptions,
) -> None:
    """Compare the searches on your queries, and set the race margin."""
    if out is not None:
        _check_out(out)
    race = given(coverage=coverage, checkpoints=listed("--checkpoints", checkpoints, fraction))
    if run is not None and queries is None:
        if any(group != type(group)() for group in (model, machine, examples, decoding)):
            raise ValueError(
                "--run brings its own model, examples and settings; drop those options"
            )
        calibration = _from_run(run, race)
    elif queries is not None and run is None:
        from dllm_fast.search.conformal import conformal_rank

        options, texts = route_options(machine, decoding), list(examples.queries(queries))
        pairs = examples.draw(decoding.seed, options.get("template", TEMPLATE))
        conformal_rank(len(texts), coverage)
        loaded = model.load()
        check_examples_fit(loaded, pairs, options)
        options |= race
        with progress_bar("Routing") as progress:
            calibration = dllm_fast.calibrate(loaded, texts, pairs, progress=progress, **options)
    else:
        raise ValueError("give either --queries FILE or --run RUN")

    if as_json:
        print(json.dumps(calibration.to_dict()))
    else:
        show(_tradeoffs(calibration))
    if out is not None:
        calibration.save(out)


def _check_out(out: Path) -> None:
    from dllm_fast.search.calibrated import FORMAT

    if out.is_dir() or not os.access(out.parent, os.W_OK):
        raise ValueError(f"--out {out} must be a file in a folder that exists and can be written")
    if out.exists() and out.stat().st_size and FORMAT.encode() not in out.read_bytes():
        raise ValueError(f"--out {out} exists and is no calibration; choose another name")


def _from_run(folder: Path, race: dict[str, Any]) -> "Calibration":
    from dllm_fast.evaluation.store import StoredHistories, read_run
    from dllm_fast.search.conformal import fit

    run = read_run(folder)
    if (search := run.settings["search"]["name"]) != "exhaustive":
        raise ValueError(f"{folder} was run with search {search}; calibration needs 'exhaustive'")
    with progress_bar("Replaying") as progress:
        return fit(StoredHistories(run), run.conditions, progress=progress, **race)


def _tradeoffs(calibration: "Calibration") -> Table:
    rows = [(t.search, f"{t.decodes:.2f}", f"{t.agreement:.0%}") for t in calibration.tradeoffs]
    notes = [
        f"Race margin {calibration.margin:.4g}: on like queries the exhaustive winner survives "
        f"{calibration.coverage:.0%} of the time or more, on average.",
        f"A decode is {calibration.conditions.steps + 1} passes. "
        "The race's row is measured on the queries that set its margin.",
    ]
    return Table(f"{calibration.queries} queries", ("Search", "Decodes", "Agreement"), rows, notes)
