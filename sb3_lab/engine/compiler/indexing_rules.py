"""Lowering rules for operators that move elements: concatenation, padding, gathers and scatters.

Each takes a `StepBuilder`, the view of the result, and the operator's own arguments.
"""

from collections.abc import Callable
from typing import Any

import torch

from sb3_lab.engine.compiler.expressions import (
    BOOL,
    Expression,
    Load,
    as_expression,
    make_iota,
    reduce_sum,
    require,
    where,
)
from sb3_lab.engine.compiler.step_builder import StepBuilder
from sb3_lab.engine.compiler.steps import IndexedCopy, IndexMode
from sb3_lab.engine.compiler.views import View

# Up to this length, indexing compares with every position along the axis, which is a loop that can be fused.
MAX_SCANNED_AXIS = 64


def _cat(builder: StepBuilder, target: View, parts: list[View], axis: int = 0) -> None:
    start, axis = 0, axis % len(target.shape)
    for part in parts:
        builder.copy(target.narrow(axis, start, part.shape[axis]), part)
        start += part.shape[axis]


def _stack(builder: StepBuilder, target: View, parts: list[View], axis: int = 0) -> None:
    _cat(builder, target, [part.unsqueeze(axis % len(target.shape)) for part in parts], axis)


def _select_backward(
    builder: StepBuilder, target: View, gradient: View, shape: list[int], axis: int, index: int
) -> None:
    _slice_backward(builder, target, gradient.unsqueeze(axis % len(shape)), shape, axis, index, shape[axis], 1)


def _slice_backward(
    builder: StepBuilder, target: View, gradient: View, shape: list[int], axis: int, start: int, end: int, step: int
) -> None:
    axis %= len(shape)
    strides = [stride * step if other == axis else stride for other, stride in enumerate(target.strides)]
    builder.copy(target, 0)
    builder.copy(target.narrow(axis, range(shape[axis])[start:][0], 1).as_strided(gradient.shape, strides), gradient)


def _pad(builder: StepBuilder, target: View, source: View, padding: list[int], value: float = 0) -> None:
    """Negative padding crops, as in the backward pass."""
    interior = target
    for axis, before, after in zip(reversed(range(len(source.shape))), padding[::2], padding[1::2], strict=False):
        length = source.shape[axis] + min(before, 0) + min(after, 0)
        require(length > 0, "the padding crops a whole axis")
        source, interior = source.narrow(axis, max(-before, 0), length), interior.narrow(axis, max(before, 0), length)
    if interior.shape != target.shape:
        builder.copy(target, value)
    builder.copy(interior, source)


def _repeat(builder: StepBuilder, target: View, source: View, repeats: list[int]) -> None:
    source = source.reshape_unit_axes((1,) * (len(repeats) - len(source.shape)) + source.shape)
    shape = [size for pair in zip(repeats, source.shape, strict=True) for size in pair]
    strides = [
        step for size, stride in zip(source.shape, target.strides, strict=True) for step in (size * stride, stride)
    ]
    tile = source.reshape_unit_axes(tuple(size for length in source.shape for size in (1, length)))
    builder.copy(target.as_strided(shape, strides), tile)


def _check_bounds(builder: StepBuilder, index: View, axis: int, size: int, allow_negative: bool = False) -> None:
    require(index.dtype in (torch.int32, torch.int64), f"the index has dtype {index.dtype}")
    distinct = [length if stride else 1 for length, stride in zip(index.shape, index.strides, strict=True)]
    indices = as_expression(index.as_strided(distinct, index.strides))
    is_invalid = (indices < (-size if allow_negative else 0)) | (indices >= size)
    builder.check(is_invalid, f"an index is out of bounds for dimension {axis} with size {size}")


def _add_indexed_copy(
    builder: StepBuilder, mode: IndexMode, target: View, source: View, index: View, axis: int
) -> None:
    require(target.dtype is source.dtype, f"it converts {source.dtype} to {target.dtype}")
    require(mode is not IndexMode.SCATTER_ADD or target.dtype not in (BOOL, torch.bfloat16), f"it adds {target.dtype}")
    require(not (target.overlaps(source) or target.overlaps(index)), "its result overlaps an argument")
    builder.steps.append(IndexedCopy(mode, target, source, index, axis))


def _check_gather_index(builder: StepBuilder, indexed: View, axis: int, index: View) -> int:
    """Return ``axis`` as a non-negative number."""
    require(indexed.shape and len(indexed.shape) == len(index.shape), "an argument has no dimensions")
    _check_bounds(builder, index, axis, indexed.shape[axis])
    return axis % len(indexed.shape)


def _can_scan(indexed: View, axis: int, index: View) -> bool:
    is_aligned = all(other == axis or size == index.shape[other] for other, size in enumerate(indexed.shape))
    return is_aligned and indexed.shape[axis] <= MAX_SCANNED_AXIS


def _match_positions(indexed: View, axis: int, index: View) -> Expression:
    return Load.from_view(index.unsqueeze(axis + 1)).equals(make_iota(indexed.unsqueeze(axis).shape, axis + 1))


def _gather(
    builder: StepBuilder, target: View, source: View, axis: int, index: View, sparse_grad: bool = False
) -> None:
    axis = _check_gather_index(builder, source, axis, index)
    if _can_scan(source, axis, index) and index.shape[axis] == 1:  # else each row would be scanned many times
        selected = where(_match_positions(source, axis, index), source.unsqueeze(axis), 0)
        builder.assign([(target, reduce_sum(selected, axis + 1))])
    else:
        _add_indexed_copy(builder, IndexMode.GATHER, target, source, index, axis)


def _scatter_add(builder: StepBuilder, target: View, base: View, axis: int, index: View, values: View) -> None:
    axis = _check_gather_index(builder, base, axis, index)
    require(values.shape, "src has no dimensions")
    if _can_scan(base, axis, index) and index.shape == values.shape:
        selected = where(_match_positions(base, axis, index), values.unsqueeze(axis + 1), 0)
        builder.assign([(target, as_expression(base.unsqueeze(axis)) + reduce_sum(selected, axis))])
    else:
        builder.assign([(target, as_expression(base))])
        _add_indexed_copy(builder, IndexMode.SCATTER_ADD, target, values, index, axis)


def _scatter(builder: StepBuilder, target: View, base: View, axis: int, index: View, values: View | float) -> None:
    axis = _check_gather_index(builder, base, axis, index)
    if not isinstance(values, View):
        builder.copy(scalar := View.new((), target.dtype), values)
        values = scalar.expand(index.shape)
    require(values.shape, "src has no dimensions")
    builder.assign([(target, as_expression(base))])
    _add_indexed_copy(builder, IndexMode.SCATTER, target, values, index, axis)


def _expand_along(index: View, shape: tuple[int, ...], axis: int) -> View:
    """``index``, whose axes start at ``axis`` of ``shape``, broadcast over the other axes."""
    return index.reshape_unit_axes(index.shape + (1,) * (len(shape) - axis - len(index.shape))).expand(shape)


def _copy_rows(builder: StepBuilder, mode: IndexMode, table: View, rows: View, index: View, axis: int) -> None:
    """Between ``table`` and ``rows``, where the axes of ``index`` stand in for ``axis`` of ``table``."""
    if not index.shape:
        rows, index = rows.unsqueeze(axis), index.unsqueeze(0)
    for _ in index.shape[1:]:
        table = table.unsqueeze(axis + 1)
    target, source = (rows, table) if mode is IndexMode.GATHER else (table, rows)
    _add_indexed_copy(builder, mode, target, source, _expand_along(index, rows.shape, axis), axis)


def _index_select(builder: StepBuilder, target: View, source: View, axis: int, index: View) -> None:
    require(source.shape, "the input has no dimensions")
    _check_bounds(builder, index, axis, source.shape[axis])
    index = index.reshape_unit_axes((index.size,))
    _copy_rows(builder, IndexMode.GATHER, source, target, index, axis % len(source.shape))


def _index_add(
    builder: StepBuilder, target: View, base: View, axis: int, index: View, rows: View, alpha: float = 1
) -> None:
    require(base.shape and rows.shape and alpha == 1, "an argument has no dimensions, or alpha is not 1")
    _check_bounds(builder, index, axis, base.shape[axis])
    builder.assign([(target, as_expression(base))])
    _copy_rows(
        builder, IndexMode.SCATTER_ADD, target, rows, index.reshape_unit_axes((index.size,)), axis % len(base.shape)
    )


def _embedding(builder: StepBuilder, target: View, weight: View, index: View, *_: Any) -> None:
    _check_bounds(builder, index, 0, weight.shape[0])
    _copy_rows(builder, IndexMode.GATHER, weight, target, index, 0)


def _embedding_backward(
    builder: StepBuilder, target: View, gradient: View, index: View, row_count: int, padding_index: int, scale: bool
) -> None:
    require(not scale, "scale_grad_by_freq is set")
    _check_bounds(builder, index, 0, row_count)
    builder.copy(target, 0)
    _copy_rows(builder, IndexMode.SCATTER_ADD, target, gradient, index, 0)
    if padding_index >= 0:
        builder.copy(target.select(0, padding_index), 0)


def _flatten_indices(builder: StepBuilder, table: View, indices: list[View | None]) -> tuple[View, View, int]:
    """For advanced indexing: ``table`` with its indexed axes merged into one, the index along that, and its axis."""
    indexed_axes = {axis: index for axis, index in enumerate(indices) if index}
    first, last = min(indexed_axes), max(indexed_axes)
    require(last - first < len(indexed_axes), "the indexed axes are not adjacent")
    offsets, span = as_expression(0), 1
    for axis, index in indexed_axes.items():
        size, stride, positions = table.shape[axis], table.strides[axis], as_expression(index)
        _check_bounds(builder, index, axis, size, allow_negative=True)
        offsets, span = offsets + where(positions < 0, positions + size, positions) * stride, span + (size - 1) * stride
    shape, strides = ((*row[:first], size, *row[last + 1 :]) for row, size in ((table.shape, span), (table.strides, 1)))
    return table.as_strided(shape, strides), builder.get_view(offsets), first


def _index(builder: StepBuilder, target: View, source: View, indices: list[View | None]) -> None:
    table, index, axis = _flatten_indices(builder, source, indices)
    _copy_rows(builder, IndexMode.GATHER, table, target, index, axis)


def _index_put(
    builder: StepBuilder, target: View, base: View, indices: list[View | None], values: View, accumulate: bool = False
) -> None:
    table, index, axis = _flatten_indices(builder, target, indices)
    builder.assign([(target, as_expression(base))])
    rows = values.expand((*table.shape[:axis], *index.shape, *table.shape[axis + 1 :]))
    _copy_rows(builder, IndexMode.SCATTER_ADD if accumulate else IndexMode.SCATTER, table, rows, index, axis)


def _flip(builder: StepBuilder, target: View, source: View, axes: list[int]) -> None:
    require(source.shape and len(axes) == 1, "it does not flip exactly one axis")
    size = source.shape[axes[0]]
    index = builder.get_view(size - 1 - make_iota((size,), 0))
    _copy_rows(builder, IndexMode.GATHER, source, target, index, axes[0] % len(source.shape))


INDEXING_RULES: dict[str, Callable[..., None]] = {
    "cat": _cat,
    "stack": _stack,
    "select_backward": _select_backward,
    "slice_backward": _slice_backward,
    "constant_pad_nd": _pad,
    "repeat": _repeat,
    "flip": _flip,
    "gather": _gather,
    "scatter": _scatter,
    "scatter_add": _scatter_add,
    "index_select": _index_select,
    "index_add": _index_add,
    "index": _index,
    "index_put": _index_put,
    "embedding": _embedding,
    "embedding_dense_backward": _embedding_backward,
}
