"""The safetensors format as a stream. The library's own calls hold a second copy of every array in memory."""

import io
import json
import math
import struct
from collections.abc import Iterator, Mapping
from typing import IO, Any

import numpy as np

MAX_HEADER_BYTES = 16 * 2**20
MAPPED_BYTES = 2**18  # the minimum size of an array that is memory-mapped
_CHUNK_BYTES = 2**20  # small enough to stay in the cache between the checksum and the copy
BUFFER_BYTES = 2**14  # smaller arrays share a read or write, which costs more than copying them
_LENGTH = struct.Struct("<Q")
_DTYPES = {
    "BOOL": np.dtype(bool),
    **{f"U{8 * size}": np.dtype(f"<u{size}") for size in (1, 2, 4, 8)},
    **{f"I{8 * size}": np.dtype(f"<i{size}") for size in (1, 2, 4, 8)},
    **{f"F{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


def is_storable(dtype: np.dtype) -> bool:
    return dtype in _NAMES


def encode_header(arrays: Mapping[str, np.ndarray]) -> bytes:
    header = json.dumps(dict(_iterate_entries(arrays)), separators=(",", ":")).encode()
    return header + b" " * (-len(header) % 8)


def write_tensors(file: IO[bytes], header: bytes, arrays: Mapping[str, np.ndarray]) -> None:
    pending = [_LENGTH.pack(len(header)), header]
    for array in arrays.values():
        if array.nbytes <= BUFFER_BYTES and len(pending) < _CHUNK_BYTES // BUFFER_BYTES:
            pending.append(array.tobytes())
            continue
        file.write(b"".join(pending))
        pending.clear()
        for chunk in _contiguous_chunks(array):
            file.write(chunk.data)
    file.write(b"".join(pending))


def read_tensors(file: IO[bytes], size: int) -> dict[str, np.ndarray]:
    """Read a stream of ``size`` bytes. The header is validated against ``size`` before any allocation."""
    return {name: _read_array(file, entry) for name, entry in _read_header(file, size)}


def map_tensors(content: np.ndarray) -> dict[str, np.ndarray]:
    """The arrays in the bytes ``content``: large ones as views, which may be unaligned, and the others as copies."""
    (header_size,) = _LENGTH.unpack_from(content.data)
    start = _LENGTH.size + min(header_size, MAX_HEADER_BYTES)
    arrays, data = {}, content[start:]
    for name, entry in _read_header(io.BytesIO(content[:start].data), len(content)):
        view = data[slice(*entry["data_offsets"])].view(_DTYPES[entry["dtype"]]).reshape(entry["shape"])
        arrays[name] = view if view.nbytes >= MAPPED_BYTES else view.copy()
    return arrays


def _read_header(file: IO[bytes], size: int) -> list[tuple[str, dict[str, Any]]]:
    (header_size,) = _LENGTH.unpack(file.read(_LENGTH.size))
    if header_size > min(size, MAX_HEADER_BYTES):
        raise ValueError(f"header_size={header_size} is too large")
    header = json.loads(file.read(header_size))
    header.pop("__metadata__", None)
    entries = sorted(header.items(), key=lambda item: item[1]["data_offsets"])
    if _total_bytes([entry for _, entry in entries]) != size - _LENGTH.size - header_size:
        raise ValueError("the arrays do not have their stated size")
    return entries


def _iterate_entries(arrays: Mapping[str, np.ndarray]) -> Iterator[tuple[str, dict[str, Any]]]:
    start = 0
    for name, array in arrays.items():
        end = start + array.nbytes
        yield name, {"dtype": _NAMES[array.dtype], "shape": array.shape, "data_offsets": (start, end)}
        start = end


def _contiguous_chunks(array: np.ndarray) -> Iterator[np.ndarray]:
    """The array's bytes in C order. A strided view is copied a piece at a time."""
    if array.flags.c_contiguous or array.nbytes <= _CHUNK_BYTES:
        yield from _byte_chunks(np.ascontiguousarray(array))
    elif len(array) == 1:
        yield from _contiguous_chunks(array[0])
    else:
        for half in np.array_split(array, 2):
            yield from _contiguous_chunks(half)


def _byte_chunks(array: np.ndarray) -> Iterator[np.ndarray]:
    flat = array.reshape(-1).view(np.uint8)
    return (flat[start : start + _CHUNK_BYTES] for start in range(0, len(flat), _CHUNK_BYTES))


def _total_bytes(entries: list[dict[str, Any]]) -> int:
    start = 0
    for entry in entries:
        shape = entry["shape"]
        if len(shape) > 64 or not all(type(length) is int and length >= 0 for length in shape):
            raise ValueError(f"shape={shape} is invalid")
        end = start + math.prod(shape) * _DTYPES[entry["dtype"]].itemsize
        if entry["data_offsets"] != [start, end]:
            raise ValueError("the arrays overlap or leave gaps")
        start = end
    return start


def _read_array(file: IO[bytes], entry: dict[str, Any]) -> np.ndarray:
    dtype, (start, end) = _DTYPES[entry["dtype"]], entry["data_offsets"]
    if end - start <= _CHUNK_BYTES:
        return np.ndarray(entry["shape"], dtype, file.read(end - start)).copy()
    array = np.empty(entry["shape"], dtype)
    for chunk in _byte_chunks(array):
        chunk.data[:] = file.read(len(chunk))
    return array
