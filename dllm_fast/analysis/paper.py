"""Sets our results beside the paper's Tables 1 and 2 (arXiv 2606.19349)."""

from collections.abc import Sequence
from statistics import fmean

from dllm_fast.analysis.sweeps import sensitivities
from dllm_fast.evaluation.metrics import outcomes
from dllm_fast.evaluation.runs import Run
from dllm_fast.formats.tables import Table

METHODS = ("Vanilla", "Prefix", "Random", "Auto-ICL", "Oracle")
TABLE_2 = {  # 4-shot accuracy in percent, in the order of METHODS
    "gsm8k": {"LLaDA": (70.8, 61.4, 68.0, 71.0, 82.8), "Dream": (74.4, 63.3, 66.0, 71.2, 81.0)},
    "math": {"LLaDA": (23.6, 20.0, 20.4, 27.4, 36.6), "Dream": (30.0, 22.8, 23.1, 32.2, 39.2)},
    "mbpp": {"LLaDA": (48.8, 41.0, 43.3, 46.2, 63.1), "Dream": (65.2, 46.3, 47.2, 57.3, 66.7)},
    "sudoku": {"LLaDA": (79.0, 83.0, 63.1, 84.4, 93.4), "Dream": (30.0, 86.4, 63.1, 89.3, 91.2)},
    "countdown": {"LLaDA": (31.0, 32.0, 17.0, 42.2, 49.6), "Dream": (48.1, 34.7, 21.8, 49.5, 51.3)},
}
TABLE_1 = {"gsm8k": 1.236, "math": 1.132, "mbpp": 1.083, "sudoku": 0.847, "countdown": 0.582}
_SUBSETS = {"math500": "math"}  # the paper has figures only for the whole task


def accuracy_beside_paper(main_runs: Sequence[Run]) -> Table:
    """Return the accuracies of exhaustive 4-shot runs beside the paper's Table 2."""
    rows = []
    for run in main_runs:
        task = run.settings["task"]
        found = outcomes(run)
        ours = [f"{100 * fmean(found[method]):.1f}" if found else "-" for method in METHODS]
        size = f"{len(run.scored):,}", str(run.settings["gen_length"])
        how = ", with fast" if run.settings["fast"] else ""
        rows.append((task, f"Measured here: {run.settings['model']}{how}", *ours, *size))
        whole = _SUBSETS.get(task, "")
        for model, theirs in TABLE_2[whole or task].items():
            rows.append((whole, f"The paper's: {model}", *(f"{v:.1f}" for v in theirs), "", ""))
    return Table(
        "4-shot accuracy in percent, beside the paper's Table 2",
        ("Task", "Source", *METHODS, "Queries", "Length"),
        rows,
        [
            "The paper states neither its prompts nor most of its lengths. Those used here are "
            "ours, so the figures need not match.",
            "In the paper, Auto-ICL loses to Vanilla in three of its ten cells: MBPP with both "
            "models, and GSM8K with Dream.",
        ],
    )


def ratio_beside_paper(runs: Sequence[Run]) -> Table:
    """Return our ratios of example to position sensitivity beside the paper's Table 1."""
    rows = []
    for found in sensitivities(runs):
        task = found.runs[0].settings["task"]
        size = str(len(found.runs)), f"{found.queries:,}"
        theirs = TABLE_1[_SUBSETS.get(task) or task]
        rows.append((task, f"{theirs:.3f}", found.ratio_text, *size))
    return Table(
        "r = example sensitivity / position sensitivity, beside the paper's Table 1",
        ("Task", "The paper's r", "Measured here", "Example sets", "Queries"),
        rows,
    )
