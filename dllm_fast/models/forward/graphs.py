"""CUDA graphs: one for each of a few token counts, to which every small pass is padded."""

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

from dllm_fast.models.forward.flat import TOKENS_A_ROW, Flat, Line, Stripe, lay_out, upload

# A larger pass keeps the GPU busier than the host, so a graph would only cost memory.
RUNGS = (32, 64, 96, 128, 160, 192, 256, 320, 384, 448, 512, 640, 768)

Replay = Callable[[], object]
_CAPTURING = threading.Lock()  # CUDA takes one capture at a time in a process
_CAPTURED_ON: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()  # graph: stream
_STREAMS = 32


class NoStream(RuntimeError):
    """Each of torch's streams has a ladder already."""


@contextlib.contextmanager
def _capturing() -> Iterator[None]:
    """With no garbage collection: freeing any graph or kernel would spoil the capture."""
    with _CAPTURING, contextlib.ExitStack() as stack:
        if gc.isenabled():
            stack.callback(gc.enable)
            gc.disable()
        yield


def rung(tokens: int, rows: int) -> int | None:
    """The token count that a pass is padded to, or None above the ladder."""
    i = bisect.bisect_left(RUNGS, max(tokens, rows * TOKENS_A_ROW))
    return RUNGS[i] if i < len(RUNGS) else None


class Recorder(Protocol):
    """The part that needs a device."""

    def capture(self, work: Callable[[], Tensor], device: torch.device) -> tuple[Replay, Tensor]:
        """What replays `work`, and the buffer that each replay writes its result to."""


def _unused_stream(device: torch.device) -> Any:
    """One that no living graph was captured on.

    In torch 2.13, freeing a graph frees its stream's cuBLAS workspace under any other graph there.
    torch hands out 32 streams of a priority in turn; users' own graphs take the default priority's.
    """
    used = set(_CAPTURED_ON.values())
    for stream in (torch.cuda.Stream(device, priority=-1) for _ in range(_STREAMS)):
        if stream not in used:
            return stream
    raise NoStream


class CudaRecorder:
    """All its graphs share one memory pool, so they hold what the largest pass needs."""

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
    inputs: Flat
    output: Tensor


class Ladder:
    """A graph of `work` for each rung. They share a stream, so they are made and freed together."""

    def __init__(
        self, work: Callable[[Flat], Tensor], recorder: Recorder, keys: int, device: torch.device
    ) -> None:
        """`keys` is the most that any row will attend to."""
        self._graphs: dict[int, _Graph] = {}
        for tokens in reversed(RUNGS):  # the largest first, so that the others fit in its memory
            self._capture(work, recorder, Stripe(1, tokens, tokens, keys, 0), device)

    def replay(self, flat: Flat) -> Tensor:
        """`work` on all tokens of a padded pass, in a buffer that any next replay may overwrite."""
        graph = self._graphs[flat.tokens.shape[1]]
        graph.inputs.tokens.copy_(flat.tokens)
        graph.inputs.rows.copy_(flat.rows)
        graph.replay()
        return graph.output

    def _capture(
        self, work: Callable[[Flat], Tensor], recorder: Recorder, most: Stripe, device: torch.device
    ) -> None:
        """Capture on padding alone, and then check a replay on two other rows."""

        def padded(*lines: Line) -> Flat:
            tokens, rows = upload(lay_out(lines, False, most.queries)[:2], device)
            return Flat(tokens, rows, None, [most])

        ids = np.arange(most.queries // 2) % 2
        inputs, trial = padded(), padded(Line(ids, ids[:1]), Line(ids[3:], ids[:1]))
        plain = work(trial)  # it also compiles, which a capture can't
        replay, output = recorder.capture(lambda: work(inputs), device)
        self._graphs[most.queries] = _Graph(replay, inputs, output)
        output.fill_(torch.inf)  # so that a replay that writes nothing can't pass
        if not _agree(self.replay(trial), plain):
            raise RuntimeError(
                f"a CUDA graph's replay differs from the plain pass on {most.queries} tokens; "
                "use compile=False or --no-compile, and please report this"
            )


def _agree(replayed: Tensor, plain: Tensor) -> bool:
    """To a few roundings of the largest value. Values that aren't finite are reported elsewhere."""
    scale = plain.abs().max()
    close = (replayed - plain).abs().max() <= 4 * torch.finfo(plain.dtype).eps * scale
    return bool(close | ~scale.isfinite())
