"""The disk cache of object code."""

import contextlib
import hashlib
import os
from collections.abc import Callable
from pathlib import Path

import platformdirs

from sb3_lab.storage.atomic import atomic_write

_DIGEST_SIZE = hashlib.sha256().digest_size


def get_cache_directory() -> Path:
    return Path(os.environ.get("SB3_LAB_CACHE") or platformdirs.user_cache_path("sb3_lab")) / "compiled"


def load_or_build(key: str, build: Callable[[], bytes]) -> bytes:
    """The cached result of ``build``. An unreadable or unwritable cache directory only costs a rebuild."""
    path = get_cache_directory() / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.o"
    with contextlib.suppress(OSError):
        content = path.read_bytes()
        digest, code = content[:_DIGEST_SIZE], content[_DIGEST_SIZE:]
        if digest == hashlib.sha256(code).digest():  # corrupt code would crash the process
            return code
    code = build()
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as file:
            file.write(hashlib.sha256(code).digest() + code)
    return code
