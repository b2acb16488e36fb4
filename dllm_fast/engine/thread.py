"""An `EngineCore` on a thread of its own, to which any other thread can submit programs."""

import atexit
import contextlib
import queue
import threading
from concurrent.futures import CancelledError, Future
from typing import NamedTuple, TypeVar

from dllm_fast.engine.budget import Budget
from dllm_fast.engine.core import EngineCore, is_device_lost
from dllm_fast.engine.jobs import Job, Program, RequestGroup, Watch
from dllm_fast.models.model import Model

T = TypeVar("T")


class _Submission(NamedTuple):
    future: Future
    program: Program
    watch: Watch | None
    group: RequestGroup | None


class EngineThread:
    """Steps a core in the background, and gives each submitted program a future.

    A future stays pending until its result is set, so that it can be cancelled until then. If the
    device fails, the future `lost` gets that error before any other future does.
    """

    def __init__(self, model: Model, budget: Budget) -> None:
        # On this thread, even a callback's SystemExit has nowhere to go but its own future.
        self.core = EngineCore(model, budget, faults=BaseException)
        # A message is a submission, or a future that was cancelled, or None to wake the thread.
        self._inbox: queue.SimpleQueue[_Submission | Future | None] = queue.SimpleQueue()
        self.lost: Future[BaseException] = Future()
        self._jobs: dict[Future, Job] = {}
        self._futures: dict[Job, Future] = {}
        self._lock = threading.RLock()
        self._closed = self._cancelling = False
        self._ended = threading.Event()  # `Thread.join` can't be trusted after Ctrl-C
        self._thread = threading.Thread(target=self._serve, name="dllm-fast engine", daemon=True)
        self._thread.start()
        atexit.register(self._abandon)

    def submit(
        self, program: Program[T], watch: Watch | None = None, group: RequestGroup | None = None
    ) -> "Future[T]":
        future: Future[T] = Future()
        with self._lock:
            if self._closed:
                raise RuntimeError("this Engine is closed; submit within its `with` block")
            self._inbox.put(_Submission(future, program, watch, group))
        future.add_done_callback(self._on_done)
        return future

    def _on_done(self, future: Future) -> None:
        if future.cancelled():
            self._inbox.put(future)

    def close(self, cancel: bool) -> None:
        """Finish what was submitted, or cancel it. Ctrl-C while it waits cancels the rest."""
        try:
            with self._lock:
                self._closed, self._cancelling = True, self._cancelling or cancel
                self._inbox.put(None)
            if threading.current_thread() is not self._thread:  # a callback can't wait for itself
                self._ended.wait()
        except KeyboardInterrupt:
            self._cancelling = True
            self._ended.wait()
            raise

    def _abandon(self) -> None:
        """Stop at exit, since Python must not end a thread that is inside torch."""
        self.close(cancel=True)

    def _serve(self) -> None:
        try:
            while self._receive():
                try:
                    if self._cancelling:
                        self.core.abort_all(CancelledError())
                    self.core.step()
                except BaseException as error:  # no one job is to blame, so all of them fail
                    if is_device_lost(error) and not self.lost.done():
                        self.lost.set_result(error)
                    self.core.abort_all(error)
                self._resolve_futures()
                if not self._jobs:  # whatever took the memory may be gone by the next request
                    self.core.budget.restore()
            self.core.close()
        finally:
            atexit.unregister(self._abandon)
            self._ended.set()

    def _receive(self) -> bool:
        """Read the inbox, and wait on it while idle. Return False once it is time to stop."""
        while True:
            with self._lock:
                idle, closed = not self._jobs, self._closed
            try:
                message = self._inbox.get(block=idle and not closed)
            except queue.Empty:
                return not idle
            if isinstance(message, _Submission):
                job = self.core.add_later(message.program, message.watch, message.group)
                self._jobs[message.future], self._futures[job] = job, message.future
            elif message in self._jobs and not self._jobs[message].done:
                self.core.abort(self._jobs[message])

    def _resolve_futures(self) -> None:
        for job in self.core.take_ended():
            future = self._futures.pop(job)
            del self._jobs[future]
            # Each of these runs the user's callbacks, and a future guards only against Exception.
            if self._cancelling and isinstance(job.error, CancelledError):
                with contextlib.suppress(BaseException):
                    future.cancel()
            with contextlib.suppress(BaseException):
                if future.set_running_or_notify_cancel():
                    if job.error is None:
                        future.set_result(job.value)
                    else:
                        future.set_exception(job.error)
