"""What a driver runs. A program is a generator that yields each `Work` that it needs done, and
returns its result. A `Job` is a program under way, and a `Share` has the jobs of one request.
"""

from collections import deque
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, TypeVar, cast

from dllm_fast.decoding.pool import Entry, Pool

T = TypeVar("T")


class Work(Protocol):
    """A decode or a weighing."""

    length: int  # of its longest row
    twins: int  # rows that must share a pass
    cached: bool

    @property
    def share_done(self) -> float: ...

    def rows(self, per_pass: int) -> int:
        """The most rows that it would put in a pass, where a pass has about this many tokens."""

    def passes(
        self, pool: Pool, leases: Sequence[int | None], give_back: Callable[[int], None]
    ) -> Generator[list[Entry], None, None]:
        """From the start, with a row for each lease. Each list is launched before it resumes."""


Program = Generator[Work, None, T]
Watch = Callable[[Any], object]  # called with the work, after each of its passes


@dataclass(eq=False, kw_only=True)
class Share:
    """One client's request. However many jobs it has, they take one turn and one part of a budget.

    That part is half, unless the request is the driver's `only` one. A job that would hold more
    gets fewer rows. A cached one must then compute keys and values again, so it `evicts` by choice.
    """

    only: bool = False
    evicts: bool = False

    backlog: "deque[Job]" = field(default_factory=deque, init=False)  # jobs that have not begun
    waiting: int = field(default=0, init=False)  # jobs that have begun, and have no rows
    tokens: int = field(default=0, init=False)  # in the rows of the rest


@dataclass(eq=False)
class Job(Generic[T]):
    """One program under way. Once it is `done`, it has an `error` or a `value`."""

    program: Program[T]
    watch: Watch | None
    share: Share
    done: bool = False
    value: T | None = None
    error: BaseException | None = None
    seconds: float = 0.0  # its share of the time, by its share of each pass's tokens

    work: Work = field(init=False)
    passes: Generator[list[Entry], None, None] | None = None
    entries: list[Entry] = field(default_factory=list)  # of its next pass
    leases: set[int] = field(default_factory=set)
    rows: int = 0  # that it holds
    rows_alone: int | None = None  # once it has run out of memory, it runs alone with at most these

    @property
    def outcome(self) -> T | BaseException:
        return cast(T, self.value) if self.error is None else self.error

    def result(self) -> T:
        if self.error is not None:
            raise self.error
        return cast(T, self.value)
