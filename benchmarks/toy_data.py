"""Made-up files in the layout of `--data`, so that `--toy` needs no data set."""

import json
from pathlib import Path

_CLASSES = {
    "sentiment": ["positive", "negative"],
    "ag_news": ["World", "Sports"],
    "trec": ["Human", "Location"],
    "banking77": ["card", "cash"],
}
_OPPOSITES = "hot cold, up down, big small, fast slow, wet dry, old new, good bad, day night"


def write(folder: Path) -> Path:
    """Write the files into `folder`, and return it."""
    lines = {
        f"labels/{name}.jsonl": [
            {"input": f"{label} {number}", "output": label}
            for label in classes
            for number in range(20)
        ]
        for name, classes in _CLASSES.items()
    }
    pairs = map(str.split, _OPPOSITES.split(","))
    words = [[{"input": x, "output": y} for x, y in pairs]]
    lines |= dict.fromkeys(["words/antonym.json", "words/country-capital.json"], words)
    lines["gsm8k/test.jsonl"] = [{"question": "What is 7 and 5?", "answer": "12"}] * 8
    lines["schemas/toy/flag.json"] = [{"type": "boolean"}]
    for name, values in lines.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("\n".join(map(json.dumps, values)))
    return folder
