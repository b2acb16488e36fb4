"""Clocks and memory gauges that work on a CPU and on a GPU."""

import time
import weakref
from collections.abc import Callable, Iterable, Mapping
from statistics import median
from typing import Any, TypeVar

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

Work = Callable[[], object]
T = TypeVar("T")


def finished(outcomes: Iterable[T | Exception]) -> list[T]:
    """Return all of `route_many`'s results, and raise the first error that it yields."""
    results = []
    for outcome in outcomes:
        if isinstance(outcome, Exception):
            raise outcome
        results.append(outcome)
    return results


class Stopwatch:
    """Adds up the spans that it is entered for. On a GPU it reads the device's clock, by events."""

    def __init__(self, device: torch.device | str) -> None:
        self.on_gpu = torch.device(device).type == "cuda"
        self.marks: list[Any] = []

    def __enter__(self, *_: object) -> None:
        if self.on_gpu:
            self.marks.append(torch.cuda.Event(enable_timing=True))
            self.marks[-1].record()
        else:
            self.marks.append(time.perf_counter())

    __exit__ = __enter__

    @property
    def spans(self) -> list[float]:
        pairs = zip(self.marks[::2], self.marks[1::2], strict=True)
        if not self.on_gpu:
            return [end - start for start, end in pairs]
        torch.cuda.synchronize()
        return [start.elapsed_time(end) / 1000 for start, end in pairs]


def medians(
    works: Mapping[str, Work],
    device: torch.device | str,
    rounds: int,
    before: Work = lambda: None,
    warm: bool = True,
) -> dict[str, float]:
    """Return each work's median seconds. They take turns, so that drift favours none of them."""
    watches = {name: Stopwatch(device) for name in works}
    for _ in range(warm + rounds):  # the first round warms up
        for name, work in works.items():
            before()
            with watches[name]:
                work()
    return {name: median(watch.spans[warm:]) for name, watch in watches.items()}


class _LiveTensors(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.live = self.peak = 0

    def _change(self, size: int) -> None:
        self.live += size
        self.peak = max(self.peak, self.live)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def storages(tree: Any) -> set[torch.UntypedStorage]:
            tensors = (x for x in tree_leaves(tree) if isinstance(x, torch.Tensor))
            return {x.untyped_storage() for x in tensors if not x.is_mkldnn}  # packed weights

        result = func(*args, **kwargs or {})
        for storage in storages(result) - storages((args, kwargs)):
            self._change(storage.nbytes())
            weakref.finalize(storage, self._change, -storage.nbytes())
        return result


def peak_bytes(work: Work, device: torch.device | str) -> int:
    """Return the most memory that `work`'s own tensors hold at once, without the weights."""
    if torch.device(device).type != "cuda":
        with _LiveTensors() as tensors:
            work()
        return tensors.peak
    work()  # compiling and tuning allocate too
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    work()
    return torch.cuda.max_memory_allocated() - before
