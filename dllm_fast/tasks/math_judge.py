"""Grades MATH answers with math-verify, which runs in a process of its own.

SymPy can spend any amount of time and memory on an answer such as 9^{9^{9^9}}. math-verify's own
timeout is a SIGALRM handler, which works only in the main thread and limits no memory. So a child
does the work, the kernel kills it when it overruns, and the next question starts another.

math-verify also drops symbols, such as the t of 7t and the base of 314_6. `_read` records those.

The child runs this file as a script, which spares it the import of the package and torch.
"""

import atexit
import contextlib
import json
import logging
import os
import re
import signal
import subprocess
import sys
import threading
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

_MEMORY = 2 << 30
_ROUNDING = 0.01  # of its value, by which a decimal may miss
_ARGUMENT = r"\s*(\\[a-zA-Z]++(?!\{)|\w)"
_BARE_FRACTION = re.compile(rf"\\[cdt]?frac{_ARGUMENT}{_ARGUMENT}")  # \frac \pi4 is misread
_VARIABLE = re.compile(r"[a-z]s?|ab|bc|\\text\{i\}")  # math-verify takes these for units
_NUMERAL = re.compile(r"(?<![\w\\])([A-F]*+\d[\dA-F.]*+)_\{?(\d+)")
_HALF = re.compile(r"(?<![a-z])([ap])\.? ?m\b")
_NO_UNIT = re.compile(r"(?<![\^\d])(?<!\^\{)\d+|hundred|thousand|[mb]illion|trillion")


class Judge:
    """The handle on the child process that runs math-verify.

    It answers one question at a time, from any thread, in at most `seconds` of CPU time.
    """

    _child: subprocess.Popen[str] | None

    def __init__(self, seconds: float = 5.0) -> None:
        self.seconds = seconds
        self._forget()
        os.register_at_fork(after_in_child=self._forget)  # two parents can't share one pipe
        atexit.register(self.close)

    def ask(self, function: str, *texts: str) -> Any:
        """Return "verify"(gold, text) or "extract"(text), or None if the child overran."""
        with self._lock:
            reply = ""
            try:
                if self._child is None or self._child.poll() is not None:
                    self._start()
                reply = self._exchange([self.seconds, function, texts])
            finally:
                if not reply:  # also after Ctrl-C, or a late reply would answer the next question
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


class _Reading(NamedTuple):
    """What math-verify parsed, and what it dropped on the way."""

    values: list[Any]  # expressions and their texts; any of them may match
    numerals: list[tuple[str, str]]  # the digits and the base of each, as in 314_6
    halves: list[str]  # of the day: "a" or "p"
    rest: list[str]  # numbers and magnitudes that went with the units, as in 2 ft 3 in


def _read(text: str) -> _Reading:
    """Parse an answer with and without math-verify's removal of units, to see what is dropped."""
    import math_verify

    def parse(units: bool) -> tuple[list[Any], str]:
        latex = math_verify.LatexExtractionConfig(boxed_match_priority=0)
        tidying = replace(latex.normalization_config, units=units)
        targets = [replace(latex, normalization_config=tidying), math_verify.ExprExtractionConfig()]
        found = math_verify.parse(text, targets, parsing_timeout=None)
        return found, next((value for value in found if isinstance(value, str)), "")

    text = _BARE_FRACTION.sub(r"\\frac{\1}{\2}", text)
    values, kept = parse(units=True)
    literal, whole = parse(units=False)
    unit = whole.removeprefix(kept) if whole.startswith(kept) else ""
    if _VARIABLE.fullmatch(unit) or (unit and kept.endswith(tuple("+-*/="))):
        values = literal
    elif _VARIABLE.fullmatch(unit.strip()):  # 7 m is a length or a product
        values += literal
    numerals = [(digits.lstrip("0"), base) for digits, base in _NUMERAL.findall(whole)]
    return _Reading(values, numerals, _HALF.findall(unit.lower()), _NO_UNIT.findall(unit.lower()))


def _differ(a: Any, b: Any) -> bool:
    """Return whether two numbers differ, although math-verify finds them equal.

    math-verify's tolerances are absolute, so it finds any two tiny numbers equal.
    """
    import sympy

    a, b = (x.rhs if isinstance(x, sympy.Eq) else x for x in (a, b))
    if all(isinstance(x, sympy.Tuple | sympy.MatrixBase) for x in (a, b)):
        return any(map(_differ, a, b))
    if not all(isinstance(x, sympy.Expr) and x.is_number and x.is_finite for x in (a, b)):
        return False
    if any(x.has(sympy.UnevaluatedExpr) for x in (a, b)):  # a percentage, whose sign is optional
        return False
    if a.has(sympy.Float) or b.has(sympy.Float):
        return bool(abs(sympy.N(a - b)) > _ROUNDING * abs(sympy.N(a)))
    return (a.doit() - b.doit()).equals(0) is False


def _verify(gold: str, text: str) -> bool:
    import math_verify

    wanted, given = _read(gold), _read(text)
    # A base or a half of the day may go unsaid, since the problem may have said it.
    said = (wanted.numerals, given.numerals), (wanted.halves, given.halves)
    if wanted.rest != given.rest or any(a and b and sorted(a) != sorted(b) for a, b in said):
        return False
    return any(
        math_verify.verify(a, b, timeout_seconds=None) and not _differ(a, b)
        for a, b in product(wanted.values, given.values)
    )


def _extract(text: str) -> str | None:
    import sympy

    reading = _read(text)
    answer = next(iter(reading.values), "")
    if isinstance(answer, sympy.Float):
        answer = sympy.Rational(str(answer))  # so that 0.5 votes with 1/2
    marks = [*(f"base {base}" for _, base in reading.numerals), *reading.halves, *reading.rest]
    return " ".join([str(answer), *marks]).strip() or None


def _serve() -> None:
    """Answer the parent's requests in the child process, as one line of JSON each."""
    import resource

    functions: dict[str, Any] = {"verify": _verify, "extract": _extract}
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
