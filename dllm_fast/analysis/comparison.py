"""Compares the accuracy and the cost of two runs, on the queries that they share."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from statistics import fmean
from typing import Any

from dllm_fast.analysis.grouping import conditions
from dllm_fast.evaluation.runs import Run
from dllm_fast.evaluation.schema import Json, ScoredRecord, winner
from dllm_fast.evaluation.statistics import LEVEL, paired, wilson
from dllm_fast.formats.tables import Table
from dllm_fast.models.identity import differing_part

_LONGEST_VALUE = 60


def compare(first: Run, second: Run) -> Json:
    """Return the comparison that `report --compare --json` prints.

    Each run answers from the placement that its own settings chose. A difference is the second
    run's figure less the first's, and a ratio is the second's over the first's.
    """
    same_data = first.manifest["data"]["digest"] == second.manifest["data"]["digest"]
    before, after = _by_query(first, same_data), _by_query(second, same_data)
    pairs = [(record, after[key]) for key, record in before.items() if key in after]
    if not pairs:
        raise ValueError(
            f"{first.folder} and {second.folder} have no scored query in common, so they can't be "
            "compared; make both from the same data, with the same --seed"
        )
    right = [[bool(winner(pair[side])["correct"]) for pair in pairs] for side in (0, 1)]
    # A query's share of a batch can't be set against its time alone.
    timed = [(a, b) for a, b in pairs if a.get("shared") == b.get("shared")]

    def changed(key: str) -> int:
        return sum(winner(a).get(key) != winner(b).get(key) for a, b in pairs)

    return {
        "runs": [str(first.folder), str(second.folder)],
        "queries": len(pairs),
        "unshared": [len(before) - len(pairs), len(after) - len(pairs)],
        "failed": [len(run.records) - len(run.scored) for run in (first, second)],
        "accuracy": [*map(fmean, right)],
        **paired(right[1], right[0]),
        "changed_answers": changed("answer"),
        "changed_texts": changed("text"),
        "passes_ratio": _ratio(pairs, "forward_passes"),
        "time_ratio": _ratio(timed, "seconds") if timed else None,
        "timed_queries": len(timed),
        "settings": dict(_differences(first, second)),
    }


def _by_query(run: Run, by_id: bool) -> dict[Hashable, ScoredRecord]:
    """Return a run's scored records, under keys that match the same query in the other run.

    Runs on the same data match `by_id`. Otherwise a query is identified by its input, its gold, and
    how often that pair has occurred before.
    """
    seen: Counter[tuple[str, str]] = Counter()
    found: dict[Hashable, ScoredRecord] = {}
    for record in run.scored:
        content = record["input"], record["gold"]
        seen[content] += 1
        found[record["id"] if by_id else (content, seen[content])] = record
    return found


def _ratio(pairs: Sequence[tuple[Any, Any]], cost: str) -> float:
    return sum(b[cost] for _, b in pairs) / sum(a[cost] for a, _ in pairs)


def _differences(first: Run, second: Run) -> Iterator[tuple[str, list[object]]]:
    """Yield the name and both values of each setting in which the runs differ."""
    a, b = _flat(first), _flat(second)
    part = differing_part(a["model"], a.pop("fingerprint"), b["model"], b.pop("fingerprint"))
    if part is None:
        b["model"] = a["model"]  # the same weights under another name
    elif a["model"] == b["model"] and a["quantize"] == b["quantize"]:
        b["model"] += f" (other {part})"
    for name in a | b:
        if a.get(name) != b.get(name):
            yield name, [a.get(name), b.get(name)]


def _flat(run: Run) -> Json:
    """Return all that can change a run's answers or its time, under the names of the flags."""
    manifest = run.manifest
    found = conditions(run)
    found |= {name: run.settings[name] for name in ("model", "score", "positions")}
    sampler = found.pop("sampler")
    search = dict(found.pop("search"))
    found |= {"search": search.pop("name"), **search, **sampler}
    return found | {
        "data": found["data"][:12],
        "quantize": manifest["loading"].get("quantize"),
        "grader_version": manifest.get("grader", 1),
        **manifest["hardware"],
        **manifest["versions"],
    }


def comparison_tables(found: Json) -> list[Table]:
    """Return the result of `compare` as a table of measures and a table of differing settings."""
    first, second = found["runs"]
    queries = found["queries"]

    def with_interval(accuracy: float) -> str:
        return "{:.1%} ({:.1%} to {:.1%})".format(accuracy, *wilson(accuracy, queries))

    low, high = (100 * bound for bound in found["interval"])
    time = "-" if found["time_ratio"] is None else f"{found['time_ratio']:.2f}x"
    rows = [
        ("Accuracy of A", with_interval(found["accuracy"][0])),
        ("Accuracy of B", with_interval(found["accuracy"][1])),
        ("B less A", f"{100 * found['difference']:+.1f} points ({low:+.1f} to {high:+.1f})"),
        ("Right in B only", f"{found['wins']:,}"),
        ("Right in A only", f"{found['losses']:,}"),
        ("Exact McNemar p", f"{found['p_value']:.3g}"),
        ("Final answers changed", f"{found['changed_answers']:,}"),
        ("Texts changed", f"{found['changed_texts']:,}"),
        ("Passes, B over A", f"{found['passes_ratio']:.2f}x"),
        ("Time, B over A", time),
    ]
    title = f"B ({second}) against A ({first}), on the {queries:,} queries that they share"
    settings = [(name, *map(_shown, values)) for name, values in found["settings"].items()]
    same = [] if settings else ["None that a run stores."]
    return [
        Table(title, ("Measure", "Value"), rows, list(_notes(found)), [_conclusion(found)]),
        Table("Settings that differ", ("Setting", "A", "B"), settings, same),
    ]


def _conclusion(found: Json) -> str:
    points = 100 * found["difference"]
    low, high = (100 * bound for bound in found["interval"])
    if found["p_value"] <= LEVEL:
        way = "more" if points > 0 else "less"
        return f"The second run is {way} accurate, by {abs(points):.1f} points."
    doubt = f"these queries leave room for a difference of {low:+.1f} to {high:+.1f} points."
    if not found["changed_texts"] and not found["wins"] + found["losses"]:
        return f"The second run gave the same answers, though {doubt}"
    return f"No difference in accuracy is shown, though {doubt}"


def _notes(found: Json) -> Iterator[str]:
    yield "Each run answers from the placement that its own settings chose. Intervals are at 95%."
    if any(found["unshared"]):
        yield "Left out: {:,} scored only in A, and {:,} only in B.".format(*found["unshared"])
    if any(found["failed"]):
        yield "Failed, and so left out: {:,} in A, and {:,} in B.".format(*found["failed"])
    yield (
        f"Time is that of the {found['timed_queries']:,} queries that ran alone in both runs or in "
        "batches in both. It also reflects whatever else the machine was doing."
    )
    if found["settings"].keys() & {"device", "ranks"}:
        yield "The runs were made on different hardware, so their times say little."


def _shown(value: object) -> str:
    if value is None:
        return "none"
    text = value if isinstance(value, str) and value else repr(value)
    return text if len(text) <= _LONGEST_VALUE else text[: _LONGEST_VALUE - 3] + "..."


def comparison_rows(comparisons: Sequence[Json]) -> Iterator[Sequence[object]]:
    """Yield a CSV header, and then a row for each result of `compare`."""
    keys = ("difference", "p_value", "changed_answers", "passes_ratio", "time_ratio")
    yield ("a", "b", "queries", "accuracy_a", "accuracy_b", "low", "high", *keys, "settings")
    for found in comparisons:
        figures = (*found["accuracy"], *found["interval"], *(found[key] for key in keys))
        yield (*found["runs"], found["queries"], *figures, " ".join(found["settings"]))
