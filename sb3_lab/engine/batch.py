"""The data seam: fixed arrays that a source refills for each update, and the tensors through which it reads them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor


class BatchField(NamedTuple):
    """The shape of one row of a batch's field, and its dtype."""

    shape: Sequence[int] = ()
    dtype: npt.DTypeLike = np.float32

    def allocate(self, row_count: int) -> np.ndarray:
        return np.zeros((row_count, *self.shape), self.dtype)


class Batch:
    """``arrays`` is a named tuple of arrays, dicts of arrays or ``None``. ``tensors`` views the same memory."""

    def __init__(self, arrays: Any) -> None:
        self.arrays = arrays
        self.tensors = map_leaves(torch.from_numpy, arrays)

    @classmethod
    def allocate(cls, schema: Any, row_count: int) -> Batch:
        """Allocate the batch that ``schema`` declares: a named tuple with a `BatchField` in place of each array."""
        return cls(map_leaves(lambda field: field.allocate(row_count), schema))

    def gather(self, source: Any, indices: np.ndarray) -> None:
        """Refill it with the rows ``indices`` of ``source``, whose arrays have the same structure and dtypes."""
        for target, rows in zip(self.arrays, source, strict=True):
            if type(target) is np.ndarray:
                rows.take(indices, 0, target, "clip")  # "raise" would copy through a temporary
            elif target is not None:
                map_leaves(lambda part, part_rows: part_rows.take(indices, 0, part, "clip"), target, rows)


def map_leaves(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """Apply ``function`` to each leaf of nested tuples, lists and dicts. ``None`` stays ``None``."""
    if isinstance(tree, dict):
        return {key: map_leaves(function, value, *(other[key] for other in others)) for key, value in tree.items()}
    if isinstance(tree, tuple | list) and not isinstance(tree, BatchField):
        items = [map_leaves(function, *parts) for parts in zip(tree, *others, strict=True)]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    return None if tree is None else function(tree, *others)


def copy_to_device(tree: Any, device: torch.device) -> Any:
    return map_leaves(lambda tensor: tensor.to(device, copy=True), tree)


def make_scalar(value: float = 0.0) -> tuple[np.ndarray, Tensor]:
    """Return one number as an array, which is quick to write, and as a tensor over the same memory."""
    array = np.array(value, dtype=np.float32)
    return array, torch.from_numpy(array)
