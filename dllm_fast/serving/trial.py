"""Reads a client's schema or pattern, and tries to compile it, in a child process.

There the work can be stopped, and it doesn't compete with the engine's thread for the GIL.
llguidance can't be interrupted, and no limit on a grammar's size bounds its time: case folding over
wide classes takes far longer than any client would wait.
"""

import asyncio
import contextlib
import hashlib
import pickle
import sys
from asyncio.subprocess import PIPE
from collections import OrderedDict

from dllm_fast.checks import SettingError
from dllm_fast.decoding.grammar import HEADER, LIMITS
from dllm_fast.decoding.shapes import AnswerShape
from dllm_fast.serving.structure import ShapeMaker

COMPILE_SECONDS = 1.0  # of processor time, so that the machine's load refuses nothing
_AT_ONCE = 2
_REMEMBERED = 64

# The child imports no torch, so it starts quickly. The timer's signal ends it.
_CHILD = """
import os, pickle, signal, sys

os.nice(10)
sys.path[:] = pickle.load(sys.stdin.buffer)
import jsonschema, llguidance, regex

make, header, limits, seconds = pickle.load(sys.stdin.buffer)
vocabulary, limits = llguidance.LLTokenizer("byte"), llguidance.LLParserLimits(**limits)
signal.signal(signal.SIGPROF, signal.SIG_DFL)
try:
    signal.setitimer(signal.ITIMER_PROF, seconds)
    outcome = make()
    lark = header + outcome.lark(lead=True)
    signal.setitimer(signal.ITIMER_PROF, seconds)
    llguidance.LLMatcher(vocabulary, lark, log_level=0, limits=limits).compute_bitmask()
except ValueError as error:
    outcome = error
pickle.dump(outcome, sys.stdout.buffer)
sys.stdout.flush()
os._exit(0)
"""


class TooSlow(SettingError):
    """Raised for a schema or a pattern that takes too long to read or to compile."""


class GrammarTrials:
    """Makes the shapes of replies, and refuses the slow ones. Use it only on the event loop."""

    def __init__(self) -> None:
        # By the digest of the child's task, the least recently used first. None was too slow.
        self._known: OrderedDict[bytes, AnswerShape | None] = OrderedDict()
        self._places = asyncio.Semaphore(_AT_ONCE)

    async def make(self, maker: ShapeMaker, setting: str) -> AnswerShape:
        """Return `maker()`, or raise what it raises. Cancelling this ends the child."""
        task = pickle.dumps((maker, HEADER, LIMITS, COMPILE_SECONDS))
        if (digest := hashlib.sha256(task).digest()) not in self._known:
            async with self._places:
                if digest not in self._known:
                    self._known[digest] = await _in_a_child(task)
        self._known.move_to_end(digest)
        if len(self._known) > _REMEMBERED:
            self._known.popitem(last=False)
        if (shape := self._known[digest]) is None:
            raise TooSlow(
                setting,
                f"{setting} can't be compiled within {COMPILE_SECONDS:g} s; simplify it, and look "
                "first at its patterns, and there at (?i) over wide classes",
            )
        return shape


async def _in_a_child(task: bytes) -> AnswerShape | None:
    """Run the child. It has its own session, so that Ctrl-C lets the server finish the request."""
    child = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-c", _CHILD),
        stdin=PIPE,
        stdout=PIPE,
        stderr=PIPE,
        start_new_session=True,
    )
    try:
        output, errors = await child.communicate(pickle.dumps(sys.path) + task)
    finally:
        with contextlib.suppress(ProcessLookupError):
            child.kill()
        status = await child.wait()
    if status > 0:
        raise RuntimeError(f"the process that tries grammars failed: {errors.decode()[-2000:]}")
    if isinstance(outcome := None if status else pickle.loads(output), ValueError):
        raise outcome
    return outcome
