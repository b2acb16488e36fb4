"""`route --like`: what a stored run was made with, under the options that were given."""

import dataclasses
import warnings
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dllm_fast.cli.options import ExampleOptions, ModelOptions
from dllm_fast.evaluation.runs import Run
from dllm_fast.models.identity import differing_part

if TYPE_CHECKING:
    from dllm_fast.models.model import Model


def same_columns(
    run: Run, keys: ExampleOptions, typed: Collection[str], queries: Path | None
) -> ExampleOptions:
    """`typed` are the names of the options that were given. Plain text has no columns."""
    if queries is not None and ".txt" in Path(queries.name.lower()).suffixes:
        return keys
    stored = run.manifest["columns"]
    repeated: dict[str, Any] = {name: key for name, key in stored.items() if name not in typed}
    return dataclasses.replace(keys, **repeated)


def same_model(run: Run, given: ModelOptions) -> "Model":
    """Load the run's model. Another `--model` keeps only the run's dtype and quantisation."""
    stored = run.manifest["loading"]
    kept = ["dtype", "quantize"]
    if given.model in (None, stored.get("name")):
        kept += ["revision", "base"]
    repeated: dict[str, Any] = {name: getattr(given, name) or stored.get(name) for name in kept}
    if not (name := given.model or stored.get("name")):
        raise ValueError(f"the model of {run.folder} was built in Python; name one with --model")
    try:
        model = dataclasses.replace(given, model=name, **repeated).load()
    except ValueError as error:
        if given.model is not None:
            raise
        cause = f"the model of {run.folder} can't be loaded: {error}"
        raise ValueError(f"{cause}; say where it is with --model") from None

    then = run.settings
    part = differing_part(then["model"], then["fingerprint"], model.name, model.fingerprint)
    if part or then["dtype"] not in ("", model.dtype):
        warnings.warn(
            f"the run measured {then['model']}, and this model differs in its {part or 'dtype'}; "
            "its verdict may not hold",
            stacklevel=1,
        )
    return model
