"""What `eval` spends outside the model, and how long `report` takes on a large run."""

import dataclasses
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from torch import Tensor

from benchmarks import workload
from benchmarks.measure import Stopwatch
from dllm_fast import load
from dllm_fast.decoding.history import History
from dllm_fast.evaluation import read_run
from dllm_fast.evaluation.experiment import plan_experiment
from dllm_fast.evaluation.runner import evaluate
from dllm_fast.evaluation.store import MANIFEST
from dllm_fast.evaluation.traces import trace_record


def inflate(folder: Path, records: int, length: int = 256) -> None:
    """Repeat the run's first record, with traces and texts of GSM8K's size."""
    run, rng = read_run(folder), np.random.default_rng(0)
    history = History(rng.random(length + 1), rng.permutation(length), rng.random(length), 0, False)
    record = {key: value for key, value in run.scored[0].items() if key != "id"}
    record["placements"] = [p | {"text": "word " * 100} for p in record["placements"]]
    record["traces"] = [trace_record(history)] * len(record["placements"])
    rest = json.dumps(record, separators=(",", ":")).removeprefix("{")
    with (folder / "records-0.jsonl").open("w") as file:
        file.writelines(f'{{"id":{i},{rest}\n' for i in range(records))
    run.manifest["queries"] = run.manifest["data"]["rows"] = records
    (folder / MANIFEST).write_text(json.dumps(run.manifest))


def main(arguments: list[str] | None = None) -> None:
    parser = workload.parser(__doc__)
    parser.add_argument("--records", type=int, default=13000)
    options = parser.parse_args(arguments)
    model = load(options.model, options.device)
    inside, whole, report = Stopwatch(model.device), Stopwatch(model.device), Stopwatch("cpu")

    def forward(input_ids: Tensor, positions: Tensor) -> Tensor:
        with inside:
            return model.forward(input_ids, positions)

    timed = dataclasses.replace(model, forward=forward)
    settings = {"gen_length": options.gen_length} if options.gen_length else {}
    source = dict(data=options.data, shots=options.shots, limit=options.queries)
    with tempfile.TemporaryDirectory() as folder:
        with whole:
            evaluate(plan_experiment(options.task, Path(folder), settings, **source), lambda: timed)
        share = 1 - sum(inside.spans) / sum(whole.spans)
        print(f"eval: {share:.2%} of {sum(whole.spans):.3g} s outside the model")
        inflate(Path(folder), options.records)
        with report:
            out = subprocess.check_output(
                [sys.executable, "-m", "dllm_fast", "report", folder, "--json"]
            )
        print(f"report: {json.loads(out)['scored']:,} records in {report.spans[0]:.2g} s")


if __name__ == "__main__":
    main()
