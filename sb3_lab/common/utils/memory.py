"""How much memory a buffer, table or file may take."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

import psutil

CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
ALWAYS_FREE = 32 * 2**20  # so that loading a model, which makes a tiny buffer, is never refused
_work_at_stake = ContextVar("work_at_stake", default=False)


@functools.cache
def get_installed_bytes() -> int:
    return psutil.virtual_memory().total


def get_obtainable_bytes() -> int:
    """What this process could still get if other programs gave way: the bound for work that has begun."""
    limit = CONTAINER_LIMIT.read_text().strip() if CONTAINER_LIMIT.exists() else "max"
    total = get_installed_bytes() if limit == "max" else min(get_installed_bytes(), int(limit))
    return total - psutil.Process().memory_info().rss


def get_available_bytes() -> int:
    """What is free now: the bound for new work, which can still choose a smaller size."""
    free = max(psutil.virtual_memory().available, ALWAYS_FREE)
    return get_obtainable_bytes() if _work_at_stake.get() else min(free, get_obtainable_bytes())


@contextmanager
def ignore_memory_pressure() -> Iterator[None]:
    """For going on with earlier work, whose sizes are settled: what other programs hold just now refuses nothing."""
    token = _work_at_stake.set(True)
    try:
        yield
    finally:
        _work_at_stake.reset(token)


def format_gigabytes(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size < 1e15 else f"{size / 1e9:.2g} GB"
