"""Atomic file writes: a crash or a full disk leaves the previous contents."""

import io
import os
import secrets
import sys
import time
from collections.abc import Buffer, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

_TEMPORARY_PREFIX = ".unfinished-"
_RETRY_DELAYS = (0.01, 0.03, 0.1, 0.3)  # seconds
_WRITEBACK_BYTES = 2**19


class _WritebackFile(io.FileIO):
    """Starts the disk's writeback after each large write, so that it overlaps the checksum and copy of the next."""

    def write(self, data: Buffer, /) -> int:
        count = super().write(data)
        if sys.platform == "linux" and count >= _WRITEBACK_BYTES:  # dirty pages are queued, and stay in the cache
            os.posix_fadvise(self.fileno(), self.tell() - count, count, os.POSIX_FADV_DONTNEED)
        return count


@contextmanager
def atomic_path(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path with the same suffix. On exit, its file is synced to disk and renamed to ``path``."""
    target = Path(path).resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = target.with_name(f"{_TEMPORARY_PREFIX}{secrets.token_hex(8)}{target.suffix}")
    try:
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        _replace(temporary_path, target)
    finally:
        temporary_path.unlink(missing_ok=True)


def _replace(temporary_path: Path, target: Path) -> None:
    """Retry, since on Windows the rename fails while a process such as a virus scanner has either file open."""
    for delay in _RETRY_DELAYS:
        with suppress(PermissionError):
            temporary_path.replace(target)
            return
        time.sleep(delay)
    temporary_path.replace(target)


@contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """As ``atomic_path``, but yield an open binary file."""
    with atomic_path(path) as temporary_path, io.BufferedWriter(_WritebackFile(temporary_path, "xb")) as file:
        yield file


def write_text(path: str | os.PathLike[str], text: str) -> None:
    """Replace ``path`` with ``text`` in UTF-8, atomically."""
    with atomic_write(path) as file:
        file.write(text.encode())


def remove_unfinished(directory: Path) -> None:
    """Delete the temporary files that killed writers left in ``directory``. No writer may be running there."""
    for temporary_path in directory.glob(f"{_TEMPORARY_PREFIX}*"):
        temporary_path.unlink(missing_ok=True)
