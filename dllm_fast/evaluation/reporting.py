"""Turns a run's summary into tables and sentences for people to read."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

from dllm_fast.decoding.sampler import Sampler, stored_values
from dllm_fast.evaluation.schema import Json
from dllm_fast.evaluation.statistics import VANILLA
from dllm_fast.formats.tables import Table

_FAILURES_SHOWN = 5
_WIDEST_CONFUSION = 12  # classes; with more, only the commonest mistakes are listed
_MISTAKES_SHOWN = 20
_NO_CHOICE = "(none of them)"


def run_tables(summary: Json) -> list[Table]:
    """Return the table of accuracies, followed by three more tables if the run has choices."""
    tables = [accuracy_table(summary)]
    if found := summary["choices"]:
        tables += [_class_table(found), _confusion_table(found), _answered_table(found)]
    return tables


def accuracy_table(summary: Json) -> Table:
    confidence = {f"Position {p}": value for p, value in enumerate(summary["average_confidence"])}
    if not summary["shots"]:
        confidence[VANILLA] = confidence["Position 0"]
    rows = [
        (
            method,
            f"{value:.1%}",
            "{:.1%} to {:.1%}".format(*summary["interval"][method]),
            f"{confidence[method]:.4f}" if method in confidence else "",
        )
        for method, value in summary["accuracy"].items()
        if summary["shots"] or method == VANILLA  # with no examples, all methods are the same
    ]
    columns = ("Method", "Accuracy", "95% interval", "Average confidence")
    title = "{task} ({data}), {model}, {shots} shots, length {gen_length}: {run}".format(**summary)
    return Table(title, columns, rows, list(_notes(summary)), _verdict_lines(summary))


def _verdict_lines(summary: Json) -> list[str]:
    """Return the verdict as sentences: what to do, and then the evidence for it."""
    verdict = summary["verdict"]
    if verdict is None:
        return []
    method, best, accuracy = verdict["method"], verdict["best"], verdict["accuracy"]
    scored = summary["scored"]
    action = _action(verdict, summary["shots"])
    cost = "one decode a query"
    if verdict["position"] is None:
        cost = f"{verdict['placements']} placements a query"
        if verdict["ratio_to_static"] is not None:
            cost += f", {verdict['ratio_to_static']:.1f}x the time of one decode"
    subject = "That" if summary["shots"] else "The model"
    facts = f"{subject} gets {accuracy:.1%} of {scored:,} queries right, and costs {cost}."
    if not summary["shots"]:
        return [f"Verdict: with no examples, there is no place to choose. {facts}"]
    if verdict["gain"] is None:
        cause = "tried no other place" if method == VANILLA else "didn't always try the query last"
        return [f"Verdict: none, since this run {cause}.", f"Its best is to {action}. {facts}"]

    headline = f"Verdict: {action}. {facts}"
    evidence = (
        f"On queries that had no say in the choice, the best method's gain over the query last is "
        f"{100 * verdict['gain']:+.1f} points (p = {verdict['p_value']:.2g}, allowing for the "
        "number of methods tried)."
    )
    if verdict["beats_vanilla"]:
        return [headline, evidence]
    if best == method:
        return [headline, "No other method got more of them right."]
    return [
        headline,
        f"{best} got {summary['accuracy'][best]:.1%}, but that may be chance. {evidence} "
        "More queries would tell.",
    ]


def _action(verdict: Json, shots: int) -> str:
    """Say what the verdict's method does in plain words, followed by the name of its row."""
    position = verdict["position"]
    if position is None:
        return f"route each query ({verdict['method']})"
    ends = {0: "before the examples", shots: "after the examples, as usual"}
    place = ends.get(position, f"after example {position} of {shots}")
    return f"put the query {place} ({verdict['method']})"


def _notes(summary: Json) -> Iterator[str]:
    """Yield the lines under the table of accuracies: counts, failures, settings and costs."""
    failed, scored, queries = summary["failed"], summary["scored"], summary["queries"]
    counts = [f"{scored:,} of {queries:,} queries scored"]
    if failed:
        counts.append(f"{len(failed):,} failed, and count in no accuracy")
    if missing := queries - scored - len(failed):
        counts.append(f"{missing:,} not run yet")
    yield "; ".join(counts) + "."
    for failure in failed[:_FAILURES_SHOWN]:
        yield "Query {id} failed: {error}".format(**failure)
    if cut := summary["out_of_masks"]:
        yield (
            f"{cut:,} of the chosen answers ran out of masks, so they may be cut short; they are "
            "graded as they stand."
        )

    yield _settings_note(summary)
    if summary["shots"] and scored:
        yield from _method_notes(summary)
    if cost := summary["cost"]:
        alone = "" if cost["seconds"] is None else f"{cost['seconds']:.3g} s alone (median), "
        speed = f"{cost['answer_tokens_per_second']:.3g} answer tokens/s"
        yield f"A query: {alone}{cost['forward_passes']:.1f} passes, {speed}."
        if shared := cost["shared_queries"]:
            each = cost["shared_seconds"]
            yield f"Batched queries: {shared:,}, which each took {each:.3g} s of a batch (median)."
        if cost["static_queries"] and summary["shots"]:
            yield (
                "A static decode: {static_seconds:.3g} s (median of {static_queries} timed); "
                "routing those queries took {ratio_to_static:.1f}x as long."
            ).format(**cost)


def _settings_note(summary: Json) -> str:
    """Return a line that lists the run's settings that trade accuracy for time."""
    usual = stored_values(Sampler())
    if not (summary["sampler"]["temperature"] or summary["sampler"]["order"] == "random"):
        usual["seed"] = summary["sampler"]["seed"]  # nothing is drawn, so the seed isn't shown
    sampler = {name: x for name, x in summary["sampler"].items() if x != usual[name]}
    search = dict(summary["search"])

    def listed(*parts: str | None, **settings: object) -> str:
        named = (n if x is True else f"{n} {x}" for n, x in settings.items() if x is not None)
        return ", ".join([*filter(None, parts), *named])

    if summary["choices"]:
        sampler_text = "none, as choices are weighed"
    else:
        steps = None if "threshold" in sampler else f"{summary['steps']} steps"
        sampler_text = listed(None if sampler else "greedy and exact", steps, **sampler)
    parts = {
        "Sampler": sampler_text,
        "Search": listed(search.pop("name"), **search),
        "Weights": listed(summary["dtype"], summary["quantize"]),
        "Examples": "each row's own" if summary["own_examples"] else "",
    }
    return " ".join(f"{name}: {text}." for name, text in parts.items() if text)


def _method_notes(summary: Json) -> Iterator[str]:
    if test := summary["against_vanilla"]:
        low, high = (100 * bound for bound in test["interval"])
        yield (
            f"{test['method']} against Vanilla: {100 * test['difference']:+.1f} points "
            f"({low:+.1f} to {high:+.1f}); better on {test['wins']}, worse on {test['losses']}; "
            f"exact McNemar p = {test['p_value']:.3g}."
        )
    if "Best static" in summary["accuracy"]:
        yield "Best static and Oracle look at the labels, so they are optimistic."
    else:
        yield "Methods that need placements which this search skipped are left out."


def _class_table(found: Json) -> Table:
    rows = []
    for name, one in found["classes"].items():
        counts = [f"{one[key]:,}" for key in ("queries", "picked", "right")]
        shares = ["-" if x is None else f"{x:.1%}" for x in (one["precision"], one["recall"])]
        rows.append((name, *counts, *shares))
    columns = ("Class", "Queries", "Picked", "Right", "Precision", "Recall")
    note = (
        "Precision is the share of a class's picks that are right, and recall that of its queries."
    )
    return Table(f"Each class, by {found['method']}", columns, rows, [note])


def _confusion_table(found: Json) -> Table:
    classes = list(found["classes"])
    grid = list(zip([*classes, _NO_CHOICE], found["confusion"], strict=True))
    if len(classes) <= _WIDEST_CONFUSION:
        shown = grid if any(grid[-1][1]) else grid[:-1]
        rows = [(gold, *(f"{n:,}" for n in counts)) for gold, counts in shown]
        title = "Confusion: a row for each gold, a column for each pick"
        return Table(title, ("Gold", *classes), rows)
    cells = ((gold, *cell) for gold, counts in grid for cell in zip(classes, counts, strict=True))
    mistakes = Counter({(gold, pick): n for gold, pick, n in cells if n and pick != gold})
    rows = [(*pair, f"{n:,}") for pair, n in mistakes.most_common(_MISTAKES_SHOWN)]
    note = f"{len(rows):,} of the {len(mistakes):,} kinds of mistake; --json has the whole table."
    return Table("Confusion: the commonest mistakes", ("Gold", "Picked", "Queries"), rows, [note])


def _answered_table(found: Json) -> Table:
    rows = [
        (
            f"{point['share']:.0%}",
            f"{point['answered']:,}",
            f"{math.floor(point['threshold'] * 1e4) / 1e4:.4f}",
            f"{point['accuracy']:.1%}",
            "{:.1%} to {:.1%}".format(*point["interval"]),
        )
        for point in found["answered"]
    ]
    columns = ("Answered", "Queries", "Least probability", "Accuracy", "95% interval")
    note = "A query is answered if its pick has at least that probability."
    return Table("Accuracy when unsure queries are left out", columns, rows, [note])


def accuracy_rows(summaries: Sequence[Json]) -> Iterator[Sequence[object]]:
    """Yield a CSV header, and then a row for each method of each run."""
    keys = ("run", "task", "model", "shots", "gen_length", "queries", "scored")
    yield (*keys, "failed", "method", "accuracy", "low", "high", "p_against_vanilla")
    for summary in summaries:
        run = [*(summary[key] for key in keys), len(summary["failed"])]
        test = summary["against_vanilla"]
        for method, value in summary["accuracy"].items():
            p_value = test["p_value"] if test and test["method"] == method else None
            yield (*run, method, value, *summary["interval"][method], p_value)
