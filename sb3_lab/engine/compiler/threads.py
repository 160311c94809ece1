"""The native threads that share the kernels of large graphs, and how many of them each run uses.

A kernel computes the same bits on any number of threads, so the number can follow the machine's load.
"""

import contextlib
import ctypes
import os
import time
from collections.abc import Callable, Iterator

from sb3_lab.engine.compiler import thread_code
from sb3_lab.engine.compiler.machine_code import Library
from sb3_lab.engine.compiler.thread_code import MAX_THREADS, SLOT_WORDS

_WINDOW_SECONDS = 0.02
_MAX_PROBE_INTERVAL = 128  # in windows


def _bind_c_api(name: str, result_type: type | None, *argument_types: type) -> Callable[..., int]:
    return ctypes.PYFUNCTYPE(result_type, *argument_types)((name, ctypes.pythonapi))


class ThreadPool:
    """Its threads run no Python. They use CPython's portable locks, which need no GIL. Callers hold the GIL."""

    def __init__(self) -> None:
        self._memory = (ctypes.c_uint64 * ((MAX_THREADS + 1) * SLOT_WORDS))()
        padding = -ctypes.addressof(self._memory) % (8 * SLOT_WORDS)
        self._slots = (ctypes.c_uint64 * SLOT_WORDS * MAX_THREADS).from_buffer(self._memory, padding)
        self._caller_slot, self.address = self._slots[0], ctypes.addressof(self._slots)
        self._library: Library | None = None
        self.get_limit: Callable[[], int] = lambda: 1
        self.reset()

    def reset(self) -> None:
        """Forget the threads, as the child of a fork must."""
        self._started_count = self._caller_slot[0] = 1

    def set_thread_count(self, count: int) -> None:
        """The next kernels run on ``count`` threads, the caller's included."""
        while self._started_count < count:
            self._start_thread(self._started_count)
            self._started_count += 1
        self._caller_slot[0] = count

    @contextlib.contextmanager
    def use_limit(self, get_limit: Callable[[], int]) -> Iterator[None]:
        """``get_limit`` is called before each run of a large graph, and returns the most threads for it."""
        previous, self.get_limit = self.get_limit, get_limit
        try:
            yield
        finally:
            self.get_limit = previous

    def _start_thread(self, index: int) -> None:
        pointer, slot = ctypes.c_void_p, self._slots[index]
        if self._library is None:
            self._library = Library(thread_code.emit_thread_loop())
            _bind_c_api("Py_IncRef", None, ctypes.py_object)(self)  # the threads outlive the interpreter's shutdown
        slot[thread_code.STATE] = thread_code.SlotState.IDLE
        slot[thread_code.LOCK] = lock = _bind_c_api("PyThread_allocate_lock", pointer)()
        _bind_c_api("PyThread_acquire_lock", ctypes.c_int, pointer, ctypes.c_int)(lock, 0)
        slot[thread_code.ACQUIRE_LOCK] = ctypes.cast(ctypes.pythonapi.PyThread_acquire_lock, pointer).value or 0
        slot[thread_code.RELEASE_LOCK] = ctypes.cast(ctypes.pythonapi.PyThread_release_lock, pointer).value or 0
        start = _bind_c_api("PyThread_start_new_thread", ctypes.c_ulong, pointer, pointer)
        start(self._library.get_address("serve_slot"), ctypes.addressof(slot))  # if it fails, the caller runs its parts


POOL = ThreadPool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=POOL.reset)


class ThreadSelector:
    """Runs a graph on the fastest number of threads, which it finds by timing half and twice that number.

    More threads are slower where other processes occupy the cores, since a kernel waits for its slowest thread.
    """

    def __init__(self, run: Callable[[], None], get_time: Callable[[], float] = time.perf_counter) -> None:
        self._run, self._get_time = run, get_time
        self.best_count = self._count = 2
        self._best_mean = self._seconds = 0.0
        self._run_count = self._window_limit = 0
        self._probe_interval = self._windows_until_probe = 1
        self._probes_upwards = False

    def run(self) -> None:
        limit = min(POOL.get_limit(), MAX_THREADS)
        POOL.set_thread_count(max(min(self._count, limit), 1))
        start_time = self._get_time()
        self._run()
        if limit > 1:
            self._seconds += self._get_time() - start_time
            self._run_count, self._window_limit = self._run_count + 1, max(self._window_limit, limit)
            if self._seconds >= _WINDOW_SECONDS and self._run_count > 1:
                self._end_window(self._seconds / self._run_count)
                self._seconds = self._run_count = self._window_limit = 0

    def _end_window(self, mean_seconds: float) -> None:
        """Probes become rarer while they are slower, and one follows at once if the best count slows down."""
        if self._count == self.best_count:
            self._windows_until_probe -= 1
            has_slowed = 0 < 2 * self._best_mean < mean_seconds
            if has_slowed or self._windows_until_probe <= 0:
                can_grow, can_shrink = self._count < self._window_limit, self._count > 1
                self._probes_upwards = not can_shrink or (can_grow and not (has_slowed or self._probes_upwards))
                self._count = 2 * self._count if self._probes_upwards else self._count // 2
            self._best_mean = mean_seconds
            return
        if mean_seconds < self._best_mean:
            self.best_count, self._best_mean, self._probe_interval = self._count, mean_seconds, 2
        else:
            self._probe_interval = min(2 * self._probe_interval, _MAX_PROBE_INTERVAL)
        self._count, self._windows_until_probe = self.best_count, self._probe_interval
