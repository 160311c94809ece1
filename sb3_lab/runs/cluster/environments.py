"""Stepping a run's environment instances on a cluster."""

import pickle
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from typing import Any

from sb3_lab.common.envs.channels import RequestHandler, WorkerSource, remote_workers
from sb3_lab.common.utils.processes import report_to_parent
from sb3_lab.config.settings import Config
from sb3_lab.runs.cluster.remote import Cluster, ClusterWorkerLostError, RemoteProcess
from sb3_lab.runs.fingerprint.user_code import UserCode


@contextmanager
def use_cluster(target: Any, config: Config) -> Iterator[None]:
    """Inside this block, vector environments take their workers from ``target``, unless that is None."""
    if target is None:
        yield
        return
    idle: list[RemoteProcess] = []  # each evaluation may reopen its instances, and a new process imports torch
    with closing(Cluster(target, [UserCode(config.pinned().changed(dataset=None))])) as cluster:
        try:
            with remote_workers.set(WorkerSource(lambda: _RemoteChannel(cluster, idle), cluster.wait_for_workers())):
                yield
        finally:
            cluster.interrupt()
            for process in idle:
                process.close()


class _RemoteChannel:
    """Requests run in a thread, so that the processes of all channels start in parallel."""

    def __init__(self, cluster: Cluster, idle: list[RemoteProcess]) -> None:
        self._cluster, self._idle, self._executor = cluster, idle, ThreadPoolExecutor(1)
        self._process = self._executor.submit(self._open_process, idle.pop() if idle else None)
        self._reply: Future[Any] = self._process

    def send(self, request: bytes) -> None:
        self._reply = self._executor.submit(self._exchange, request)

    def receive(self) -> bytes:
        return self._reply.result()

    def is_busy(self) -> bool:
        return not self._reply.done()

    def close(self) -> None:
        self._executor.shutdown(wait=False)
        if not self.is_busy() and not self._reply.exception():
            with suppress(ClusterWorkerLostError, ConnectionError):
                self._exchange(None)  # which closes the instances
                return self._idle.append(self._process.result())
        self._process.add_done_callback(lambda opened: None if opened.exception() else opened.result().close())

    def _open_process(self, idle: RemoteProcess | None) -> RemoteProcess:
        if idle:
            with suppress(ClusterWorkerLostError):
                return _start_serving(idle)
            idle.close()
        return _start_serving(RemoteProcess(self._cluster, reserves_thread=False))

    def _exchange(self, request: bytes | None) -> bytes:
        return self._process.result().exchange(pickle.dumps(request))[1]


def _start_serving(process: RemoteProcess) -> RemoteProcess:
    process.exchange(pickle.dumps([_serve_requests]))
    return process


def _serve_requests() -> None:
    with closing(RequestHandler()) as handler:
        reply = b""
        while True:
            reply = handler.handle(report_to_parent(reply))
