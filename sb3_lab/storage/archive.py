"""One versioned zip file that holds a tree as JSON plus safetensors."""

import io
import json
import os
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import IO, Any

import numpy as np

from sb3_lab.common.utils.memory import get_installed_bytes
from sb3_lab.common.utils.release import RELEASE
from sb3_lab.errors import UserError
from sb3_lab.storage.atomic import atomic_write
from sb3_lab.storage.tensors import (
    BUFFER_BYTES,
    MAPPED_BYTES,
    MAX_HEADER_BYTES,
    encode_header,
    map_tensors,
    read_tensors,
    write_tensors,
)
from sb3_lab.storage.tree import MAX_DEPTH, TreeSplitter, join_tree

VERSION = 3
MAX_JSON_BYTES = 16 * 2**20
MAX_EXPANSION = 100
MANIFEST = "manifest.json"
ARRAYS = "arrays.safetensors"
DEFAULT_HINT = "Use another copy of it."
_MEMBER_HEADER = struct.Struct("<26x2H")
_STOCK_MARKER = "_stable_baselines3_version"

type File = str | os.PathLike[str] | IO[bytes] | io.BufferedIOBase


class UnreadableFileError(UserError):
    """A file is missing, damaged or too large, or has a newer format version or an unexpected ``kind``."""


class MissingFileError(UnreadableFileError, FileNotFoundError):
    """Also a ``FileNotFoundError``, which is what code written for Stable-Baselines3 catches."""


class StockModelError(UnreadableFileError):
    """The file is a model saved by stock Stable-Baselines3."""


class UnstorableError(UserError):
    """A value is not serializable, or exceeds a limit of the reader. Nothing has been written."""


def write_archive(path: File, kind: str, tree: Any) -> None:
    """Write ``tree`` to an open binary file, or atomically to a path, which gets ``.zip`` if it has no suffix."""
    text, header, arrays = _serialize_tree(kind, tree)
    with _open_for_writing(path) as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr(zipfile.ZipInfo(MANIFEST), text)  # a ZipInfo has a fixed date: equal trees, equal files
        with archive.open(zipfile.ZipInfo(ARRAYS), "w", force_zip64=True) as member:
            write_tensors(member, header, arrays)


def _serialize_tree(kind: str, tree: Any) -> tuple[bytes, bytes, dict[str, np.ndarray]]:
    """Return the manifest, the safetensors header and the arrays. Raise if ``read_archive`` would reject them."""
    splitter = TreeSplitter()
    try:
        manifest = {"kind": kind, "version": VERSION, "sb3_lab": RELEASE, "tree": splitter.split(tree)}
        text, header = json.dumps(manifest, separators=(",", ":")).encode(), encode_header(splitter.arrays)
    except (TypeError, ValueError, RecursionError) as error:
        raise UnstorableError(f"The {kind} cannot be stored: {str(error).rstrip('.')}.") from error
    if len(text) > MAX_JSON_BYTES or len(header) > MAX_HEADER_BYTES:
        raise UnstorableError(
            f"The {kind} needs over {MAX_JSON_BYTES >> 20} MiB of JSON. Store bulk data in a few large arrays."
        )
    if len(text) + len(header) + sum(array.nbytes for array in splitter.arrays.values()) >= get_installed_bytes():
        raise UnstorableError(f"The {kind} is larger than this machine's memory, so it could not be opened again.")
    return text, header, splitter.arrays


def read_archive(path: File, kind: str, mapped: bool = False) -> Any:
    """Return the tree that ``write_archive`` stored, or raise an ``UnreadableFileError`` that says why not.

    :param mapped: Memory-map large arrays. The caller must copy them and drop the references.
    """
    with open_zip(path) as archive:
        manifest = _read_manifest(archive, format_path(path), kind)
        info = archive.getinfo(ARRAYS)
        is_mappable = isinstance(path, str | os.PathLike) and info.compress_type == zipfile.ZIP_STORED
        with archive.open(info) as member:
            if mapped and is_mappable and info.file_size >= MAPPED_BYTES:
                arrays = map_tensors(_map_member(archive, info))
            else:
                arrays = read_tensors(io.BufferedReader(member, BUFFER_BYTES), info.file_size)  # type: ignore[type-var]
        return join_tree(manifest["tree"], arrays)


def _map_member(archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> np.ndarray:
    """Memory-map an uncompressed member and verify its CRC."""
    member = np.asarray(np.memmap(archive.fp, mode="c"))[info.header_offset :]  # type: ignore[call-overload]
    name_size, extra_size = _MEMBER_HEADER.unpack_from(member.data)
    content = member[_MEMBER_HEADER.size + name_size + extra_size :][: info.file_size]
    if zlib.crc32(content.data) != info.CRC:
        raise zipfile.BadZipFile(f"Bad CRC-32 for file {info.filename!r}")
    return content


@contextmanager
def open_zip(path: File) -> Iterator[zipfile.ZipFile]:
    """Open a zip file whose contents fit in memory. An exception in the block is reported as file damage."""
    with _open_for_reading(path) as file, wrap_read_errors(path):
        _check_signature(file, format_path(path))
        with zipfile.ZipFile(file) as archive:
            check_size(archive, format_path(path))
            yield archive


@contextmanager
def wrap_read_errors(path: File, hint: str = DEFAULT_HINT, problem: str = "is damaged") -> Iterator[None]:
    """Convert any exception from parsing ``path`` into an `UnreadableFileError`."""
    try:
        yield
    except UserError, Warning:
        raise
    except RecursionError as error:
        raise UnreadableFileError(f"{format_path(path)} is nested more than {MAX_DEPTH} levels deep.") from error
    except MemoryError as error:
        raise UnreadableFileError(
            f"{format_path(path)} needs more memory than is free. Close other programs."
        ) from error
    except Exception as error:
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:300]
        raise UnreadableFileError(f"{format_path(path)} {problem} ({cause}). {hint}") from error


def wrap_load_errors(
    path: File, hint: str = "Use it with the code and library versions that saved it."
) -> AbstractContextManager[None]:
    """As `wrap_read_errors`, for a file that passed its checksums, so the cause may be the code that loads it."""
    return wrap_read_errors(path, hint, "passed its checksums, but cannot be loaded")


def check_size(archive: zipfile.ZipFile, name: str) -> None:
    members = archive.infolist()
    unpacked = sum(member.file_size for member in members)
    if unpacked > MAX_JSON_BYTES + MAX_EXPANSION * sum(member.compress_size for member in members):
        raise UnreadableFileError(f"{name} is too large: it unpacks to over {MAX_EXPANSION} times its size.")
    if unpacked > get_installed_bytes():
        raise UnreadableFileError(f"{name} is too large: its {unpacked / 1e9:.1f} GB exceed this machine's memory.")


def format_path(path: File) -> str:
    """Return the name of a path or file object for error messages."""
    return str(path if isinstance(path, str | os.PathLike) else getattr(path, "name", "The file"))


def _open_for_writing(path: File) -> AbstractContextManager[Any]:
    if not isinstance(path, str | os.PathLike):
        return nullcontext(path)
    target = Path(path) if Path(path).suffix else Path(f"{Path(path)}.zip")
    if target.is_dir():
        raise UserError(f"path={str(target)!r} is a directory. Give the name of a file to save to.")
    return atomic_write(target)


def _open_for_reading(path: File) -> AbstractContextManager[Any]:
    if not isinstance(path, str | os.PathLike):
        return nullcontext(path)
    # SB3 gives a replay buffer the suffix .pkl, so its users add that to a name, or leave it out.
    for candidate in map(Path, (path, f"{path}.zip", f"{path}.pkl", f"{str(path).removesuffix('.pkl')}.zip")):
        if candidate.is_file():
            return candidate.open("rb")
    raise MissingFileError(f"There is no file {path}. Check the path.")


def _check_signature(file: IO[bytes], name: str) -> None:
    if zipfile.is_zipfile(file):
        return
    file.seek(0)
    start = file.read(4)
    if b"PK\x03\x04".startswith(start):
        raise UnreadableFileError(f"{name} is truncated or damaged: its end is missing. Copy or save it again.")
    if start.startswith(b"\x80"):
        raise UnreadableFileError(f"{name} is a pickle, which can run code, so sb3_lab does not open it.")
    # Programs written for SB3 match its wording, "wasn't a zip-file".
    raise UnreadableFileError(f"{name} wasn't a zip-file: it is damaged, or is not a zip saved by sb3_lab.")


def _read_manifest(archive: zipfile.ZipFile, name: str, kind: str) -> dict[str, Any]:
    _check_members(archive, name)
    manifest = json.loads(archive.read(MANIFEST))
    if type(manifest["version"]) is not int or manifest["version"] < 1:
        raise ValueError(f"version={manifest['version']!r} is not a positive integer")
    if manifest["version"] > VERSION:
        raise UnreadableFileError(
            f"{name} is newer than this release: it has format version {manifest['version']}, "
            f"and sb3_lab {RELEASE} reads up to {VERSION}. Upgrade sb3_lab."
        )
    if manifest["kind"] != kind:
        raise UnreadableFileError(f"{name} holds a {str(manifest['kind'])[:40]!r}, where a {kind!r} is needed.")
    return manifest


def _check_members(archive: zipfile.ZipFile, name: str) -> None:
    if _STOCK_MARKER in archive.namelist():
        raise StockModelError(
            f"{name} is a model of stock Stable-Baselines3, and holds nothing else. Open it with load."
        )
    if MANIFEST not in archive.namelist():
        raise UnreadableFileError(f"{name} is damaged, or is not a file saved by sb3_lab: it has no {MANIFEST}.")
    if archive.getinfo(MANIFEST).file_size > MAX_JSON_BYTES:
        raise UnreadableFileError(f"{name} is too large: its {MANIFEST} is over {MAX_JSON_BYTES >> 20} MiB.")
