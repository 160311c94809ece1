"""An open database that waits out an outage, so that a restart of the server only delays a study."""

import contextlib
import functools
import sqlite3
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import optuna
import sqlalchemy
from optuna.storages import RDBStorage

from sb3_lab.studies.tuning.database import ERRORS, Database, get_cause

RETRY_SECONDS = 1.0
MAX_RETRIES = 3600
_QUIET_RETRIES = 3
# The last comes where Optuna itself tries again on the lost connection.
_OUTAGES = (sqlalchemy.exc.OperationalError, sqlalchemy.exc.InterfaceError, sqlalchemy.exc.PendingRollbackError)


class StudyStorage:
    """Optuna's storage, with each call repeated until it gets through.

    Only the thread that opened it waits. The others work in rounds, and simply try again in their next.
    """

    def __init__(self, database: Database) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        warnings.filterwarnings("ignore", category=optuna.exceptions.ExperimentalWarning)
        self.database = database
        self._waiting_thread: int | None = threading.get_ident()
        with self.locked():  # creating the tables from two processes races
            self.direct = self._retry_call(RDBStorage, database.engine_url, database.engine_arguments)
        self._cached = optuna.storages.get_storage(self.direct)

    def __getattr__(self, method: str) -> Any:
        if method.startswith("_"):
            raise AttributeError(method)
        return functools.partial(self._retry_call, getattr(self._cached, method))

    def stop_waiting(self) -> None:
        """From now on an outage is an error. For a command that is ending anyway."""
        self._waiting_thread = None

    def close(self) -> None:
        self.direct.remove_session()
        self.direct.engine.dispose()

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Exclude every other worker on every machine. The lock is freed however its holder ends."""
        with contextlib.ExitStack() as held:
            self._retry_call(lambda: held.enter_context(self.database.lock()))
            yield

    def _retry_call[T](self, call: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        for retries in range(MAX_RETRIES):
            try:
                return call(*args, **kwargs)
            except ERRORS as error:
                if threading.get_ident() != self._waiting_thread or not _is_transient(error):
                    raise
                if retries == _QUIET_RETRIES:
                    print(f"Waiting for {self.database.url}: {get_cause(error)}", file=sys.stderr, flush=True)
            time.sleep(RETRY_SECONDS)
        return call(*args, **kwargs)


def _is_transient(error: BaseException) -> bool:
    """A lost connection or a busy file may, unlike a full disk or a damaged file."""
    failure = error.__cause__ if isinstance(error, optuna.exceptions.StorageInternalError) else error
    if isinstance(cause := getattr(failure, "orig", None), sqlite3.Error):
        return "locked" in str(cause)
    return isinstance(failure, _OUTAGES) or getattr(failure, "connection_invalidated", False)
