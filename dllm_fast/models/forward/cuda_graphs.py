"""CUDA graphs of the forward. A small batch is padded to the next of a few capture sizes."""

import bisect
import contextlib
import gc
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from dllm_fast.models.forward.packed_batch import (
    TOKENS_PER_ROW,
    AttentionGroup,
    BatchRow,
    PackedBatch,
    pack_rows,
    upload,
)

# A larger pass keeps the GPU busier than the host, so a graph would only cost memory.
CAPTURE_SIZES = (32, 64, 96, 128, 160, 192, 256, 320, 384, 448, 512, 640, 768)

Replay = Callable[[], object]
_CAPTURING = threading.Lock()  # CUDA takes one capture at a time in a process
_CAPTURED_ON: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()  # graph: stream
_STREAMS = 32


class StreamsExhausted(RuntimeError):
    """Raised when every CUDA stream is already used by another graph runner."""


@contextlib.contextmanager
def _capturing() -> Iterator[None]:
    """Take the capture lock, and pause garbage collection: freeing a graph spoils a capture."""
    with _CAPTURING, contextlib.ExitStack() as stack:
        if gc.isenabled():
            stack.callback(gc.enable)
            gc.disable()
        yield


def capture_size(tokens: int, rows: int) -> int | None:
    """Return the token count that a batch is padded to, or None if it is too large for a graph."""
    i = bisect.bisect_left(CAPTURE_SIZES, max(tokens, rows * TOKENS_PER_ROW))
    return CAPTURE_SIZES[i] if i < len(CAPTURE_SIZES) else None


class GraphRecorder(Protocol):
    """Captures a graph. This is the only part that needs a GPU, so tests replace it."""

    def capture(self, work: Callable[[], Tensor], device: torch.device) -> tuple[Replay, Tensor]:
        """Return a function that replays `work`, and the buffer that it writes its result to."""


def _unused_stream(device: torch.device) -> Any:
    """Return a stream that no living graph was captured on.

    In torch 2.13, freeing a graph frees its stream's cuBLAS workspace under any other graph there.
    torch hands out 32 streams of a priority in turn; users' own graphs take the default priority's.
    """
    used = set(_CAPTURED_ON.values())
    for stream in (torch.cuda.Stream(device, priority=-1) for _ in range(_STREAMS)):
        if stream not in used:
            return stream
    raise StreamsExhausted


class CudaGraphRecorder:
    """Captures graphs in one memory pool, so together they hold only what the largest needs."""

    def __init__(self) -> None:
        self._latest: Any = None  # a pool lives as long as one of its graphs
        self._side: Any = None  # and reuses memory only within one stream

    def capture(self, work: Callable[[], Tensor], device: torch.device) -> tuple[Replay, Tensor]:
        # Not `torch.cuda.graph`, which empties the allocator's cache at each capture.
        graph, current = torch.cuda.CUDAGraph(), torch.cuda.current_stream(device)
        with _capturing(), torch.cuda.device(device):
            _CAPTURED_ON[graph] = self._side = self._side or _unused_stream(device)
            self._side.wait_stream(current)
            with torch.cuda.stream(self._side):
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


class _Graph(NamedTuple):
    replay: Replay
    inputs: PackedBatch
    output: Tensor


class CudaGraphRunner:
    """One graph of `work` for each capture size. They share a stream, and are freed together."""

    def __init__(
        self,
        work: Callable[[PackedBatch], Tensor],
        recorder: GraphRecorder,
        keys: int,
        device: torch.device,
    ) -> None:
        """Capture every graph. `keys` is the most keys that any row will attend to."""
        self._graphs: dict[int, _Graph] = {}
        for tokens in reversed(
            CAPTURE_SIZES
        ):  # the largest first, so that the others fit in its memory
            self._capture(work, recorder, AttentionGroup(1, tokens, tokens, keys, 0), device)

    def replay(self, batch: PackedBatch) -> Tensor:
        """Run `work` on a padded batch. Any later replay may overwrite the result's buffer."""
        graph = self._graphs[batch.tokens.shape[1]]
        graph.inputs.tokens.copy_(batch.tokens)
        graph.inputs.rows.copy_(batch.rows)
        graph.replay()
        return graph.output

    def _capture(
        self,
        work: Callable[[PackedBatch], Tensor],
        recorder: GraphRecorder,
        largest: AttentionGroup,
        device: torch.device,
    ) -> None:
        """Capture on a batch of padding, and then check a replay on two other rows."""

        def padded(*batch_rows: BatchRow) -> PackedBatch:
            tokens, rows = upload(pack_rows(batch_rows, False, largest.queries)[:2], device)
            return PackedBatch(tokens, rows, None, [largest])

        ids = np.arange(largest.queries // 2) % 2
        inputs = padded()
        trial = padded(BatchRow(ids, ids[:1]), BatchRow(ids[3:], ids[:1]))
        plain = work(trial)  # it also compiles, which a capture can't
        replay, output = recorder.capture(lambda: work(inputs), device)
        self._graphs[largest.queries] = _Graph(replay, inputs, output)
        output.fill_(torch.inf)  # so that a replay that writes nothing can't pass
        if not _agree(self.replay(trial), plain):
            raise RuntimeError(
                f"a CUDA graph's replay differs from the plain pass on {largest.queries} tokens; "
                "use compile=False or --no-compile, and please report this"
            )


def _agree(replayed: Tensor, plain: Tensor) -> bool:
    """Compare to a few roundings of the largest value. NaN and inf are reported elsewhere."""
    scale = plain.abs().max()
    close = (replayed - plain).abs().max() <= 4 * torch.finfo(plain.dtype).eps * scale
    return bool(close | ~scale.isfinite())
