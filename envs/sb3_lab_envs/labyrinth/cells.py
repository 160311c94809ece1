"""Sets of board cells as one machine vector: 16 rows of 16 bits, so every size of board costs the same.

Inside kernels a set supports `&`, `|`, `-` (difference) and `==`. Sets never cross into Python.
A *square* is `row * 16 + column`, the position of a cell's bit.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.extending import lower_builtin, models, register_model, type_callable

from sb3_lab_envs.jit import helper as helper
from sb3_lab_envs.jit import njit

type Cells = Any
STRIDE = 16

kernel = njit(error_model="numpy")
intrinsic: Any = extending.intrinsic  # its stubs count the typing context among the arguments

_ROW = ir.IntType(STRIDE)
_VECTOR = ir.VectorType(_ROW, STRIDE)
_WHOLE = ir.IntType(STRIDE * STRIDE)
_INDEX = ir.IntType(32)
_ZERO = ir.Constant(_VECTOR, None)
_ONES = ir.Constant(_VECTOR, [1] * STRIDE)


class CellsType(types.Type):
    def __init__(self) -> None:
        super().__init__(name="Cells")


@register_model(CellsType)
class CellsModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: CellsType) -> None:
        super().__init__(manager, numba_type, _VECTOR)


_CELLS = CellsType()


def _define_operator(symbol: Callable, result: Any, emit: Callable) -> None:
    type_callable(symbol)(lambda context: lambda a, b: result if a == b == _CELLS else None)
    lower_builtin(symbol, CellsType, CellsType)(lambda context, builder, signature, args: emit(builder, *args))


def _to_wide_integer(builder: Any, cells: Any) -> Any:
    return builder.bitcast(cells, _WHOLE)


_define_operator(operator.and_, _CELLS, lambda builder, a, b: builder.and_(a, b))
_define_operator(operator.or_, _CELLS, lambda builder, a, b: builder.or_(a, b))
_define_operator(operator.sub, _CELLS, lambda builder, a, b: builder.and_(a, builder.not_(b)))
_define_operator(
    operator.eq,
    types.boolean,
    lambda builder, a, b: builder.icmp_unsigned("==", _to_wide_integer(builder, a), _to_wide_integer(builder, b)),
)


def _unary(result: Any, emit: Callable) -> Any:
    return intrinsic(lambda typing, cells: (result(_CELLS), lambda context, builder, _, args: emit(builder, args[0])))


def _rows_from(builder: Any, cells: Any, rows: list[int]) -> Any:
    """Row `i` of the result is row `rows[i]`; row 16 is empty."""
    return builder.shuffle_vector(cells, _ZERO, ir.Constant(ir.VectorType(_INDEX, STRIDE), rows))


def _to_int64(builder: Any, integer: Any) -> Any:
    return builder.trunc(integer, ir.IntType(64))


# The set moved one cell that way.
north = _unary(_CELLS, lambda builder, cells: _rows_from(builder, cells, list(range(1, STRIDE + 1))))
south = _unary(_CELLS, lambda builder, cells: _rows_from(builder, cells, [STRIDE, *range(STRIDE - 1)]))
east = _unary(_CELLS, lambda builder, cells: builder.shl(cells, _ONES))
west = _unary(_CELLS, lambda builder, cells: builder.lshr(cells, _ONES))

some = _unary(
    types.boolean, lambda builder, cells: builder.icmp_unsigned("!=", _to_wide_integer(builder, cells), _WHOLE(0))
)
count = _unary(types.int64, lambda builder, cells: _to_int64(builder, builder.ctpop(_to_wide_integer(builder, cells))))
first = _unary(
    types.int64, lambda b, cells: _to_int64(b, b.cttz(_to_wide_integer(b, cells), ir.IntType(1)(0)))
)  # lowest square


def _every_row(builder: Any, bits: Any) -> Any:
    top_row = builder.insert_element(_ZERO, builder.trunc(bits, _ROW), _INDEX(0))
    return _rows_from(builder, top_row, [0] * STRIDE)


def _get_bits(builder: Any, number: Any) -> Any:
    """The low 16 bits of an integer, as a vector of truth values."""
    powers = ir.Constant(_VECTOR, [1 << bit for bit in range(STRIDE)])
    return builder.icmp_unsigned("!=", builder.and_(_every_row(builder, number), powers), _ZERO)


@intrinsic
def grid(typing: Any, rows: Any, columns: Any) -> Any:
    """The cells whose row is a bit of `rows` and whose column is a bit of `columns`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(_get_bits(builder, args[0]), _every_row(builder, args[1]), _ZERO)

    return _CELLS(types.int64, types.int64), emit


def _get_address(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    rows = context.make_array(signature.args[0])(context, builder, args[0])
    return builder.bitcast(builder.gep(rows.data, [builder.mul(args[1], args[1].type(STRIDE))]), _VECTOR.as_pointer())


@intrinsic
def load(typing: Any, scratch: Any, index: Any) -> Any:
    """Set number `index` of a contiguous uint16 array that holds sets end to end."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_get_address(context, builder, signature, args), align=2)

    return _CELLS(scratch, types.int64), emit


@intrinsic
def store(typing: Any, scratch: Any, index: Any, cells: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        builder.store(args[2], _get_address(context, builder, signature, args), align=2)
        return context.get_dummy_value()

    return types.none(scratch, types.int64, _CELLS), emit


@intrinsic
def row_bits(typing: Any, cells: Any, row: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.zext(builder.extract_element(*args), ir.IntType(64))

    return types.int64(_CELLS, types.int64), emit


@intrinsic
def unpack_row(typing: Any, flags: Any, offset: Any, bits: Any) -> Any:
    """Write 16 bits as 16 bytes of 0 or 1 into a contiguous int8 array, unchecked."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        as_bytes = builder.zext(_get_bits(builder, args[2]), ir.VectorType(ir.IntType(8), STRIDE))
        start = builder.gep(context.make_array(signature.args[0])(context, builder, args[0]).data, [args[1]])
        builder.store(as_bytes, builder.bitcast(start, as_bytes.type.as_pointer()), align=1)
        return context.get_dummy_value()

    return types.none(flags, types.int64, types.int64), emit


@helper
def nothing() -> Cells:
    return grid(0, 0)


@helper
def single(square: int) -> Cells:
    return grid(1 << (square >> 4), 1 << (square & 15))


@helper
def only(cell: int, size: int) -> Cells:
    """The set of one cell, `row * size + column`; the spare's cell gives the empty set."""
    return grid(1 << (cell // size), (cell < size * size) << (cell % size))


@helper
def first_cell(cells: Cells, size: int) -> int:
    """The inverse of `only`."""
    square = first(cells)
    return (square >> 4) * size + (square & 15) if some(cells) else size * size


@helper
def but_first(cells: Cells) -> Cells:
    return cells - single(first(cells))


@helper
def beside(cells: Cells) -> Cells:
    return north(cells) | east(cells) | south(cells) | west(cells)


@helper
def distance(a: Cells, b: Cells) -> int:
    """Manhattan distance between the first cells of two sets."""
    return abs((first(a) >> 4) - (first(b) >> 4)) + abs((first(a) & 15) - (first(b) & 15))
