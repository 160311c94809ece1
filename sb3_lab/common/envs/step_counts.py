"""Counting a run's environment steps by purpose, wherever in the call stack they are taken."""

import math
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

FAILURE_KEY = "step_failed"  # in the info of a step that raised an exception, and so made no transition
# A failure is persistent once an instance or a worker has had MAX_FAILURES within FAILURE_WINDOW steps.
MAX_FAILURES, FAILURE_WINDOW = 10, 100
MAX_REPORTS = 3  # for each instance or worker


@dataclass
class StepCounts:
    """``failure_count`` is the number of steps that raised an exception from which the environment recovered."""

    by_purpose: Counter[str] = field(default_factory=Counter)
    failure_count: int = 0

    def get_state(self) -> dict[str, Any]:
        return {"env_steps": dict(+self.by_purpose), "failed_steps": self.failure_count}

    def add_state(self, state: Mapping[str, Any]) -> None:
        self.by_purpose.update(state.get("env_steps") or {})
        self.failure_count += state.get("failed_steps", 0)


_active: ContextVar[tuple[StepCounts, str] | None] = ContextVar("step_counts", default=None)
_deadline: ContextVar[float] = ContextVar("deadline", default=math.inf)


class _DeadlineExit(BaseException):
    """Not an ``Exception``, which would count as a failed step."""


@contextmanager
def stop_at_deadline(deadline: float | None) -> Iterator[None]:
    """Leave this block at the first step recorded after ``deadline``, a value of ``time.perf_counter``."""
    with suppress(_DeadlineExit), _deadline.set(deadline or math.inf):
        yield


def get_step_counts() -> StepCounts:
    """Those of the innermost `count_steps`, or new ones outside any."""
    return active[0] if (active := _active.get()) else StepCounts()


@contextmanager
def count_steps(purpose: str, counts: StepCounts | None = None) -> Iterator[StepCounts]:
    """Attribute the steps inside this block to ``purpose``, in ``counts`` or else in those of the enclosing block."""
    counts = counts or get_step_counts()
    with _active.set((counts, purpose)):
        yield counts


def record_steps(step_count: int) -> None:
    if active := _active.get():
        active[0].by_purpose[active[1]] += step_count
    if time.perf_counter() > _deadline.get():
        raise _DeadlineExit


def get_recorded_steps() -> int:
    """The count so far of the current purpose."""
    return active[0].by_purpose[active[1]] if (active := _active.get()) else 0
