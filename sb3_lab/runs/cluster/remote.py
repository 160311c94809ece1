"""Worker processes on a Dask cluster.

Dask runs tasks in threads, while training needs the global random state and the signal handlers of a process. So a
task only reserves a thread and hosts a `WorkerProcess`, until it is cancelled. The scheduler forwards all messages.
"""

import asyncio
import contextlib
import functools
import importlib.util
import pickle
import tempfile
import time
import uuid
from collections.abc import Callable, Collection, Iterator
from concurrent import futures
from typing import Any

from sb3_lab.common.utils.processes import WorkerProcess, pickle_job
from sb3_lab.errors import UserError
from sb3_lab.runs.cluster.workspace import Workspace
from sb3_lab.runs.directory.record import get_versions
from sb3_lab.runs.fingerprint.user_code import UserCode

POLL_SECONDS = 1.0
_CANCELLATION_POLL_SECONDS = 0.1
_TOPIC = "sb3_lab"
_starting: dict[str, futures.Future[Any]] = {}  # by task key


class ClusterWorkerLostError(EOFError):
    """A remote process or its Dask worker died."""


class Cluster:
    """``target`` is a ``distributed.Client`` or a scheduler's address. Each process gets the files of ``codes``."""

    def __init__(self, target: Any, codes: Collection[UserCode]) -> None:
        if importlib.util.find_spec("distributed") is None:
            raise UserError("--cluster needs distributed, which is not installed. Run: pip install 'sb3-lab[cluster]'")
        import dask
        import distributed

        self.workspace, self.installers = Workspace(codes), [code.install_definitions for code in codes]
        self.timeout = dask.utils.parse_timedelta(dask.config.get("distributed.comm.timeouts.connect"))
        self.interrupted: futures.Future[None] = futures.Future()
        self._owns_client = isinstance(target, str) and bool(target.strip())
        if self._owns_client:
            try:
                target = distributed.Client(target, set_as_default=False)
            except (OSError, ValueError) as error:
                raise UserError(f"Cannot reach a Dask scheduler at cluster={target!r}: {error}") from None
        if not isinstance(target, distributed.Client) or target.asynchronous or target.status != "running":
            raise UserError(f"cluster takes an address or an open, synchronous distributed.Client, not {target!r}.")
        self.client: Any = target
        self.address = self.client.scheduler.address
        self.client.subscribe_topic(_TOPIC, _handle_start_event)

    def get_threads_by_worker(self) -> dict[str, int]:
        with contextlib.suppress(OSError, AttributeError):  # the client's scheduler is None while it reconnects
            return self.client.nthreads()
        raise ConnectionError(f"Lost the Dask scheduler at {self.address}. Finished results are kept.")

    def wait_for_workers(self) -> int:
        """Return the cluster's thread count, once it has a worker."""
        deadline = time.monotonic() + self.timeout
        while not (threads := self.get_threads_by_worker()):
            if time.monotonic() > deadline:
                raise UserError(
                    f"The cluster at {self.address} has had no workers for {self.timeout:g} s."
                    f" Start some with `dask worker {self.address}`."
                )
            self.wait_for(futures.Future())
        return sum(threads.values())

    def wait_for(self, future: futures.Future[Any]) -> bool:
        """Return whether ``future`` is done after at most `POLL_SECONDS`."""
        futures.wait([future, self.interrupted], POLL_SECONDS, futures.FIRST_COMPLETED)
        if self.interrupted.done() and not future.done():
            raise KeyboardInterrupt
        return future.done()

    def interrupt(self) -> None:
        """Raise KeyboardInterrupt in every thread that waits for a remote process."""
        if not self.interrupted.done():
            self.interrupted.set_result(None)

    def close(self) -> None:
        if self._owns_client:
            self.client.close()


class RemoteProcess:
    """The constructor blocks until a worker has a free thread, which other tasks may use unless ``reserves_thread``."""

    def __init__(self, cluster: Cluster, reserves_thread: bool = True) -> None:
        self._cluster, key = cluster, f"sb3_lab-{uuid.uuid4().hex}"
        started = _starting[key] = futures.Future[Any]()
        self._task = cluster.client.submit(_host_process, _get_required_versions(), reserves_thread, key=key)
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.close)
            while not cluster.wait_for(started):
                cluster.wait_for_workers()
                if self._task.status == "error":
                    raise UserError(
                        f"The cluster at {cluster.address} cannot run sb3_lab: {self._task.exception()}"
                        " Install the same packages for the client, the scheduler and the workers."
                    )
            self.worker, self._operation, root = started.result()
            self.call(functools.partial(cluster.workspace.install, root))
            for install_definitions in cluster.installers:
                self.call(install_definitions)
            on_failure.pop_all()

    def call[T](self, job: Callable[[], T], listener: Callable[[Any], None] = lambda _: None) -> T:
        """``listener`` gets each value of ``report_to_parent``. An exception in it aborts the job."""
        kind, value = self.exchange(pickle_job([job]))
        while kind == "report":
            try:
                listener(value)
            except Exception:
                self.exchange(pickle.dumps(False))
                raise
            kind, value = self.exchange(pickle.dumps(True))
        if kind == "result":
            return value
        if isinstance(value, UserError | OSError):
            hint = " To upload a file, give its relative path in env_kwargs." * isinstance(value, FileNotFoundError)
            raise UserError(f"On the worker {self.worker}: {str(value).rstrip('.')}.{hint}")
        raise value

    def close(self) -> None:
        _starting.pop(self._task.key, None)
        self._task.release()  # which cancels it

    def exchange(self, message: bytes) -> tuple[str, Any]:
        """Send ``message`` to the process, and return its next one."""
        cluster = self._cluster

        async def request() -> bytes:
            return await cluster.client.scheduler.proxy(
                msg={"op": self._operation, "message": message}, worker=self.worker
            )

        reply = asyncio.run_coroutine_threadsafe(request(), cluster.client.loop.asyncio_loop)
        while not cluster.wait_for(reply) and self.worker in cluster.get_threads_by_worker():
            pass
        if reply.cancel() or reply.exception() or not reply.result():
            raise ClusterWorkerLostError(f"on {self.worker}")
        return pickle.loads(reply.result())


def _handle_start_event(event: Any) -> None:
    """Dask runs a lost worker's task again, but only the first start counts."""
    _, (key, *location) = event
    if started := _starting.pop(key, None):
        started.set_result(location)


def _get_required_versions() -> dict[str, str]:
    """A build's suffix, as in ``+cpu``, and Python's patch number may differ."""
    versions = {name: version.partition("+")[0] for name, version in get_versions().items() if name != "platform"}
    return versions | {"python": versions["python"].rpartition(".")[0]}


def _host_process(client_versions: dict[str, str], reserves_thread: bool) -> None:
    import distributed

    worker, versions, operation = distributed.get_worker(), _get_required_versions(), uuid.uuid4().hex
    for name, expected in sorted(client_versions.items() - versions.items()):
        raise UserError(f"{worker.address} has {name} {versions.get(name)}, but the client has {expected}.")
    task = worker.state.tasks[worker.get_current_task()]
    if not reserves_thread:
        distributed.secede()
    with tempfile.TemporaryDirectory(dir=worker.local_directory) as root, _serve_process(worker, operation):
        worker.log_event(_TOPIC, [task.key, worker.address, operation, root])
        while task.state in ("executing", "long-running") and worker.status.name not in ("closing", "closed"):
            time.sleep(_CANCELLATION_POLL_SECONDS)


@contextlib.contextmanager
def _serve_process(worker: Any, operation: str) -> Iterator[None]:
    process, executor = WorkerProcess(core_count=1), futures.ThreadPoolExecutor(1)

    def exchange_message(message: bytes) -> bytes:
        with contextlib.suppress(EOFError, OSError):
            process.connection.send_bytes(message)
            return process.connection.recv_bytes()
        return b""

    async def handle_request(message: bytes) -> bytes:
        return await asyncio.wrap_future(executor.submit(exchange_message, message))

    worker.handlers[operation] = handle_request
    try:
        yield
    finally:
        del worker.handlers[operation]
        process.interrupt()
        process.close()
        executor.shutdown()
