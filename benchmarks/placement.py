"""How much of the Oracle's lead each score, search and shortcut keeps, on the constructed model.

The model was built so that placement matters. It shows what a method does then, and not that LLaDA
behaves so. Every decode goes into a stored run, so the same command resumes.
"""

from pathlib import Path

from benchmarks.beds import Bed, ExampleSet, Shortcut
from training import drift

SETS = 10
BLOCKS = "blocks of 4"
SHORTCUTS = {
    "exact": Shortcut(),
    "threshold 0.99": Shortcut(threshold=0.99),
    "threshold 0.9": Shortcut(threshold=0.9),
    "examples cache": Shortcut(cache="examples"),
    "examples cache, threshold 0.99": Shortcut(cache="examples", threshold=0.99),
    "block cache": Shortcut(cache="block"),
    "w8a8": Shortcut(quantize="w8a8"),
    BLOCKS: Shortcut(block_length=4),
    f"{BLOCKS}, block cache": Shortcut(BLOCKS, block_length=4, cache="block"),
}


def constructed_bed(out: Path, sets: int, queries: int) -> Bed:
    drawn = (drift.example_set(f"test/{number}", queries // sets) for number in range(sets))
    found = [ExampleSet(shown, [{"input": x, "output": y} for x, y in qs]) for shown, qs in drawn]
    return Bed(out / "constructed", str(drift.CHECKPOINT), "cipher", found)
