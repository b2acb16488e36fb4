"""math-verify, in a process of its own.

SymPy can spend any amount of time and memory on an answer such as 9^{9^{9^9}}. math-verify's own
timeout is a SIGALRM handler, which works only in the main thread and limits no memory. So a child
does the work, the kernel kills it when it overruns, and the next question starts another.

The child runs this file as a script, which spares it the import of the package and torch.
"""

import atexit
import contextlib
import json
import logging
import os
import signal
import subprocess
import sys
import threading
from typing import Any

_MEMORY = 2 << 30


class Judge:
    """Answers one question at a time, from any thread, in at most `seconds` of CPU time."""

    _child: subprocess.Popen[str] | None

    def __init__(self, seconds: float = 5.0) -> None:
        self.seconds = seconds
        self._forget()
        os.register_at_fork(after_in_child=self._forget)  # two parents can't share one pipe
        atexit.register(self.close)

    def ask(self, function: str, *texts: str) -> Any:
        """The result of "verify"(gold, text) or "extract"(text); None if the child overran."""
        with self._lock:
            reply = ""
            try:
                if self._child is None or self._child.poll() is not None:
                    self._start()
                reply = self._exchange([self.seconds, function, texts])
            finally:
                if not reply:  # also after Ctrl-C, lest a late reply answer the next question
                    self.close()
            return json.loads(reply) if reply else None

    def close(self) -> None:
        """End the child, if there is one."""
        if self._child is not None:
            with contextlib.suppress(BrokenPipeError), self._child:
                self._child.kill()
            self._child = None

    def _forget(self) -> None:
        self._child = None
        self._lock = threading.Lock()

    def _start(self) -> None:
        from dllm_fast.extras import require  # here, so that the child never imports it

        require("math_verify", "eval")
        self.close()
        self._child = subprocess.Popen(
            [sys.executable, "-P", __file__],  # without -P, our math.py would hide Python's
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,  # Ctrl-C is for the parent
        )
        # A broken install must not pass for a run of wrong answers. This also warms the parser.
        if self._exchange([60, "verify", ["$\\boxed{\\frac{x}{2}}$", "$x/2$"]]).strip() != "true":
            raise RuntimeError("math-verify does not work here; reinstall the 'eval' extra")

    def _exchange(self, request: list[Any]) -> str:
        child = self._child
        assert child is not None
        assert child.stdout is not None
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps(request), file=child.stdin, flush=True)
        return child.stdout.readline()


def _serve() -> None:
    import resource

    import math_verify
    import sympy

    targets = [
        math_verify.LatexExtractionConfig(boxed_match_priority=0),
        math_verify.ExprExtractionConfig(),
    ]

    def parse(text: str) -> list[Any]:
        return math_verify.parse(text, targets, parsing_timeout=None)

    def verify(gold: str, text: str) -> bool:
        return math_verify.verify(parse(gold), parse(text), timeout_seconds=None)

    def extract(text: str) -> str | None:
        answer = next(iter(parse(text)), "")
        if isinstance(answer, sympy.Float):
            answer = sympy.Rational(str(answer))  # so that 0.5 votes with 1/2
        return str(answer).strip() or None

    functions: dict[str, Any] = {"verify": verify, "extract": extract}
    logging.disable()  # math-verify warns that its timeouts are off
    with contextlib.suppress(ValueError):  # already lower, or not supported (macOS)
        resource.setrlimit(resource.RLIMIT_AS, (_MEMORY, _MEMORY))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # go quietly if the parent has gone
    for line in sys.stdin:
        seconds, function, texts = json.loads(line)
        # CPU time, so that a busy machine doesn't change a grade.
        signal.setitimer(signal.ITIMER_PROF, seconds)
        try:
            result = functions[function](*texts)
        except Exception:  # SymPy raises all kinds, even to print an expression
            result = None
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    _serve()
