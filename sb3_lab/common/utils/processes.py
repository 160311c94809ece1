"""A process that runs jobs, stays alive between them and never outlives its parent.

Jobs are serialized by cloudpickle and the process never imports ``__main__``, so a job may hold classes from a
notebook or from a script with no guard.
"""

import contextlib
import gc
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import traceback
import types
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import cloudpickle
import psutil
from tqdm import tqdm

from sb3_lab.common.utils.cores import set_core_budget
from sb3_lab.errors import DivergenceError, UserError

STOP_TIMEOUT = 5
THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMBA_NUM_THREADS")
_SPAWN_LOCK = threading.Lock()
_parent_connection: ContextVar[Any] = ContextVar("parent_connection")


class WorkerProcess:
    """``connection`` takes the bytes of `pickle_job`, and answers with ``(kind, value)``.

    The kind is "result", "error", or "report" for a call of `report_to_parent`.
    """

    def __init__(self, core_count: int) -> None:
        context = multiprocessing.get_context("spawn")
        (self.connection, child_end), (listening, self._stop_pipe) = context.Pipe(), context.Pipe(duplex=False)
        self.process = context.Process(target=_serve_jobs, args=(child_end, listening, core_count))
        self._descendants: list[psutil.Process] = []
        with child_end, listening, prepare_spawn():
            self.process.start()

    def interrupt(self) -> None:
        """Raise KeyboardInterrupt in the running job, after which the process exits."""
        self._descendants = list_descendants(self.process.pid)
        with contextlib.suppress(OSError):
            self._stop_pipe.send(None)

    def close(self, timeout: float = STOP_TIMEOUT) -> int | None:
        """Kill the process unless it exits within ``timeout`` seconds, and return its exit code."""
        self.process.join(timeout)
        self.process.kill()
        self.process.join()
        self.connection.close()
        self._stop_pipe.close()
        kill_processes(self._descendants)
        return self.process.exitcode


def pickle_job(steps: Sequence[Callable[[], object]]) -> bytes:
    """The job's result is that of its last step."""
    try:
        return cloudpickle.dumps(steps)
    except (pickle.PicklingError, TypeError, ValueError, RuntimeError) as error:
        raise UserError(
            f"Your classes or functions refer to something that cannot be sent to a worker ({error})."
            " Create it inside them, or use one worker."
        ) from error


def report_to_parent(value: object) -> Any:
    """Call it inside a job. It returns the parent's reply; a false one aborts the job."""
    connection = _parent_connection.get()
    connection.send(("report", value))
    if not (reply := connection.recv()):
        raise InterruptedError("The parent process aborted the job.")
    return reply


def free_finished_runs() -> None:
    """An agent refers to itself, so its buffer would wait for one of Python's rare full collections."""
    gc.collect()
    gc.freeze()  # so that the next one need not look at the libraries again


@contextlib.contextmanager
def prepare_spawn() -> Iterator[None]:
    """multiprocessing would run the user's script again, and refuses children to a daemon such as a Dask worker."""
    with _SPAWN_LOCK:
        parent, main = multiprocessing.current_process(), sys.modules["__main__"]
        is_daemon, parent.daemon, sys.modules["__main__"] = parent.daemon, False, types.ModuleType("__main__")
        try:
            yield
        finally:
            parent.daemon, sys.modules["__main__"] = is_daemon, main


def _serve_jobs(connection: Any, stop_pipe: Any, core_count: int) -> None:
    set_core_budget(core_count)
    _parent_connection.set(connection)
    os.environ.update(dict.fromkeys(THREAD_VARIABLES, "1"))  # read when a job first imports torch or numba
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent passes Ctrl-C on
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))  # between jobs: a finaliser would print an exception
    tqdm.set_lock(threading.RLock())  # its own is a semaphore, which the quick exit below would leak
    try:
        threading.Thread(target=_watch_parent, args=(stop_pipe,), daemon=True).start()
        while True:
            connection.send(_run_job(connection.recv_bytes()))
            free_finished_runs()
    finally:
        os._exit(0)  # tearing torch down takes most of a second


def _run_job(message: bytes) -> tuple[str, Any]:
    idle_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return "result", [step() for step in pickle.loads(message)][-1]
    except (UserError, DivergenceError, OSError) as error:
        return "error", error
    except Exception:
        return "error", RuntimeError(f"A worker met a bug.\n\n{traceback.format_exc()}")
    finally:
        signal.signal(signal.SIGTERM, idle_handler)
        sys.stdout.flush()


def _watch_parent(stop_pipe: Any) -> None:
    """A message asks this worker to stop, and the pipe's end means that the parent is gone."""
    with contextlib.suppress(EOFError, OSError):
        stop_pipe.recv()
        _interrupt_main_thread()
        stop_pipe.recv()
    kill_processes(list_descendants(os.getpid()))
    os._exit(1)


def _interrupt_main_thread() -> None:
    """From inside the process, because on Windows a signal from outside kills at once."""
    if sys.platform == "win32":
        signal.raise_signal(signal.SIGTERM)
    else:
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)  # this also ends a wait


def list_descendants(pid: int | None) -> list[psutil.Process]:
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).children(recursive=True)
    return []


def kill_processes(processes: list[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
