"""Converts the model arguments of lm-eval's command line to our own names and types."""

import difflib
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from dllm_fast import environment
from dllm_fast.checks import SettingError
from dllm_fast.declare import settings_of
from dllm_fast.prompts.wording import Wording
from dllm_fast.routing.settings import NAMES, SAMPLER_NAMES

# The harness words the prompt itself.
_WORDING = {field.name for field in settings_of(Wording)}
_SETTINGS = (NAMES | SAMPLER_NAMES) - _WORDING - {"sampler", "choices", "weigh"}
# The arguments of the official scripts and their forks: these are ours by another name.
_RENAMED = {
    "model_path": "pretrained",
    "mc_num": "samples",
    "cfg": "guidance",
    "cfg_scale": "guidance",
    "max_new_tokens": "gen_length",
    "diffusion_steps": "steps",
    "block_size": "block_length",
}
# For the others, this is what to write instead.
_INSTEAD = {
    "classifier_free_guidance": "write guidance=, with a value that is less by 1",
    **dict.fromkeys(("remasking", "alg"), "write order=confidence, margin, entropy or random"),
    **dict.fromkeys(("nll_type", "log_type"), "write method=bound, chain or confident"),
    **dict.fromkeys(("use_cache", "dual_cache"), "write cache=block, examples or nested"),
    **dict.fromkeys(("mask_id", "add_bos_token"), "drop it, since the checkpoint decides"),
    "max_prompt_len": "write max_length=, which counts the answer too",
    "lora_path": "write peft=",
    "logits_eos_inf": "write ban_eos=",
    "confidence_eos_eot_inf": "write defer_eos=",
}


def in_our_names(given: Mapping[str, Any], parameters: Collection[str]) -> dict[str, Any]:
    """Rename the official scripts' arguments, and refuse any that is no setting or parameter."""
    known = {*_SETTINGS, *parameters}
    ours: dict[str, Any] = {}
    for name, value in given.items():
        own = _RENAMED.get(name, name)
        if own not in known:
            nearest = (f"did you mean {n}=?" for n in difflib.get_close_matches(name, known, 1))
            advice = _INSTEAD.get(name) or next(nearest, "see help(RoutedLM)")
            raise ValueError(f"unknown model argument {name!r}; {advice}")
        if ours.setdefault(own, value) != value:
            raise ValueError(f"{own} is given twice, as {ours[own]!r} and as {name}={value!r}")
    return ours


@contextmanager
def naming_as_given(given: Collection[str]) -> Iterator[None]:
    """Make a `SettingError` from the block name the argument as the user spelled it."""
    try:
        yield
    except SettingError as error:
        if alias := next((name for name in given if _RENAMED.get(name) == error.setting), None):
            raise SettingError(alias, f"{alias}: {error}") from None
        raise


def read_positions(given: object) -> list[int] | None:
    """Read a number, a list or text. The harness splits at commas, so its lists come as text."""
    if given is None:
        return None
    items = given if isinstance(given, list | tuple) else re.split(r"[;,\s]+", str(given).strip())
    if not items or not all(re.fullmatch(r"-?\d+", str(item)) for item in items):
        raise ValueError(f"positions must be whole numbers, such as -1 or 0;-1, got {given!r}")
    return [int(item) for item in items]


def read_device(asked: str | None) -> str | None:
    """Return the device to load on. The command passes "cuda:0" when it is told nothing."""
    if asked not in (None, "cuda", "cuda:0"):
        return asked
    if not torch.cuda.is_available():
        return None  # the CPU, unless there is a GPU that torch can't use
    return environment.own_gpu() if environment.launched_with_others() else asked
