"""Writes one self-contained HTML page for a set of runs, and its figures as files."""

import base64
import functools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from importlib import resources
from pathlib import Path

import jinja2

from dllm_fast.analysis.figures import across_runs, one_run
from dllm_fast.analysis.figures.style import SIGNATURE, Chart, house_style
from dllm_fast.analysis.grouping import EXAMPLES, LENGTH, SHOTS, describe, disagreements, families
from dllm_fast.analysis.sweeps import sensitivity_tables, sweep_tables
from dllm_fast.checks import check_choice
from dllm_fast.evaluation.reporting import run_tables
from dllm_fast.evaluation.runs import Run
from dllm_fast.evaluation.schema import Json
from dllm_fast.formats.files import check_replaceable, write_whole
from dllm_fast.formats.rows import Input
from dllm_fast.formats.tables import Table, printable
from dllm_fast.prompts.wording import fill, split_template

MOST_DISAGREEMENTS = 20  # that are shown for each run
_PAGE_SIGNATURE = rb"\s*<!DOCTYPE html>.{0,300}<title>dllm-fast report</title>"


def check_destinations(html: Path | None, figures_dir: Path | None) -> None:
    """Refuse a place for the page or the figures that something else has taken."""
    if html is not None:
        if html.is_dir():
            raise ValueError(f"{html} is a folder; name a file for the page, such as report.html")
        check_replaceable(html, _PAGE_SIGNATURE, "page")
    if figures_dir is not None and figures_dir.is_file():
        raise ValueError(f"{figures_dir} is a file; name a folder for the figures")


def publish(
    runs: Sequence[Run],
    html: Path | None,
    figures_dir: Path | None = None,
    fmt: str = "png",
    lead: Sequence[Table] = (),
) -> None:
    """Write the page to `html` and each figure into `figures_dir`. `lead` opens the page.

    Only earlier pages and figures are replaced. If another file is in the way, nothing is written.
    """
    check_choice("figure format", fmt, ("png", "pdf"))
    check_destinations(html, figures_dir)
    pictures = []
    files: dict[Path, str | bytes] = {}
    with house_style():
        for name, run, chart in _named_charts(runs):
            render = functools.cache(chart.render)
            if html is not None:
                png = base64.b64encode(render("png")).decode()
                title = chart.figure.get_label()
                pictures.append({"run": run, "title": title, "caption": chart.caption, "png": png})
            if figures_dir is not None:
                path = figures_dir / f"{name}.{fmt}"
                check_replaceable(path, SIGNATURE, "figure")
                files[path] = render(fmt)
    if html is not None:
        files[html] = _render(runs, pictures, lead)
    if figures_dir is not None:
        figures_dir.mkdir(parents=True, exist_ok=True)
    for path, content in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        write_whole(path, content)


def _named_charts(runs: Sequence[Run]) -> Iterator[tuple[str, Run | None, Chart]]:
    """Yield a unique file name for each chart, with the chart's run and the chart.

    A name holds only a-z, 0-9 and "-". A repeated name ends with "_" and its number.
    """
    seen: Counter[str] = Counter()
    for run, chart in charts(runs):
        folder = "" if run is None else run.folder.resolve().name
        name = "-".join(re.findall("[a-z0-9]+", f"{chart.name} {folder}".lower()))[:100]
        seen[name] += 1
        yield name if seen[name] == 1 else f"{name}_{seen[name]}", run, chart


def _prompt(run: Run, position: int | None) -> list[tuple[bool, str]]:
    """Return the pieces of a run's prompt in order, each as (whether it is the query, its text).

    The query stands at `position`, or last if that is None.
    """
    settings = run.settings
    template, separator = settings["template"], settings["separator"]
    if settings["chat"]:
        template, separator = "User: {input}\nAssistant: {output}", "\n\n"
    fixed = split_template(template, settings["blanks"])
    masks = [f"[{name}]" for name in settings["blanks"] or ["answer"]]

    def piece(x: Input, *outputs: str) -> str:
        each = zip(fixed, [*outputs, separator], strict=True)
        return "".join(fill(text, x) + y for text, y in each)

    examples = run.manifest["examples"] or next((r.get("examples", []) for r in run.records), [])
    pieces = [(False, piece(*example)) for example in examples]
    pieces.insert(len(pieces) if position is None else position, (True, piece("[query]", *masks)))
    if settings["instruction"]:
        pieces.insert(0, (False, settings["instruction"] + separator))
    return pieces


def _section(run: Run, pictures: list[Json]) -> Json:
    """Return what page.html shows of one run."""
    summary = run.summary()
    verdict = summary["verdict"] or {}
    table, *on_choices = run_tables(summary)
    return summary | {
        "title": describe(run),
        "table": table,
        "on_choices": on_choices,
        "pictures": [picture for picture in pictures if picture["run"] is run],
        "disagreements": disagreements(run),
        "method": verdict.get("method"),
        "prompt": _prompt(run, verdict.get("position")),
    }


def _render(runs: Sequence[Run], pictures: list[Json], lead: Sequence[Table]) -> str:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["printable"] = lambda text: printable(text, keep="\n\t")
    template = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    return environment.from_string(template).render(
        tables=[*lead, *sensitivity_tables(runs), *sweep_tables(runs)],
        pictures=[picture for picture in pictures if picture["run"] is None],
        sections=[_section(run, pictures) for run in runs],
        most=MOST_DISAGREEMENTS,
    )


def charts(runs: Sequence[Run]) -> Iterator[tuple[Run | None, Chart]]:
    """Yield each chart after its run, or after None if the chart compares runs.

    Call this inside `house_style`. Among the runs of one sweep, each one-run chart is drawn only
    for the first run that has the data for it. A run with no examples has the least to show, so it
    is tried last.
    """
    for compare in across_runs.ALL:
        yield from ((None, chart) for chart in compare(runs))
    for family in families(runs, (*EXAMPLES, *SHOTS, *LENGTH)):
        for draw in one_run.ALL:
            for run in sorted(family, key=lambda run: not run.settings["shots"]):
                if drawn := [(run, chart) for chart in draw(run)]:
                    yield from drawn
                    break
