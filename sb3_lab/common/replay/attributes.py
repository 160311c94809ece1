"""SB3's buffer attributes, as views of a `TransitionStore`. A write to any of them takes effect or raises."""

from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from sb3_lab.common.replay.layout import Field
from sb3_lab.common.replay.storage import TransitionStore


class ReadOnlyAttribute:
    """An attribute that determines the buffer's memory layout. It can be read, and assigning another value raises."""

    def __init__(self, read: Callable[[Any], Any] | None = None) -> None:
        self._read = read or (lambda buffer: buffer._arguments[self._name])

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, buffer: Any, owner: type) -> Any:
        return self if buffer is None else self._read(buffer)

    def __set__(self, buffer: Any, value: Any) -> None:
        present = self._read(buffer)
        if not (np.isscalar(present) and np.isscalar(value) and value == present):
            raise AttributeError(
                f"{self._name} of an sb3_lab.ReplayBuffer cannot be assigned. Use add() and reset(), make another "
                "buffer, or use SB3's ReplayBuffer as replay_buffer_class."
            )


def make_column_property(by_slot: Callable[[TransitionStore], np.ndarray]) -> Any:
    """One of SB3's arrays, as a view: a write or an assignment changes the sampled data."""

    def read(buffer: Any) -> np.ndarray:
        array = by_slot(buffer._storage)
        return array.reshape(buffer.buffer_size, buffer.n_envs, *array.shape[1:])

    return property(read, lambda buffer, values: np.copyto(read(buffer), values))


def get_stored_observations(storage: TransitionStore, side: int) -> Any:
    """``observations`` (``side`` 0) or ``next_observations`` (1); for a Dict space, one for each key."""
    parts = {field.key: StoredObservations(storage, field, side) for field in storage.layout.fields}
    return parts.get(None, _ReadOnlyDict(parts))


class _ReadOnlyDict(dict[Any, Any]):
    def __setitem__(self, key: str, value: Any) -> None:
        self[key][:] = value  # raises

    def __reduce__(self) -> Any:
        return dict, ({key: np.array(part) for key, part in self.items()},)


class StoredObservations(NDArrayOperatorsMixin):
    """Reads as an array of ``[buffer_size, n_envs, ...]``, and assembles only the indexed rows."""

    def __init__(self, storage: TransitionStore, field: Field, side: int) -> None:
        self._storage, self._field, self._side = storage, field, side
        self.shape, self.dtype = (storage.capacity // storage.n_envs, storage.n_envs, *field.shape), field.dtype
        self.ndim = len(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[np.ndarray]:
        return (self[row] for row in range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        parts = index if isinstance(index, tuple) else (index,)
        leading, rest = parts[:2], parts[2:]
        if not (all(map(_takes_one_axis, leading)) and all(isinstance(part, slice) or part is ... for part in rest)):
            return self[:][index]
        rows, env_indices = (grid[leading] for grid in self._storage.grids)
        slots = np.asarray(rows * self._storage.n_envs + env_indices)
        values = self._storage.get_observations(slots, self._field, self._side)
        values = values[(slice(None),) * slots.ndim + rest] if rest else values
        # Where numpy gives a view, a write to this copy would be lost.
        values.flags.writeable = any(not isinstance(part, slice) and np.ndim(part) for part in leading)
        return values

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        raise ValueError(
            "This buffer shares frames between observations, so they are read-only. Store transitions with add(), "
            "or use SB3's ReplayBuffer as replay_buffer_class."
        )

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self[:], dtype, copy=copy or None)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        written = (*kwargs.get("out", ()), *(inputs[:1] if method == "at" else ()))
        if any(isinstance(operand, StoredObservations) for operand in written):
            self[:] = None
        arrays = [operand[:] if isinstance(operand, StoredObservations) else operand for operand in inputs]
        return getattr(ufunc, method)(*arrays, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"Stored observations have no attribute {name!r}")
        return getattr(self[:], name)

    def __reduce__(self) -> Any:
        return np.array, (self[:],)  # a copy is an array

    def __repr__(self) -> str:
        return f"StoredObservations(shape={self.shape}, dtype={self.dtype})"


def _takes_one_axis(part: Any) -> bool:
    if part is None or part is ...:
        return False
    return isinstance(part, slice) or np.asarray(part).dtype != bool or np.ndim(part) == 1
