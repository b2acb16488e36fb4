"""The queries whose answer depends on where they are placed."""

from dllm_fast.evaluation.store import Json, Run


def disagreements(run: Run) -> list[Json]:
    """Records whose finished placements differ: first in their grade, then only in their answer."""

    def differ(record: Json, key: str) -> bool:
        return len({p[key] for p in record["placements"] if p["finished"]}) > 1

    found = [r for r in run.scored if differ(r, "correct") or differ(r, "answer")]
    return sorted(found, key=lambda record: not differ(record, "correct"))
