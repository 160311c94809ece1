"""Digests of the files and directories that a config names, such as a CSV file in ``env_kwargs``."""

import contextlib
import functools
import glob
import hashlib
import json
import os
import re
import stat
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from sb3_lab.errors import is_library_module
from sb3_lab.storage.atomic import write_text

CACHE_FILE = "file_digests.json"
_TIMESTAMP_RESOLUTION = 2.0  # seconds, on FAT: a more recent file could change again and keep its signature
_NOT_DATA = re.compile(r"^\.|\.pyc?$")  # hidden files, and modules, whose own digests ignore comments

type Signature = tuple[int, int, int]  # size, mtime and ctime, which on Windows is the time of creation
# By absolute path. The digest is None for a file that training wrote, which is output until something else edits it.
_CACHE = TypeAdapter(dict[str, tuple[Signature, str | None]])


class DataFiles:
    """``digests`` has an entry for each value in ``settings`` that is the path or glob pattern of existing files."""

    def __init__(self, settings: Any, log_folder: Path) -> None:
        self._patterns, self._log_folder = sorted(set(_find_patterns(settings))), log_folder.resolve()
        self.digests: dict[str, str] = {}
        self.file_digests: dict[Path, str] = {}
        self.modified_at: dict[str, float] = {}
        self._signatures: dict[str, Signature] = {}
        self._entries: dict[str, tuple[Signature, str | None]] = {}
        cache = self._read_cache()
        for pattern in self._patterns:
            contents = []
            for path, signature in self._list_files(pattern):
                if digest := self._get_digest(str(path.absolute()), signature, cache):
                    self.file_digests[path] = digest
                    contents.append((path.as_posix(), digest, signature[1] / 1e9))
            if contents:
                listing = json.dumps(sorted(entry[:2] for entry in contents))
                self.digests[f"file {pattern}"] = hashlib.sha256(listing.encode()).hexdigest()[:16]
                self.modified_at[f"file {pattern}"] = max(entry[2] for entry in contents)

    def save_cache(self) -> None:
        """Call after training. Files written since construction count as output, such as an environment's log."""
        for pattern in self._patterns:
            for path, signature in self._list_files(pattern):
                if self._signatures.get(key := str(path.absolute())) != signature:
                    self._entries[key] = signature, None
        if self._entries and self._log_folder.is_dir():
            write_text(self._log_folder / CACHE_FILE, json.dumps(self._read_cache() | self._entries))

    def _read_cache(self) -> dict[str, tuple[Signature, str | None]]:
        with contextlib.suppress(OSError, ValidationError):
            return _CACHE.validate_json((self._log_folder / CACHE_FILE).read_bytes())
        return {}

    def _get_digest(self, path: str, signature: Signature, cache: Mapping[str, Any]) -> str | None:
        self._signatures[path] = signature
        if path in cache and cache[path][0] == signature:
            return cache[path][1]
        if any(0 <= time.time() - timestamp / 1e9 < _TIMESTAMP_RESOLUTION for timestamp in signature[1:]):
            return hash_file(path)
        self._entries[path] = signature, _hash_file_once(path, signature)
        return self._entries[path][1]

    def _list_files(self, pattern: str) -> Iterator[tuple[Path, Signature]]:
        pattern = os.path.expanduser(pattern)  # noqa: PTH111  # pathlib's raises on text such as "~5"
        matches = glob.glob(glob.escape(pattern)) or glob.glob(pattern, recursive=True)  # noqa: PTH207
        pending, visited = list(map(Path, matches)), {self._log_folder}
        while pending:
            path = pending.pop()
            with contextlib.suppress(OSError):  # deleted meanwhile, or not readable
                if stat.S_ISREG((status := path.stat()).st_mode):
                    yield path, (status.st_size, status.st_mtime_ns, status.st_ctime_ns)
                elif path.is_dir() and path.resolve() not in visited:
                    visited.add(path.resolve())
                    pending += (child for child in path.iterdir() if not _NOT_DATA.search(child.name))


@functools.lru_cache(maxsize=100_000)
def _hash_file_once(path: str, signature: Signature) -> str:
    """``signature`` keys the cache, so that the variants of a comparison read a file once."""
    return hash_file(path)


def hash_file(path: str) -> str:
    with contextlib.suppress(OSError), Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]
    return "unreadable"


def _find_patterns(value: Any, keyword: str = "") -> Iterator[str]:
    if isinstance(value, str | os.PathLike):
        text = os.fsdecode(value)
        # A separator or decimal mark such as "/" or "." is not a directory.
        is_directory = text in (".", "..", "./") and re.search("path|dir|folder|root|data", keyword)
        if "\0" not in text and (is_directory or re.search(r"\w", text)):
            yield text
    elif isinstance(value, functools.partial):
        yield from _find_patterns([value.func, value.args, value.keywords])
    elif isinstance(value, Mapping):
        for key, item in value.items():
            if not ("." in str(key) and is_library_module(str(key))):  # a library's wrapper names only its output
                yield from _find_patterns(item, str(key))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _find_patterns(item, keyword)
