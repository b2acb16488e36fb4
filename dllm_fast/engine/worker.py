"""A driver on a thread of its own, fed from any other, with a future for each program."""

import atexit
import contextlib
import queue
import threading
from concurrent.futures import CancelledError, Future
from typing import NamedTuple, TypeVar

from dllm_fast.engine.budget import Budget
from dllm_fast.engine.driver import Driver, is_device_lost
from dllm_fast.engine.jobs import Job, Program, Share, Watch
from dllm_fast.models.model import Model

T = TypeVar("T")


class _Order(NamedTuple):
    future: Future
    program: Program
    watch: Watch | None
    share: Share | None


class Worker:
    """A future stays pending until its result is set, so that it can be cancelled until then.

    `lost` gets the error that shows that the device has failed, before any other future does.
    """

    def __init__(self, model: Model, budget: Budget) -> None:
        # On this thread, even a callback's SystemExit has nowhere to go but its own future.
        self.driver = Driver(model, budget, faults=BaseException)
        # What is submitted, or a future that is cancelled, or None to look at the flags.
        self._inbox: queue.SimpleQueue[_Order | Future | None] = queue.SimpleQueue()
        self.lost: Future[BaseException] = Future()
        self._jobs: dict[Future, Job] = {}
        self._futures: dict[Job, Future] = {}
        self._lock, self._closed, self._cancelling = threading.RLock(), False, False
        self._ended = threading.Event()  # an interrupted `join` takes its thread for ended
        self._thread = threading.Thread(target=self._serve, name="dllm-fast engine", daemon=True)
        self._thread.start()
        atexit.register(self._abandon)

    def submit(
        self, program: Program[T], watch: Watch | None = None, share: Share | None = None
    ) -> "Future[T]":
        future: Future[T] = Future()
        with self._lock:
            if self._closed:
                raise RuntimeError("this Engine is closed; submit within its `with` block")
            self._inbox.put(_Order(future, program, watch, share))
        future.add_done_callback(self._notice)
        return future

    def _notice(self, future: Future) -> None:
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
        """Python must not end a thread that is inside torch."""
        self.close(cancel=True)

    def _serve(self) -> None:
        try:
            while self._receive():
                try:
                    if self._cancelling:
                        self.driver.drop_all(CancelledError())
                    self.driver.turn()
                except BaseException as error:  # of the device, so every request shares it
                    if is_device_lost(error) and not self.lost.done():
                        self.lost.set_result(error)
                    self.driver.drop_all(error)
                self._hand_out()
                if not self._jobs:  # whatever took the memory may be gone by the next request
                    self.driver.budget.restore()
            self.driver.close()
        finally:
            atexit.unregister(self._abandon)
            self._ended.set()

    def _receive(self) -> bool:
        """Take in what was submitted, waiting for it if there is nothing to do."""
        while True:
            with self._lock:
                idle, closed = not self._jobs, self._closed
            try:
                message = self._inbox.get(block=idle and not closed)
            except queue.Empty:
                return not idle
            if isinstance(message, _Order):
                job = self.driver.enter(message.program, message.watch, message.share)
                self._jobs[message.future], self._futures[job] = job, message.future
            elif message in self._jobs and not self._jobs[message].done:
                self.driver.drop(self._jobs[message])

    def _hand_out(self) -> None:
        for job in self.driver.take_ended():
            del self._jobs[future := self._futures.pop(job)]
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
