"""A run's summary as a table."""

from collections.abc import Iterator, Sequence

from dllm_fast.evaluation.schema import Json
from dllm_fast.evaluation.statistics import VANILLA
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
    """What to do, and then the evidence for it."""
    if (verdict := summary["verdict"]) is None:
        return []
    method, best, scored = verdict["method"], verdict["best"], summary["scored"]
    action = _action(verdict, summary["shots"])
    cost = "one decode a query"
    if verdict["position"] is None:
        cost = f"{verdict['placements']} placements a query"
        if verdict["ratio_to_static"] is not None:
            cost += f", {verdict['ratio_to_static']:.1f}x the time of one decode"
    facts = f"That gets {verdict['accuracy']:.1%} of {scored:,} queries right, and costs {cost}."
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
    """In words that need no paper, and then by its row in the table."""
    position = verdict["position"]
    if position is None:
        return f"route each query ({verdict['method']})"
    ends = {0: "before the examples", shots: "after the examples, as usual"}
    place = ends.get(position, f"after example {position} of {shots}")
    return f"put the query {place} ({verdict['method']})"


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
