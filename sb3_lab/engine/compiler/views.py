"""Tensor metadata: a storage, and a strided view of it."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

Shape = tuple[int, ...]


@dataclasses.dataclass(eq=False)
class Storage:
    """An external storage, such as a weight's, outlives the traced function and has ``memory``."""

    nbytes: int
    memory: torch.UntypedStorage | None = None


IOTA = Storage(0)
"""A virtual storage of the integers 0, 1, 2..., which needs no memory."""


@dataclasses.dataclass(frozen=True, slots=True)
class View:
    storage: Storage
    dtype: torch.dtype
    offset: int
    shape: Shape
    strides: Shape

    @classmethod
    def new(cls, shape: Shape, dtype: torch.dtype, order: Sequence[int] | None = None) -> View:
        """A dense temporary. ``order`` lists its axes by decreasing stride."""
        order = order or range(len(shape))
        inner = (order[order.index(axis) + 1 :] for axis in range(len(shape)))
        strides = tuple(math.prod(shape[axis] for axis in axes) for axes in inner)
        return cls(Storage(math.prod(shape) * dtype.itemsize), dtype, 0, shape, strides)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def start(self) -> int:
        return self.offset * self.dtype.itemsize

    @property
    def end(self) -> int:
        span = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return self.start + (span + 1) * self.dtype.itemsize

    def overlaps(self, other: View) -> bool:
        return self.storage is other.storage and self.start < other.end and other.start < self.end

    def is_disjoint_along(self, axis: int) -> bool:
        """Whether different indices of ``axis`` never share an address. They do in broadcasts and sliding windows."""
        span = 1
        for other in reversed(self.get_memory_order()):
            stride, size = self.strides[other], self.shape[other]
            if stride < span and (other == axis or (size > 1 and stride >= self.strides[axis])):
                return False
            span += stride * (size - 1)
        return True

    def get_memory_order(self) -> list[int]:
        return sorted(range(len(self.shape)), key=lambda axis: -self.strides[axis])

    def make_tensor(self, memory: torch.UntypedStorage, byte_offset: int = 0) -> torch.Tensor:
        """This view as a tensor, for a storage that starts at ``byte_offset`` in ``memory``."""
        offset = byte_offset // self.dtype.itemsize + self.offset
        return torch.empty(0, dtype=self.dtype, device=memory.device).set_(memory, offset, self.shape, self.strides)

    def as_strided(self, shape: Sequence[int], strides: Sequence[int]) -> View:
        return View(self.storage, self.dtype, self.offset, tuple(shape), tuple(strides))

    def expand(self, shape: Shape) -> View:
        strides = [0 if size == 1 else stride for size, stride in zip(self.shape, self.strides, strict=True)]
        return self.as_strided(shape, ([0] * len(shape) + strides)[len(strides) :])

    def permute(self, axes: Sequence[int]) -> View:
        return self.as_strided([self.shape[axis] for axis in axes], [self.strides[axis] for axis in axes])

    def reshape_unit_axes(self, shape: Shape) -> View:
        """``shape`` may differ only by axes of size 1."""
        strides = (stride for size, stride in zip(self.shape, self.strides, strict=True) if size != 1)
        return self.as_strided(shape, [0 if size == 1 else next(strides) for size in shape])

    def unsqueeze(self, axis: int) -> View:
        return self.reshape_unit_axes((*self.shape[:axis], 1, *self.shape[axis:]))

    def narrow(self, axis: int, start: int, length: int) -> View:
        shape = (*self.shape[:axis], length, *self.shape[axis + 1 :])
        return View(self.storage, self.dtype, self.offset + start * self.strides[axis], shape, self.strides)

    def select(self, axis: int, index: int) -> View:
        return self.narrow(axis, index, 1).permute(
            [other_axis for other_axis in range(len(self.shape)) if other_axis != axis]
        )


def map_leaves(leaf_type: type, function: Callable[[Any], Any], value: Any) -> Any:
    """``value`` with ``function`` applied to each instance of ``leaf_type`` in its lists, tuples and dicts."""
    if isinstance(value, leaf_type):
        return function(value)
    if isinstance(value, dict):
        return {name: map_leaves(leaf_type, function, item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)([map_leaves(leaf_type, function, item) for item in value])
    return value


def collect_views(value: Any) -> list[View]:
    views: list[View] = []
    map_leaves(View, views.append, value)
    return views
