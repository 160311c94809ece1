"""Calling functions on an object that lives in a worker. A `Channel` carries the bytes, so a worker may be anywhere."""

import gc
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from multiprocessing import connection, forkserver, heap, util
from typing import Any, NamedTuple, Protocol

import cloudpickle

from sb3_lab.common.utils.processes import THREAD_VARIABLES, kill_processes, list_descendants, prepare_spawn
from sb3_lab.errors import UserError, is_user_code_error

# The wrappers around an instance import torch through SB3. A fork server pays for that once, for all workers.
START_METHOD = "forkserver" if sys.platform == "linux" else "spawn"
_PRELOADED_MODULES = ("sb3_lab.runs.evaluation.reference", "gymnasium.envs.mujoco")
SHARED_BYTES = 16 * 2**20  # pages are allocated on first use; a longer reply goes through the pipe
CLOSE_TIMEOUT, ORPHAN_TIMEOUT = 10.0, 2.0  # seconds for an environment's `close`


class Channel(Protocol):
    """A connection to one `RequestHandler`, with at most one request outstanding."""

    def send(self, request: bytes) -> None: ...

    def receive(self) -> bytes:
        """Block until the reply arrives. Raise ``EOFError`` or ``OSError`` if the worker is lost."""

    def is_busy(self) -> bool: ...

    def close(self) -> None: ...


class WorkerSource(NamedTuple):
    open_channel: Callable[[], Channel]
    worker_count: int


remote_workers: ContextVar[WorkerSource | None] = ContextVar("remote_workers", default=None)  # None: local processes


class RequestHandler:
    """The first request creates the target. Each later one is a function to call with the target."""

    target: Any = None

    def handle(self, request: bytes) -> bytes:
        try:
            function, args = pickle.loads(request)
            if self.target is not None:
                return _pickle_reply((function(self.target, *args), None))
            self.target = function(*args)
            return pickle.dumps((None, None))
        except Exception as error:
            details = traceback.format_exc()
            with suppress(Exception):  # not every exception can be unpickled
                vars(error)["arose_in_user_code"] = is_user_code_error(error)
                if not isinstance(error, UserError):
                    error.add_note(f"In a worker process:\n{details}")
                pickle.loads(reply := cloudpickle.dumps((None, error)))
                return reply
            return pickle.dumps((None, RuntimeError(f"In a worker process:\n{details}")))

    def close(self) -> None:
        if self.target is not None:
            self.target.close()


def _pickle_reply(reply: Any) -> bytes:
    with suppress(pickle.PicklingError):  # raised for a class of the user's script, which came here by value
        return pickle.dumps(reply)
    return cloudpickle.dumps(reply)


class Worker:
    """The caller's end of a channel. A reply that nobody fetched, as after Ctrl-C, is discarded by the next request."""

    def __init__(self) -> None:
        source = remote_workers.get()
        self._open_channel = source.open_channel if source else ProcessChannel
        self.channel: Channel | None = None
        self._is_pending = False

    def start(self, create: Callable[..., Any], *args: Any) -> None:
        request = cloudpickle.dumps((create, args))
        self.close()
        self.channel = self._open_channel()
        self._send(request)

    def submit(self, function: Callable[..., Any], *args: Any) -> None:
        self._send(cloudpickle.dumps((function, args)))

    def fetch(self) -> tuple[Any, Exception | None]:
        """The result and the exception of the latest request."""
        try:
            assert self.channel
            reply = self.channel.receive()
        except (EOFError, OSError) as error:
            self.close()
            return None, WorkerLostError(str(error))
        self._is_pending = False
        return pickle.loads(reply)

    def close(self) -> None:
        channel, self.channel, self._is_pending = self.channel, None, False
        if channel:
            channel.close()

    def _send(self, request: bytes) -> None:
        assert self.channel
        with suppress(EOFError, OSError):  # `fetch` reports a lost worker
            if self._is_pending:
                self.channel.receive()
            self._is_pending = True
            self.channel.send(request)


class WorkerLostError(ChildProcessError):
    pass


def close_workers(workers: Sequence[Worker]) -> None:
    with ThreadPoolExecutor(len(workers) or 1) as executor:
        list(executor.map(Worker.close, workers))


class ProcessChannel:
    """A process on this machine. Replies come through shared memory, whose first byte is 1 while the worker is busy."""

    def __init__(self) -> None:
        context: Any = multiprocessing.get_context(START_METHOD)
        self._pipe, child_end = context.Pipe()
        self._memory = heap.Arena(SHARED_BYTES)  # it has no name, so it is freed with its last mapping
        self._process = context.Process(target=_serve_requests, args=(child_end, self._memory, dict(os.environ)))
        start_fork_server()
        with child_end, prepare_spawn(), _use_single_threads():
            self._process.start()
        self.pid: int = self._process.pid
        self._finalize = util.Finalize(self, _stop_process, (self._process, self._pipe), exitpriority=10)

    def send(self, request: bytes) -> None:
        self._memory.buffer[0] = 1
        self._pipe.send_bytes(request)

    def receive(self) -> bytes:
        # A child of the environment may keep the pipe open after the worker has died.
        if self.is_busy() and self._pipe not in connection.wait([self._pipe, self._process.sentinel]):
            raise EOFError
        message = self._pipe.recv_bytes()
        return self._memory.buffer[1 : 1 + int(message)] if message.isdigit() else message

    def is_busy(self) -> bool:
        return self._memory.buffer[0] == 1

    def close(self) -> None:
        self._finalize()


def start_fork_server() -> None:
    """Returns at once, while the server imports the libraries."""
    if START_METHOD == "forkserver":
        uses_mujoco = "mujoco" in sys.modules
        forkserver.set_forkserver_preload(list(_PRELOADED_MODULES[: 1 + uses_mujoco]))
        with _use_single_threads():
            forkserver.ensure_running()


@contextmanager
def _use_single_threads() -> Iterator[None]:
    """For the processes that start inside this block, unless the user has set a thread count."""
    names = [name for name in THREAD_VARIABLES if name not in os.environ]
    os.environ.update(dict.fromkeys(names, "1"))
    try:
        yield
    finally:
        for name in names:
            del os.environ[name]


def _stop_process(process: Any, pipe: connection.Connection) -> None:
    pipe.close()
    process.join(CLOSE_TIMEOUT)
    if process.is_alive():
        kill_processes(list_descendants(process.pid))
        process.kill()
        process.join()


def _serve_requests(pipe: connection.Connection, memory: heap.Arena, variables: dict[str, str]) -> None:
    # A terminal or a job scheduler signals the whole process group, and the checkpoint needs the workers' state.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: None)  # SIG_IGN would pass to a solver that the environment terminates
    os.environ.update(variables)  # the fork server's may be outdated
    threading.Thread(target=_watch_parent, daemon=True).start()
    gc.freeze()  # a collection would copy the pages that all workers share
    handler = RequestHandler()
    try:
        with suppress(EOFError, OSError):
            while True:
                reply = handler.handle(pipe.recv_bytes())
                if len(reply) < SHARED_BYTES:
                    memory.buffer[1 : 1 + len(reply)], reply = reply, b"%d" % len(reply)
                memory.buffer[0] = 0
                pipe.send_bytes(reply)
    finally:
        with suppress(Exception):
            handler.close()
            sys.stdout.flush()
        _exit_with_descendants()


def _watch_parent() -> None:
    """For a worker that is inside a step when its parent is killed."""
    parent: Any = multiprocessing.parent_process()
    parent.join()
    time.sleep(ORPHAN_TIMEOUT)
    _exit_with_descendants()


def _exit_with_descendants() -> None:
    kill_processes(list_descendants(os.getpid()))
    os._exit(0)  # tearing torch down takes most of a second
