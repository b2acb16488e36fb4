"""Tries to compile a client's schema or pattern in a child process, where it can be stopped.

llguidance can't be interrupted, and no limit on a grammar's size bounds its time: case folding over
wide classes takes far longer than any client would wait.
"""

import asyncio
import contextlib
import hashlib
import json
import sys
from asyncio.subprocess import DEVNULL, PIPE

from dllm_fast.checks import SettingError
from dllm_fast.decoding.grammar import HEADER, LIMITS
from dllm_fast.decoding.shapes import AnswerShape

COMPILE_SECONDS = 1.0  # of processor time, so that the machine's load refuses nothing
_AT_ONCE = 2
_REMEMBERED = 4096  # grammars that have passed

# The child imports nothing of ours, so it starts quickly. The timer's signal ends it.
_CHILD = """
import json, os, signal, sys
import llguidance

lark, limits, seconds = json.load(sys.stdin)
vocabulary, limits = llguidance.LLTokenizer("byte"), llguidance.LLParserLimits(**limits)
os.nice(10)
signal.signal(signal.SIGPROF, signal.SIG_DFL)
signal.setitimer(signal.ITIMER_PROF, seconds)
llguidance.LLMatcher(vocabulary, lark, log_level=0, limits=limits).compute_bitmask()
os._exit(0)
"""


class GrammarTrials:
    """Refuses the grammars that are slow to compile. Use it only on the event loop."""

    def __init__(self) -> None:
        self._passed: dict[bytes, None] = {}  # an ordered set of digests
        self._places = asyncio.Semaphore(_AT_ONCE)

    async def check(self, shape: AnswerShape) -> None:
        """Raise a `SettingError` if `shape` takes too long. Cancelling this ends the child."""
        task = json.dumps([HEADER + shape.lark(lead=True), LIMITS, COMPILE_SECONDS]).encode()
        if (digest := hashlib.sha256(task).digest()) in self._passed:
            return
        async with self._places:
            if digest not in self._passed and not await _compiles(task):
                raise SettingError(
                    shape.setting,
                    f"{shape.setting} can't be compiled within {COMPILE_SECONDS:g} s; simplify it, "
                    "and look first at its patterns, and there at (?i) over wide classes",
                )
            self._passed[digest] = None
        if len(self._passed) > _REMEMBERED:
            del self._passed[next(iter(self._passed))]


async def _compiles(task: bytes) -> bool:
    """Run the child. It has its own session, so that Ctrl-C lets the server finish the request."""
    child = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-c", _CHILD),
        stdin=PIPE,
        stdout=DEVNULL,
        stderr=PIPE,
        start_new_session=True,
    )
    try:
        _, errors = await child.communicate(task)
    finally:
        with contextlib.suppress(ProcessLookupError):
            child.kill()
        status = await child.wait()
    if status > 0:
        raise RuntimeError(f"the process that tries grammars failed: {errors.decode():.2000}")
    return not status
