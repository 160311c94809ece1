"""How many CPU cores this process may use. The count affects speed only, never a result."""

import ctypes
import math
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

CGROUP_ROOT, CGROUP_MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_SLURM_VARIABLES = ("SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE")

_budget: int | None = None
_libc: Any = ctypes.CDLL(None) if sys.platform == "linux" else None


def get_available_core_count() -> int:
    """The logical cores within the CPU affinity, the cgroup quotas and the Slurm allocation."""
    slurm_limits = [int(value) for name in _SLURM_VARIABLES if (value := os.environ.get(name, "")).isdecimal()]
    return max(min([os.process_cpu_count() or 1, *slurm_limits, *_read_cgroup_quotas()]), 1)


def get_core_budget() -> int:
    """The value of `set_core_budget`, or else all available cores."""
    return _budget or get_available_core_count()


def get_thread_budget(default_count: int) -> int:
    """The value of `set_core_budget`, or else ``default_count`` within the available cores."""
    return _budget or min(default_count, get_available_core_count())


def set_core_budget(core_count: int | None) -> None:
    global _budget
    _budget = core_count


@contextmanager
def use_core_budget(core_count: int | None) -> Iterator[None]:
    """Set the budget inside this block. None fixes the value of `get_core_budget`."""
    previous = _budget
    set_core_budget(core_count or get_core_budget())
    try:
        yield
    finally:
        set_core_budget(previous)


@contextmanager
def reserve_current_core(pids: Iterable[int]) -> Iterator[None]:
    """Keep these processes off the calling thread's core inside this block.

    Linux tends to wake a pipe's reader on the writer's core, since it expects the writer to block next.
    """
    masks = {}
    for pid in pids if _libc else ():
        with suppress(OSError):  # the process has died, or has no other core
            mask = os.sched_getaffinity(pid)
            os.sched_setaffinity(pid, mask - {_libc.sched_getcpu()})
            masks[pid] = mask
    try:
        yield
    finally:
        for pid, mask in masks.items():
            with suppress(OSError):
                os.sched_setaffinity(pid, mask)


def _read_cgroup_quotas() -> Iterator[int]:
    """Those of this process's cgroups and of their ancestors, in cores, rounded up."""
    for line in CGROUP_MEMBERSHIP.read_text().splitlines() if CGROUP_MEMBERSHIP.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        names = ("cpu/{}/cpu.cfs_quota_us", "cpu/{}/cpu.cfs_period_us") if controllers else ("./{}/cpu.max",)  # v1, v2
        for ancestor in (Path(group), *Path(group).parents):
            with suppress(OSError, ValueError):  # no quota is "max" in v2, and -1 in v1
                text = " ".join((CGROUP_ROOT / name.format(ancestor)).read_text() for name in names)
                quota, period = map(int, text.split())
                if quota > 0:
                    yield math.ceil(quota / period)
