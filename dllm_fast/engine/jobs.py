"""What the engine runs.

A program is a generator that yields each `Work` that it needs done, and then returns its result.
A `Job` is a running program, and a `RequestGroup` holds the jobs of one client's request.
"""

from collections import deque
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, TypeVar, cast

from dllm_fast.decoding.sequence import FirstSlots
from dllm_fast.decoding.token_pool import ScheduledRow, TokenPool

T = TypeVar("T")
Passes = Generator[list[ScheduledRow], None, None]


class Work(Protocol):
    """A series of forward passes: a `DecodeWork` or a `ScoringWork`."""

    row_length: int  # of the longest row
    rows_per_placement: int  # 2 under guidance. Both rows must be in the same pass.
    cached: bool  # whether its rows need slots in the KV cache

    @property
    def fraction_done(self) -> float: ...

    def rows_wanted(self, per_pass: int) -> int:
        """Return the most rows that it would put in a pass of about `per_pass` tokens."""

    def passes(
        self, pool: TokenPool, first_slots: FirstSlots, free_slots: Callable[[int], None]
    ) -> Passes:
        """Yield the rows of each pass, which the engine launches before it resumes the generator.

        The work may use as many rows at once as `first_slots` has entries. It calls `free_slots`
        with any that it no longer needs. After running out of memory, the engine calls this again.

        An empty list is a pause in long work on the host, at which other requests may take a turn.
        """


Program = Generator[Work, None, T]
Watch = Callable[[Any], object]  # called with the work, after each of its passes


@dataclass(eq=False, kw_only=True)
class RequestGroup:
    """The jobs of one client's request, which count as one for fairness and for the budget.

    Attributes:
        is_sole: Whether this is the engine's only request. Any other may hold half of the budget,
            and a job that would hold more gets fewer rows.
        evicts: Whether that limit applies to cached jobs too. With fewer rows, their placements
            evict each other from the KV cache and are computed again.
    """

    is_sole: bool = False
    evicts: bool = False

    backlog: "deque[Job]" = field(default_factory=deque, init=False)  # jobs that have not begun
    waiting: int = field(default=0, init=False)  # jobs that have begun, and wait for rows
    tokens: int = field(default=0, init=False)  # in the rows of its running jobs


@dataclass(eq=False)
class Job(Generic[T]):
    """One running program. Once it is `done`, it has an `error` or a `value`."""

    program: Program[T]
    watch: Watch | None
    group: RequestGroup
    done: bool = False
    value: T | None = None
    error: BaseException | None = None
    seconds: float = 0.0  # its share of the time, by its share of each pass's tokens

    work: Work = field(init=False)
    passes: Passes | None = None
    scheduled_rows: list[ScheduledRow] = field(default_factory=list)  # none while it is paused
    has_run: bool = False  # whether its current work has had a pass
    first_slots: set[int] = field(default_factory=set)
    rows: int = 0  # how many it has been granted
    rows_after_oom: int | None = None  # once out of memory, it runs alone with at most these

    @property
    def outcome(self) -> T | BaseException:
        return cast(T, self.value) if self.error is None else self.error

    def result(self) -> T:
        if self.error is not None:
            raise self.error
        return cast(T, self.value)
