"""What eight bits do to the pocket model's accuracy, with the query last. The runs resume."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

import dllm_fast
from benchmarks.accuracy import TASKS
from dllm_fast.evaluation import evaluate
from dllm_fast.evaluation.metrics import outcomes
from dllm_fast.formats.tables import Table, markdown
from dllm_fast.models.forward.quantizing import QUANTIZATIONS


def measure(
    name: str, out: Path, queries: int, kinds: Sequence[str] = QUANTIZATIONS, **options: object
) -> Table:
    """Each cell is the accuracy and, in brackets, the share of answers as in float32."""
    rows, exact = [], {}
    for kind in (None, *kinds):
        model, label, cells = (
            dllm_fast.load(name, "cpu", "float32", quantize=kind),
            kind or "float32",
            [],
        )
        for task, how in TASKS.items():
            settings = {"positions": [-1], **options}
            run = evaluate(
                model, task, out=out / f"{task}-{label}", limit=queries, **how, **settings
            )
            texts = [record["placements"][-1]["text"] for record in run.records]
            same = fmean(a == b for a, b in zip(texts, exact.setdefault(task, texts), strict=True))
            cells.append(f"{fmean(outcomes(run)['Vanilla']):.1%} ({same:.1%})")
        rows.append((label, *cells))
    return Table(f"Accuracy on {queries} queries a task", ("Weights", *TASKS), rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="a folder for the runs")
    parser.add_argument("--queries", type=int, default=80)
    parser.add_argument("--kinds", nargs="+", choices=QUANTIZATIONS, default=QUANTIZATIONS)
    options = parser.parse_args()
    print(markdown(measure("pocket", options.out, options.queries, options.kinds)))


if __name__ == "__main__":
    main()
