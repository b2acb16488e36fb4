"""Which family a config belongs to, and why some can't be routed."""

from collections.abc import Iterable

from dllm_fast.models.checkpoints.config import Config
from dllm_fast.models.checkpoints.layouts import BLOCK_CAUSAL, LAYOUTS, Layout

_WHY = "an answer can't see the examples after it, so Auto-ICL doesn't apply"


def architecture_of(config: Config) -> str | None:
    """The class that saved it. FSDP renames a class that it has sharded."""
    names = config.of_type("architectures", list, [])
    return str(names[0]).removeprefix("FSDP") if names else None


def layout_of_type(config: Config) -> Layout | None:
    """By `model_type`. Two layouts that share one call their width differently."""
    fitting = [x for x in LAYOUTS.values() if config.get("model_type") in x.model_types]
    return max(fitting, key=lambda layout: layout.keys.width in config.values, default=None)


def layout_of(config: Config) -> Layout | None:
    architecture = architecture_of(config)
    return layout_of_type(config) if architecture is None else LAYOUTS.get(architecture)


def refuse_block_causal(config: Config, layout: Layout | None, names: Iterable[str]) -> None:
    """`names` are the hub ids and paths that the model goes by."""
    kind = str(architecture_of(config) or config.get("model_type"))
    if kind.lower().startswith(BLOCK_CAUSAL):
        raise ValueError(
            f"the model is a {kind}, which is not supported: it is block-causal; {_WHY}"
        )
    word = layout and layout.block_causal_twin
    for name in (*names, str(config.get("_name_or_path", ""))):
        if word and word in name.lower():
            raise ValueError(
                f"{name} has {word} in its name, which marks a block-causal model: {_WHY}; "
                "use an mdlm checkpoint"
            )
