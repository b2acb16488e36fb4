"""Checks the settings that may differ by row, and carries them through a registered op.

An op's schema has no unions. So such a setting travels as two arguments, such as `seeds` and
`seed`, and the number counts only if the tensor is None.
"""

import math
from typing import Any

import torch
from torch import Tensor

from dllm_fast.checks import SettingError, check_int, check_real
from dllm_fast.ops.step import MAX_SEED, Sampling, check_storage, check_tensor

MAX_COUNT = 2**31 - 1
_MAX_OFFSET = 2**30

# The last arguments of both ops that sample. `pack_sampling` makes them.
SAMPLING_SCHEMA = (
    "Tensor? temperatures, float temperature, Tensor? top_ps, float top_p, Tensor? top_ks,"
    " SymInt top_k, Tensor? seeds, SymInt seed, Tensor? offsets, SymInt offset"
)

# What each entry of a setting's tensor must be, in words and as a test.
_ENTRIES = {
    "step": ("at least 0, since -1 marks a mask", lambda x: x >= 0),
    "offset": ("at least 0", lambda x: x >= 0),
    "threshold": ("at least 0", lambda x: x >= 0),
    "temperature": ("finite and at least 0", lambda x: 0 <= x < math.inf),
    "top_p": ("above 0 and at most 1", lambda x: 0 < x <= 1),
    "top_k": ("at least 0, where 0 keeps every token", lambda x: x >= 0),
}


def _is_per_row(name: str, value: object, dtype: torch.dtype, logits: Tensor) -> bool:
    """Return whether a setting has a value for each row, and check its tensor if it does."""
    if isinstance(value, (int, float)) or not isinstance(value, (Tensor, list, tuple)):
        return False
    check_tensor(name, value, logits.shape[:1], dtype, logits.device)
    return True


def pack_int(
    name: str, value: Any, logits: Tensor, low: int = 0, high: int | None = MAX_COUNT
) -> tuple[Tensor | None, int]:
    """Check an int or a [B] int64 tensor, and return it as an op's two arguments."""
    if _is_per_row(name, value, torch.int64, logits):
        return value, 0
    check_int(name, value, low, high)
    return None, value


def pack_real(
    name: str, value: Any, logits: Tensor, high: float, open_low: bool = False
) -> tuple[Tensor | None, float]:
    """Check a number or a [B] float32 tensor, and return it as an op's two arguments."""
    if _is_per_row(name, value, torch.float32, logits):
        return value.detach(), 0.0
    check_real(name, value, 0, high, open_low=open_low)
    return None, value


def pack_sampling(
    logits: Tensor,
    temperature: float | Tensor,
    top_p: float | Tensor | None,
    top_k: int | Tensor | None,
    seed: int | Tensor | None,
    offset: int | Tensor,
    needs_seed: bool = False,
) -> tuple[Any, ...]:
    """Check the sampling settings, and return them as the arguments of `SAMPLING_SCHEMA`."""
    temperatures, temperature = pack_real("temperature", temperature, logits, math.inf)
    if seed is None and (needs_seed or temperatures is not None or temperature > 0):
        seed = torch.randint(MAX_SEED, logits.shape[:1], device=logits.device)
    top_ks, top_k = (None, 0) if top_k is None else pack_int("top_k", top_k, logits, 1, None)
    return (
        temperatures,
        temperature,
        *((None, 1.0) if top_p is None else pack_real("top_p", top_p, logits, 1, open_low=True)),
        top_ks,
        top_k if top_k and top_k < logits.shape[-1] else 0,
        *((None, 0) if seed is None else pack_int("seed", seed, logits, high=MAX_SEED)),
        *pack_int("offset", offset, logits, high=_MAX_OFFSET),
    )


def unpack(name: str, rows: Tensor | None, shared: Any) -> Any:
    """Return the setting that an op received as two arguments.

    A tensor's entries are checked only on a CPU, since reading a GPU's would wait for the device.
    """
    if rows is None:
        return shared
    check_storage(name, rows)
    if rows.is_cpu and name in _ENTRIES:
        wanted, is_valid = _ENTRIES[name]
        for row, value in enumerate(rows.tolist()):
            if not is_valid(value):
                raise SettingError(name, f"{name} must be {wanted}; row {row} has {value:g}")
    return rows


def unpack_sampling(
    temperatures: Tensor | None,
    temperature: float,
    top_ps: Tensor | None,
    top_p: float,
    top_ks: Tensor | None,
    top_k: int,
    seeds: Tensor | None,
    seed: int,
    offsets: Tensor | None,
    offset: int,
    *,
    rank_tempered: bool,
    top_k_first: bool = False,
) -> Sampling:
    """Return the `Sampling` that an op received as the arguments of `SAMPLING_SCHEMA`."""
    if temperature:  # it must stay finite and above 0 in float32
        temperature = min(max(temperature, 1e-30), 1e30)
    return Sampling(
        unpack("temperature", temperatures, temperature),
        unpack("top_p", top_ps, top_p),
        unpack("top_k", top_ks, top_k),
        rank_tempered,
        unpack("seed", seeds, seed),
        unpack("offset", offsets, offset),
        top_k_first,
    )
