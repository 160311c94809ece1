"""Where a study lives: a SQLite file or a PostgreSQL server, through Optuna's own storage."""

import contextlib
import functools
import importlib.util
import re
import sqlite3
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import optuna
import sqlalchemy
from filelock import FileLock

from sb3_lab.errors import UserError

ERRORS = (sqlalchemy.exc.SQLAlchemyError, optuna.exceptions.StorageInternalError)
WAIT_SECONDS = 60
_LOCK_KEY = zlib.crc32(b"sb3_lab.tuning")
_FORMS = "postgresql://USER:PASSWORD@HOST/DATABASE, sqlite:///FILE or a file's path"


@dataclass(frozen=True)
class Database:
    """The passwords are kept apart from the URL and go straight to the driver, so nothing that logs ever has them."""

    url: str
    file: Path | None = None
    passwords: dict[str, Any] = field(default_factory=dict, repr=False)

    @classmethod
    def at(cls, location: str | Path) -> Database:
        text = str(location).strip()
        if isinstance(location, str) and not text.startswith("sqlite:///") and re.search(r"://|:.*@|password=", text):
            return cls._from_url(text)
        if text.removeprefix("sqlite:///") in ("", ":memory:"):
            raise UserError(f"--storage {text!r} cannot be shared between workers. Give {_FORMS}.")
        file = Path(text.removeprefix("sqlite:///")).expanduser()
        return cls(f"sqlite:///{file}", file)

    @classmethod
    def _from_url(cls, text: str) -> Database:
        url = _parse_url(text)
        if importlib.util.find_spec("psycopg") is None:
            raise UserError("PostgreSQL needs psycopg, which is not installed. Run: pip install 'sb3-lab[postgres]'")
        credentials = {"password": url.password} | {key: value for key, value in url.query.items() if "password" in key}
        bare = sqlalchemy.URL.create(
            "postgresql+psycopg", url.username, None, url.host, url.port, url.database, url.query
        )
        passwords = {key: value for key, value in credentials.items() if value}
        return cls(bare.difference_update_query(credentials).render_as_string(), None, passwords)

    def check_reachable(self) -> None:
        """A wrong address or password is an error at once. Later outages are waited out."""
        with self.lock():
            pass

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        if self.file:
            self.file.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(f"{self.file.resolve()}.lock", poll_interval=0.01):
                yield
            return
        connection = sqlalchemy.create_engine(
            self.url, poolclass=sqlalchemy.NullPool, **self.engine_arguments
        ).connect()
        try:
            # The server would otherwise wait hours for a machine that slept or lost power while holding the lock.
            connection.exec_driver_sql(f"SET LOCAL idle_in_transaction_session_timeout = '{WAIT_SECONDS}s'")
            connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_LOCK_KEY})")
            yield
        finally:
            connection.invalidate()  # hanging up frees the lock, and cannot fail where the server has gone
            connection.close()

    @contextlib.contextmanager
    def wrap_errors(self) -> Iterator[None]:
        try:
            yield
        except ERRORS as error:
            cause = get_cause(error)
            raise UserError(f"Cannot use {self.url}: {cause}. Check --storage; finished trials are kept.") from None

    @property
    def engine_url(self) -> str:
        # A path may hold ? or {, which a URL would misread, so `creator` opens the file.
        return "sqlite:///study.db" if self.file else self.url

    @property
    def engine_arguments(self) -> dict[str, Any]:
        if self.file:
            connect = functools.partial(sqlite3.connect, self.file, timeout=WAIT_SECONDS, check_same_thread=False)
            return {"creator": connect}
        # Without these, a connection that died while the laptop slept would be waited on for hours.
        limits = {"connect_timeout": 10, "keepalives_idle": 20, "keepalives_interval": 5, "tcp_user_timeout": 60_000}
        return {"connect_args": limits | self.passwords, "pool_pre_ping": True}


def get_cause(error: BaseException) -> str:
    """The driver's own words, on one line."""
    root = error.__cause__ or error
    return " ".join(str(getattr(root, "orig", root)).split())


def _parse_url(text: str) -> sqlalchemy.URL:
    """The errors repeat no part of the text: where it is malformed, any part may be the password."""
    with contextlib.suppress(ValueError, sqlalchemy.exc.ArgumentError):
        url = sqlalchemy.make_url(text)
        if (
            url.get_backend_name() in ("postgresql", "postgres")
            and text.count("@") <= 1
            and "/" not in (url.username or "")
        ):
            return url
    raise UserError(f"Cannot read the --storage URL. Write {_FORMS}, with any @ in a password as %40.")
