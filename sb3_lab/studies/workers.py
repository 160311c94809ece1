"""Pools of worker processes, on this machine or on a Dask cluster.

A worker that dies costs its own job alone, which is why these are not the usual executors.
"""

import contextlib
import functools
import gc
import queue
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextvars import ContextVar
from multiprocessing.connection import wait
from typing import Any, NoReturn, Self

import psutil

from sb3_lab.common.utils.cores import get_core_budget
from sb3_lab.common.utils.processes import STOP_TIMEOUT, WorkerProcess, free_finished_runs, pickle_job, report_to_parent
from sb3_lab.config.settings import Config
from sb3_lab.errors import UserError
from sb3_lab.runs.cluster.remote import Cluster, ClusterWorkerLostError, RemoteProcess
from sb3_lab.runs.fingerprint.user_code import UserCode
from sb3_lab.runs.training.signals import Stopped

RESTARTS_PER_WORKER = 3
_remote_process: ContextVar[RemoteProcess | None] = ContextVar("remote_process", default=None)


def raise_stopped(number: int, frame: object) -> NoReturn:
    raise Stopped(number)


def build_agent(config: Config) -> Any:
    """Build an agent only to check its settings. Its environment is closed."""
    from sb3_lab.runs.factory.building import build, check_masks  # a process that directs workers never needs torch

    check_masks(config)
    agent = build(config, seed=0)
    agent.get_env().close()
    return agent


def open_pool(
    count: int | None, codes: Collection[UserCode], cluster: Any = None, max_count: int = sys.maxsize
) -> WorkerPool:
    """By default there is a worker for each thread of ``cluster``, or else for each physical core."""
    if cluster is None:  # A second process on a physical core costs more memory than it saves time.
        count = count or min(psutil.cpu_count(logical=False) or sys.maxsize, get_core_budget())
        preparations = [step for code in codes for step in code.worker_preparations]
        return WorkerPool(min(count, max_count), any(code.needs_fresh_process for code in codes), preparations)
    with contextlib.ExitStack() as on_failure:
        connected = on_failure.enter_context(contextlib.closing(Cluster(cluster, codes)))
        pool = ClusterPool(min(count or connected.wait_for_workers(), max_count), connected)
        on_failure.pop_all()
    return pool


def run_on_worker[T](job: Callable[..., T], listener: Callable[[Any], None] | None = None) -> T:
    """Return ``job()`` or ``job(listener)``. In a `ClusterPool`, ``job`` runs remotely and ``listener`` here."""
    if (process := _remote_process.get()) is None:
        return job(listener) if listener else job()
    return process.call(functools.partial(job, report_to_parent), listener) if listener else process.call(job)


class WorkerPool:
    """Runs jobs on ``count`` processes. A single worker is this process itself, unless it must be a ``fresh`` one.

    :param preparations: Another process runs these before each job.
    """

    def __init__(self, count: int, fresh: bool = False, preparations: Sequence[Callable[[], object]] = ()) -> None:
        self.count, self.in_process, self.preparations = count, count == 1 and not fresh, preparations
        self.processes: dict[Any, WorkerProcess] = {}  # by connection
        self.restarts_left = RESTARTS_PER_WORKER * count

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        gc.unfreeze()  # or what a notebook holds now could never be freed

    def stop(self) -> None:
        """Interrupt every job, and give it a moment to save its state."""
        for connection, process in self.processes.items():
            process.interrupt()
            connection.close()
        deadline = time.monotonic() + STOP_TIMEOUT
        while self.processes:
            self.processes.popitem()[1].close(max(deadline - time.monotonic(), 0))

    def run[T](self, jobs: Iterable[Callable[[], T]], needs_local_files: bool = False) -> list[T]:
        """Return the jobs' results, in the order in which they finished. The first error in any is raised here.

        :param needs_local_files: The jobs stay on this machine, and pass their computation to `run_on_worker`.
        """
        return list(self.as_completed(jobs, needs_local_files))

    def as_completed[T](self, jobs: Iterable[Callable[[], T]], needs_local_files: bool = False) -> Iterator[T]:
        if not self.in_process:
            yield from self._distribute(deque(jobs))
            return
        for job in jobs:
            yield job()
            free_finished_runs()

    def _distribute[T](self, waiting: deque[Callable[[], T]]) -> Iterator[T]:
        busy: dict[Any, Callable[[], T]] = {}
        connection: Any
        while waiting or busy:
            while waiting and len(busy) < self.count:
                message = pickle_job([*self.preparations, job := waiting.popleft()])
                connection = next((idle for idle in self.processes if idle not in busy), None) or self._spawn()
                busy[connection] = job
                with contextlib.suppress(OSError):  # a dead worker is noticed below
                    connection.send_bytes(message)
            for connection in wait(busy):
                job = busy.pop(connection)
                try:
                    kind, value = connection.recv()
                except EOFError, OSError:
                    self._count_death(f"with exit code {self.processes.pop(connection).close()}")
                    waiting.appendleft(job)
                    continue
                if kind == "error":
                    raise value
                yield value

    def _count_death(self, description: str) -> None:
        self.restarts_left -= 1
        if self.restarts_left < 0:
            raise UserError(
                f"Workers keep dying (the last {description}). If memory ran out, lower --workers"
                " or buffer_size; --workers 1 on this machine shows a crash directly."
            )

    def _spawn(self) -> Any:
        process = WorkerProcess(max(get_core_budget() // self.count, 1))
        self.processes[process.connection] = process
        return process.connection


class ClusterPool(WorkerPool):
    """Each of ``count`` threads owns one remote process, and takes jobs only while that is running."""

    def __init__(self, count: int, cluster: Cluster) -> None:
        super().__init__(count)
        self._cluster = cluster
        self._jobs: queue.SimpleQueue[Callable[[], Any] | None] = queue.SimpleQueue()
        self._outcomes: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()
        self._threads = [threading.Thread(target=self._serve_jobs, daemon=True) for _ in range(count)]
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        self._cluster.interrupt()
        for _ in self._threads:
            self._jobs.put(None)
        deadline = time.monotonic() + STOP_TIMEOUT
        while self._threads:
            self._threads.pop().join(max(deadline - time.monotonic(), 0))
        self._cluster.close()

    def as_completed[T](self, jobs: Iterable[Callable[[], T]], needs_local_files: bool = False) -> Iterator[T]:
        submitted = [job if needs_local_files else functools.partial(run_on_worker, job) for job in jobs]
        for job in submitted:
            self._jobs.put(job)
        for _ in submitted:
            result, error = self._outcomes.get()
            if error:
                raise error
            yield result

    def _serve_jobs(self) -> None:
        try:
            while True:
                try:
                    with contextlib.closing(RemoteProcess(self._cluster)) as process, _remote_process.set(process):
                        while (job := self._jobs.get()) and not self._cluster.interrupted.done():
                            self._run_job(job)
                        return
                except ClusterWorkerLostError as error:
                    self._count_death(str(error))
        except BaseException as error:
            self._outcomes.put((None, error))

    def _run_job(self, job: Callable[[], Any]) -> None:
        try:
            self._outcomes.put((job(), None))
        except ClusterWorkerLostError:
            self._jobs.put(job)
            raise
