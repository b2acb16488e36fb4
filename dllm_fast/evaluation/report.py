"""A run's summary as a table."""

from collections.abc import Iterator, Sequence

from dllm_fast.evaluation.store import Json
from dllm_fast.formats.tables import Table

_FAILURES_SHOWN = 5


def title(summary: Json) -> str:
    return "{task} ({data}), {model}, {shots} shots, length {gen_length}: {run}".format(**summary)


def accuracy_table(summary: Json) -> Table:
    confidence = {f"Position {p}": value for p, value in enumerate(summary["average_confidence"])}
    rows = [
        (
            method,
            f"{value:.1%}",
            "{:.1%} to {:.1%}".format(*summary["interval"][method]),
            f"{confidence[method]:.4f}" if method in confidence else "",
        )
        for method, value in summary["accuracy"].items()
    ]
    columns = ("Method", "Accuracy", "95% interval", "Average confidence")
    return Table(title(summary), columns, rows, list(_notes(summary)), verdict_lines(summary))


def verdict_lines(summary: Json) -> list[str]:
    """The decision, and then the evidence for it."""
    if (verdict := summary["verdict"]) is None:
        return []
    method, best, scored = verdict["method"], verdict["best"], summary["scored"]
    cost = "one decode a query"
    if verdict["position"] is None:
        cost = f"{verdict['placements']} placements a query"
        if verdict["ratio_to_static"] is not None:
            cost += f", {verdict['ratio_to_static']:.1f}x the time of a static decode"
    facts = f"It gets {verdict['accuracy']:.1%} of {scored:,} queries right, and costs {cost}."
    if verdict["gain"] is None:
        cause = "has no other placement" if method == "Vanilla" else "didn't always decode Vanilla"
        return [
            f"Verdict: none against Vanilla, since this run {cause}.",
            f"Its best is {method}. {facts}",
        ]

    gain = (
        f"Choosing the best method gains {100 * verdict['gain']:+.1f} points over Vanilla, "
        "by cross-validation"
    )
    evidence = f"{gain} (p = {verdict['p_value']:.2g}, corrected for the number of methods)."
    if verdict["beats_vanilla"]:
        return [f"Verdict: use {method}. {facts}", evidence]
    headline = f"Verdict: nothing beats Vanilla, so keep the query last. {facts}"
    if best == method:
        return [headline, "No other method got more of them right."]
    return [
        headline,
        f"{best} leads with {summary['accuracy'][best]:.1%}, which may be chance. {evidence} "
        "More queries would show a smaller gain, if there is one.",
    ]


def _notes(summary: Json) -> Iterator[str]:
    failed, scored, queries = summary["failed"], summary["scored"], summary["queries"]
    counts = [f"{scored:,} of {queries:,} queries scored"]
    if failed:
        counts.append(f"{len(failed):,} failed, and count in no accuracy")
    if missing := queries - scored - len(failed):
        counts.append(f"{missing:,} not run yet")
    yield "; ".join(counts) + "."
    for failure in failed[:_FAILURES_SHOWN]:
        yield "Query {id} failed: {error}".format(**failure)

    if test := summary["against_vanilla"]:
        low, high = (100 * bound for bound in test["interval"])
        yield (
            f"{test['method']} against Vanilla: {100 * test['difference']:+.1f} points "
            f"({low:+.1f} to {high:+.1f}); better on {test['wins']}, worse on {test['losses']}; "
            f"exact McNemar p = {test['p_value']:.3g}."
        )
    if "Best static" in summary["accuracy"]:
        yield "Best static and Oracle look at the labels, so they are optimistic."
    elif scored:
        yield "Methods that need placements which this search skipped are left out."
    if cost := summary["cost"]:
        alone = "" if cost["seconds"] is None else "{seconds:.3g} s alone (median), "
        yield (
            "A routed query: " + alone + "{forward_passes:.1f} passes, "
            "{answer_tokens_per_second:.3g} answer tokens/s."
        ).format(**cost)
    if cost and cost["shared_queries"]:
        yield (
            "{shared_queries:,} could share passes, and took {shared_seconds:.3g} s each "
            "(the median share)."
        ).format(**cost)
    if cost and cost["static_queries"]:
        yield (
            "A static decode: {static_seconds:.3g} s (median of {static_queries} timed); "
            "routing those queries took {ratio_to_static:.1f}x as long."
        ).format(**cost)


def accuracy_rows(summaries: Sequence[Json]) -> Iterator[Sequence[object]]:
    """A header, then a row for each method of each run."""
    keys = ("run", "task", "model", "shots", "gen_length", "queries", "scored")
    yield (*keys, "failed", "method", "accuracy", "low", "high", "p_against_vanilla")
    for summary in summaries:
        run, test = (
            [*(summary[key] for key in keys), len(summary["failed"])],
            summary["against_vanilla"],
        )
        for method, value in summary["accuracy"].items():
            p_value = test["p_value"] if test and test["method"] == method else None
            yield (*run, method, value, *summary["interval"][method], p_value)
