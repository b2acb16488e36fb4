"""The order in which the answer's positions are unmasked (Fig. 5)."""

from collections.abc import Iterator

import numpy as np
from matplotlib.colors import PowerNorm
from numpy.typing import NDArray

from dllm_fast.analysis.comparison import describe
from dllm_fast.analysis.figures import style
from dllm_fast.analysis.subsets import landmarks, spread
from dllm_fast.evaluation.store import Run

_MOST_QUERIES = 300
_MOST_CELLS = 32  # a side


def unmask_shares(unmask_step: NDArray[np.int64], steps: int) -> NDArray[np.float64]:
    """[queries, G] to [steps, G], each side binned if it is long. Every column sums to 1."""
    length = unmask_step.shape[1]
    counts = np.zeros((min(steps, _MOST_CELLS), min(length, _MOST_CELLS)))
    rows, columns = counts.shape
    np.add.at(counts, (unmask_step * rows // steps, np.arange(length) * columns // length), 1)
    return counts / counts.sum(axis=0)


def decoding_order(run: Run) -> Iterator[style.Chart]:
    names, length = landmarks(run), run.settings["gen_length"]
    if not names or length == 1 or run.settings["steps"] == 1:
        return
    sample = [run.histories(record) for record in spread(run.scored, _MOST_QUERIES)]
    unmasked = [np.array([histories[p].unmask_step for histories in sample]) for p in names]
    steps = 1 + int(np.max(unmasked))  # a threshold needs fewer than the settings allow
    if steps == 1:
        return

    title = "Decoding order"
    figure = style.canvas(title, describe(run), width=8, height=3.6)
    row = figure.subplots(1, len(names), sharey=True, squeeze=False)[0]
    extent = (-0.5, length - 0.5, -0.5, steps - 0.5)
    norm = PowerNorm(0.5, 0, 100)  # a diffuse order would be invisible beside a strict one
    for axes, name, unmask_step in zip(row, names.values(), unmasked, strict=True):
        shares = 100 * unmask_shares(unmask_step, steps)
        image = axes.imshow(shares, style.HEAT, norm, origin="lower", aspect="auto", extent=extent)
        axes.set(title=name, xlabel="Position in the answer")
        axes.xaxis.set_major_locator(style.whole_numbers())
    row[0].set(ylabel="Step that unmasked it")
    row[0].yaxis.set_major_locator(style.whole_numbers())
    figure.colorbar(image, ax=row, label="Share of queries (%)")
    caption = (
        "Each column sums to 100%. A rising diagonal is decoding from left to right. "
        f"From {len(sample):,} of the {len(run.scored):,} scored queries."
    )
    yield style.Chart("order", title, caption, figure)
