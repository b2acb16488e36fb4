"""Exact routing at a real model's shape, as a stage of the GPU suite."""

from collections.abc import Iterator

from benchmarks import overhead, passes, workload
from benchmarks.stages import Figure


def measure(device: str, model: str, task: str) -> Iterator[Figure]:
    options = ["--model", model, "--task", task, "--device", device]
    work = workload.load(workload.parser(None).parse_args(options))
    targets = {
        "of_matmul_peak": dict(at_least=0.75),
        "exhaustive_to_static": dict(at_most=len(work.prompts[0].examples) + 1),
        "outside_forward": dict(at_most=0.02),
    }
    for name, value in passes.measure(work).items():
        yield Figure(name, value, **targets.get(name, {}))
    for row in overhead.measure(work):
        method = row.pop("method")
        yield Figure(method, row)
        if method == "beam 1 after 1/16":
            yield Figure(f"{method}, over plain static", row["to_plain_static"], at_most=1)
