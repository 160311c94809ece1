"""The typed IR: expression trees that broadcast as torch does and are computed in bool, int64 or float32.

float64 is supported only in conversions, additions and subtractions.
"""

import dataclasses
import enum
import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, Literal

import numpy as np
import torch

from sb3_lab.engine.compiler.views import IOTA, Shape, View

BOOL, INTEGER, FLOAT, DOUBLE = COMPUTE_DTYPES = (torch.bool, torch.int64, torch.float32, torch.float64)

type Reduction = Callable[[Expression, Expression], Expression]
type IntrinsicName = Literal["ceil", "fabs", "floor", "sqrt"]


class UnsupportedError(Exception):
    """A lowering rule does not cover these arguments, so the operator falls back to torch."""


def require(condition: object, reason: str) -> None:
    """``reason`` describes the case in which ``condition`` is false, for the schedule dump."""
    if not condition:
        raise UnsupportedError(reason)


def get_compute_dtype(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype in COMPUTE_DTYPES else FLOAT if dtype.is_floating_point else INTEGER


class Opcode(enum.StrEnum):
    ADD, SUB, MUL, DIV = "add", "sub", "mul", "div"
    SDIV = "sdiv"
    AND, OR, XOR, SHL, ASHR = "and", "or", "xor", "shl", "ashr"
    LT, LE, EQ = "lt", "le", "eq"


_COMPARISONS = (Opcode.LT, Opcode.LE, Opcode.EQ)


def _make_binary_method(opcode: Opcode, min_dtype: torch.dtype = BOOL, swap: bool = False) -> Any:
    def method(self: Expression, other: Any) -> Expression:
        operands = _promote((other, self) if swap else (self, other), min_dtype)
        dtype = BOOL if opcode in _COMPARISONS else operands[0].dtype
        return Binary(dtype, _broadcast_shapes(operands), operands, opcode)

    return method


@dataclasses.dataclass(eq=False, repr=False)
class Expression:
    """The base class of the nodes. They are never mutated, and are hashed by identity."""

    dtype: torch.dtype
    shape: Shape
    operands: tuple[Expression, ...]

    __add__, __radd__ = _make_binary_method(Opcode.ADD, INTEGER), _make_binary_method(Opcode.ADD, INTEGER, swap=True)
    __sub__, __rsub__ = _make_binary_method(Opcode.SUB, INTEGER), _make_binary_method(Opcode.SUB, INTEGER, swap=True)
    __mul__, __rmul__ = _make_binary_method(Opcode.MUL, INTEGER), _make_binary_method(Opcode.MUL, INTEGER, swap=True)
    __truediv__ = _make_binary_method(Opcode.DIV, FLOAT)
    __rtruediv__ = _make_binary_method(Opcode.DIV, FLOAT, swap=True)
    __and__, __or__, __xor__ = map(_make_binary_method, (Opcode.AND, Opcode.OR, Opcode.XOR))
    __lshift__, __rshift__ = _make_binary_method(Opcode.SHL, INTEGER), _make_binary_method(Opcode.ASHR, INTEGER)
    __lt__, __gt__ = _make_binary_method(Opcode.LT, INTEGER), _make_binary_method(Opcode.LT, INTEGER, swap=True)
    __le__, __ge__ = _make_binary_method(Opcode.LE, INTEGER), _make_binary_method(Opcode.LE, INTEGER, swap=True)
    divide_truncating = _make_binary_method(Opcode.SDIV, INTEGER)
    equals = _make_binary_method(Opcode.EQ)

    def __neg__(self) -> Expression:
        return self * -1

    def __invert__(self) -> Expression:
        return self ^ (True if self.dtype is BOOL else -1)

    def __abs__(self) -> Expression:
        return self.call_intrinsic("fabs") if self.dtype is FLOAT else where(self < 0, -self, self)

    def to(self, dtype: torch.dtype) -> Expression:
        if dtype is self.dtype:
            return self
        if isinstance(self, Constant) and dtype is FLOAT:
            return as_expression(float(self.value))
        return ~self.equals(0) if dtype is BOOL else Cast(dtype, self.shape, (self,))

    def call_intrinsic(self, name: IntrinsicName) -> Expression:
        return Intrinsic(FLOAT, self.shape, (self.to(FLOAT),), name)


@dataclasses.dataclass(eq=False, repr=False)
class Load(Expression):
    view: View

    @classmethod
    def from_view(cls, view: View) -> Load:
        return cls(get_compute_dtype(view.dtype), view.shape, (), view)

    def unsqueeze(self, axis: int) -> Load:
        return Load.from_view(self.view.unsqueeze(axis))


@dataclasses.dataclass(eq=False, repr=False)
class Constant(Expression):
    value: bool | int | float


@dataclasses.dataclass(eq=False, repr=False)
class Register(Expression):
    """An LLVM value that has been emitted already."""

    name: str


@dataclasses.dataclass(eq=False, repr=False)
class Binary(Expression):
    opcode: Opcode


@dataclasses.dataclass(eq=False, repr=False)
class Intrinsic(Expression):
    """An LLVM intrinsic of one float."""

    name: IntrinsicName


class Cast(Expression):
    """A numeric conversion to ``dtype``."""


class Bitcast(Expression):
    """A float32 reinterpreted as an integer, or the reverse."""


class Select(Expression):
    """The operands are the condition, the value if true and the value if false."""


class Materialize(Expression):
    """Computed once into a temporary, instead of once for each element that it broadcasts to."""


@dataclasses.dataclass(eq=False, repr=False)
class Reduce(Expression):
    """Over the axes where ``shape`` has size 1 and the operand does not."""

    reduction: Reduction


@dataclasses.dataclass(eq=False, repr=False)
class MatrixProduct(Expression):
    """The operands are the left matrix, the right matrix and an optional bias. See `steps.Matmul`."""

    is_paired: bool


def as_expression(value: Any) -> Expression:
    if isinstance(value, Expression):
        return value
    if isinstance(value, View):
        return Load.from_view(value)
    return Constant({bool: BOOL, int: INTEGER, float: FLOAT}[type(value)], (), (), value)


def _broadcast_shapes(operands: tuple[Expression, ...]) -> Shape:
    shapes = {operand.shape for operand in operands if operand.shape} or {()}
    return shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes)


def _promote(values: Iterable[Any], min_dtype: torch.dtype = BOOL) -> tuple[Expression, ...]:
    operands = [as_expression(value) for value in values]
    dtype = max(min_dtype, *[operand.dtype for operand in operands], key=COMPUTE_DTYPES.index)
    return tuple([operand.to(dtype) for operand in operands])


def where(condition: Any, if_true: Any, if_false: Any) -> Expression:
    operands = as_expression(condition).to(BOOL), *_promote((if_true, if_false))
    return Select(operands[1].dtype, _broadcast_shapes(operands), operands)


def is_nan(x: Any) -> Expression:
    return ~as_expression(x).equals(x)


def maximum(a: Any, b: Any) -> Expression:
    return where((as_expression(a) > b) | is_nan(a), a, b)


def minimum(a: Any, b: Any) -> Expression:
    return where((as_expression(a) < b) | is_nan(a), a, b)


def clamp(x: Expression, low: Any = None, high: Any = None) -> Expression:
    x = x if low is None else maximum(low, x)
    return x if high is None else minimum(high, x)


def to_bits(x: Expression) -> Expression:
    return Bitcast(INTEGER, x.shape, (x,))


def from_bits(x: Expression) -> Expression:
    return Bitcast(FLOAT, x.shape, (x,))


def make_iota(shape: Shape, axis: int) -> Expression:
    """Each element's index along ``axis``."""
    return Load.from_view(View(IOTA, INTEGER, 0, shape, tuple(int(other == axis) for other in range(len(shape)))))


def get_identity(reduction: Reduction, dtype: torch.dtype) -> Expression:
    lowest, highest = {BOOL: (False, True), INTEGER: (-(2**63), 2**63 - 1), FLOAT: (-math.inf, math.inf)}[dtype]
    return as_expression(lowest if reduction is maximum else highest if reduction is minimum else 0).to(dtype)


def reduce_axes(reduction: Reduction, x: Expression, axes: Any = None) -> Expression:
    """``axes`` are kept with size 1. As in torch, no axes means all of them."""
    rank = len(x.shape)
    axes = {axis % max(rank, 1) for axis in ([axes] if isinstance(axes, int) else axes or range(rank))}
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    return x if shape == x.shape else Reduce(x.dtype, shape, (x,), reduction)


def reduce_sum(x: Expression, axes: Any = None) -> Expression:
    return reduce_axes(Expression.__add__, _promote([x], INTEGER)[0], axes)


def reduce_mean(x: Expression, axes: Any = None) -> Expression:
    sums = reduce_sum(x, axes)
    return materialize(sums / (math.prod(x.shape) // math.prod(sums.shape)))


def materialize(x: Expression) -> Expression:
    return Materialize(x.dtype, x.shape, (x,))


def evaluate_polynomial(x: Expression, coefficients: list[float]) -> Expression:
    """``coefficients`` start with the constant term."""
    highest = as_expression(coefficients[-1])
    return functools.reduce(lambda result, term: result * x + term, coefficients[-2::-1], highest)
