"""Fast Auto-ICL routing for masked-diffusion language models."""

import importlib.util
from typing import TYPE_CHECKING, Any

from dllm_fast.notices import announce_imports

if TYPE_CHECKING:
    from dllm_fast import evaluation, ops
    from dllm_fast.checks import SettingError
    from dllm_fast.classifier.estimator import Classifier
    from dllm_fast.decoding.sampler import Sampler
    from dllm_fast.models.checkpoints.huggingface import adapt
    from dllm_fast.models.checkpoints.loading import load
    from dllm_fast.models.model import Forward, Model
    from dllm_fast.prompts.prompt import Prompt
    from dllm_fast.routing.api import decode, route, route_many
    from dllm_fast.routing.calibrate import calibrate
    from dllm_fast.routing.engine import Engine
    from dllm_fast.routing.likelihood import log_likelihood
    from dllm_fast.routing.results import Placement, RouteResult
    from dllm_fast.routing.router import Router
    from dllm_fast.search import Beam, BestFirst, Calibration, Race

__version__ = "0.5.0"
__all__ = [
    "Beam",
    "BestFirst",
    "Calibration",
    "Classifier",
    "Engine",
    "Forward",
    "Model",
    "Placement",
    "Prompt",
    "Race",
    "RouteResult",
    "Router",
    "Sampler",
    "SettingError",
    "adapt",
    "calibrate",
    "decode",
    "evaluation",
    "load",
    "log_likelihood",
    "ops",
    "route",
    "route_many",
]

# Names load on first use: `--help` and reports need no torch, and `ops` no transformers.
_HOMES = {
    "routing.calibrate": ("calibrate",),
    "routing.likelihood": ("log_likelihood",),
    "routing.engine": ("Engine",),
    "checks": ("SettingError",),
    "classifier.estimator": ("Classifier",),
    "routing.router": ("Router",),
    "models.checkpoints.huggingface": ("adapt",),
    "models.checkpoints.loading": ("load",),
    "models.model": ("Forward", "Model"),
    "prompts.prompt": ("Prompt",),
    "routing.results": ("Placement", "RouteResult"),
    "routing.api": ("decode", "route", "route_many"),
    "decoding.sampler": ("Sampler",),
    "search": ("Beam", "BestFirst", "Calibration", "Race"),
}

if not TYPE_CHECKING:
    _NAMES = frozenset(__all__)
    if importlib.util.find_spec("sklearn") is None:  # `import *` and `help` read every listed name
        __all__.remove("Classifier")

    def __getattr__(name: str) -> Any:
        if name not in _NAMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        home = next((home for home, names in _HOMES.items() if name in names), None)
        with announce_imports():
            module = importlib.import_module(f"{__name__}.{home or name}")
        globals()[name] = getattr(module, name) if home else module
        return globals()[name]

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
