"""CUDA graphs: a pass that keeps coming back is captured once, and then is one launch."""

import math
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

Replay = Callable[[], object]
_CAPTURING = threading.Lock()  # CUDA takes one capture at a time in a process


class Recorder(Protocol):
    """The part that needs a device."""

    def serves(self, device: torch.device) -> bool: ...

    def capture(self, work: Callable[[], Tensor], device: torch.device) -> tuple[Replay, Tensor]:
        """What replays `work`, and the buffer that each replay writes its result to."""

    def take_turn(self, device: torch.device) -> None:
        """Make the current stream wait for whatever used the buffers last."""


class CudaRecorder:
    """All its graphs share one memory pool, so they hold what the largest pass needs."""

    def __init__(self) -> None:
        self._latest: Any = None  # a pool lives as long as one of its graphs
        self._side: Any = None  # and reuses memory only within one stream
        self._stream: Any = None

    def serves(self, device: torch.device) -> bool:
        return device.type == "cuda" and not torch.cuda.is_current_stream_capturing()

    def capture(self, work: Callable[[], Tensor], device: torch.device) -> tuple[Replay, Tensor]:
        # Not `torch.cuda.graph`, which empties the allocator's cache at each capture.
        graph, current = torch.cuda.CUDAGraph(), torch.cuda.current_stream(device)
        self._side = self._side or torch.cuda.Stream(device)
        self._side.wait_stream(current)
        with _CAPTURING, torch.cuda.device(device), torch.cuda.stream(self._side):
            if self._latest is None:
                work()  # cuBLAS sets up a workspace for each new stream
            pool = None if self._latest is None else self._latest.pool()
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                output = work()
            finally:
                graph.capture_end()
        current.wait_stream(self._side)
        self._latest = graph
        return graph.replay, output

    def take_turn(self, device: torch.device) -> None:
        current = torch.cuda.current_stream(device)
        if self._stream is not None and self._stream != current:
            current.wait_stream(self._stream)
        self._stream = current


class _Graph(NamedTuple):
    replay: Replay
    inputs: list[Tensor]
    output: Tensor


class Graphs:
    """The `size` latest graphs of one model. A shape is captured once it has come `after` times."""

    def __init__(self, recorder: Recorder | None = None, size: int = 8, after: float = 3) -> None:
        self._recorder, self._size, self._after = recorder or CudaRecorder(), size, after
        self._graphs: OrderedDict[Hashable, _Graph] = OrderedDict()
        self._sightings: OrderedDict[Hashable, int] = OrderedDict()
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Graphs, (None, self._size, self._after)  # a copy of a model captures anew

    def serves(self, device: torch.device) -> bool:
        return self._recorder.serves(device)

    def run(self, key: Hashable, work: Callable[..., Tensor], inputs: Sequence[Tensor]) -> Tensor:
        """`work(*inputs)`, in memory of its own. `key` tells apart works of the same shapes.

        `work` may write elsewhere, so long as doing it twice changes nothing.
        """
        key = key, *(x.shape for x in inputs)
        with self._lock, torch.inference_mode(False):
            if key in self._graphs:
                self._graphs.move_to_end(key)
                return self._replay(self._graphs[key], inputs)
            seen = self._sightings.pop(key, 0)
            if seen >= self._after:
                return self._capture(key, work, inputs)
            self._sightings[key] = seen + 1
            _trim(self._sightings, 8 * self._size)
        return work(*inputs)

    def _replay(self, graph: _Graph, inputs: Sequence[Tensor]) -> Tensor:
        self._recorder.take_turn(graph.output.device)
        for buffer, x in zip(graph.inputs, inputs, strict=True):
            buffer.copy_(x)
        graph.replay()
        return graph.output.clone()  # any graph's next replay may overwrite it

    def _capture(
        self, key: Hashable, work: Callable[..., Tensor], inputs: Sequence[Tensor]
    ) -> Tensor:
        plain, buffers = work(*inputs), [x.clone() for x in inputs]
        self._recorder.take_turn(plain.device)
        try:
            replay, output = self._recorder.capture(lambda: work(*buffers), plain.device)
        except torch.OutOfMemoryError:  # the pool is memory on top of the plain pass's
            self._after = math.inf
            return plain
        graph = _Graph(replay, buffers, output)
        output.fill_(torch.inf)  # so that a replay that writes nothing can't pass
        if not _agree(self._replay(graph, inputs), plain):
            raise RuntimeError(
                f"a CUDA graph's replay differs from the plain pass on {list(inputs[0].shape)} "
                "tokens; use compile=False or --no-compile, and please report this"
            )
        self._graphs[key] = graph
        _trim(self._graphs, self._size)
        return plain


def _trim(entries: OrderedDict, size: int) -> None:
    while len(entries) > size:
        entries.popitem(last=False)


def _agree(replayed: Tensor, plain: Tensor) -> bool:
    """To a few roundings of the largest logit. Logits that aren't finite are reported elsewhere."""
    scale = plain.abs().max()
    close = (replayed - plain).abs().max() <= 4 * torch.finfo(plain.dtype).eps * scale
    return bool(close | ~scale.isfinite())
