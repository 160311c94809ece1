"""Emits the instructions that evaluate an expression for one vector of elements."""

import struct
from collections.abc import Callable

import numpy as np
import torch

from sb3_lab.engine.compiler.expressions import (
    BOOL,
    DOUBLE,
    FLOAT,
    INTEGER,
    Binary,
    Bitcast,
    Cast,
    Constant,
    Expression,
    Intrinsic,
    Load,
    Opcode,
    Register,
    Select,
    get_compute_dtype,
)
from sb3_lab.engine.compiler.llvm_ir import Function
from sb3_lab.engine.compiler.views import View

REGISTER_TYPES = {BOOL: "i1", INTEGER: "i64", FLOAT: "float", DOUBLE: "double"}
_FLOAT_INSTRUCTIONS = {opcode: f"f{opcode} contract" for opcode in (Opcode.ADD, Opcode.SUB, Opcode.MUL, Opcode.DIV)}
_FLOAT_INSTRUCTIONS |= {Opcode.LT: "fcmp olt", Opcode.LE: "fcmp ole", Opcode.EQ: "fcmp oeq"}
_INTEGER_COMPARISONS = {Opcode.LT: "icmp slt", Opcode.LE: "icmp sle", Opcode.EQ: "icmp eq"}
_CASTS = {(BOOL, INTEGER): "zext", (FLOAT, DOUBLE): "fpext", (DOUBLE, FLOAT): "fptrunc"}
for _dtype in (FLOAT, DOUBLE):
    _CASTS |= {(BOOL, _dtype): "uitofp", (INTEGER, _dtype): "sitofp", (_dtype, INTEGER): "fptosi"}


def get_memory_type(dtype: torch.dtype) -> str:
    return {FLOAT: "float", DOUBLE: "double"}.get(dtype, f"i{8 * dtype.itemsize}")


def wrap_register(name: str, dtype: torch.dtype) -> Register:
    return Register(dtype, (), (), name)


class VectorCode:
    def __init__(self, function: Function) -> None:
        self._function = function

    def evaluate(self, value: Expression, load: Callable[[View], str] | None = None) -> str:
        names: dict[Expression, str] = {}

        def visit(node: Expression) -> str:
            if node not in names:
                if load and isinstance(node, Load):
                    names[node] = load(node.view)
                else:
                    names[node] = self._emit_node(node, *map(visit, node.operands))
            return names[node]

        return visit(value)

    def _emit_node(self, node: Expression, *operands: str) -> str:
        function, result_type = self._function, REGISTER_TYPES[node.dtype]
        types = [REGISTER_TYPES[operand.dtype] for operand in node.operands]
        match node:
            case Binary(opcode=opcode):
                is_float = node.operands[0].dtype.is_floating_point
                instruction = _FLOAT_INSTRUCTIONS[opcode] if is_float else _INTEGER_COMPARISONS.get(opcode, opcode)
                return function.emit(f"{instruction} {function.get_vector_type(types[0])} {', '.join(operands)}")
            case Constant(value=value):
                return f"splat ({result_type} {_format_float(value) if node.dtype is FLOAT else int(value)})"
            case Register(name=name):
                return name
            case Cast():
                cast = self._convert(operands[0], types[0], (_CASTS[node.operands[0].dtype, node.dtype], result_type))
                return function.emit(
                    f"freeze {function.get_vector_type(result_type)} {cast}"
                )  # NaN must not become poison
            case Bitcast() if node.dtype is INTEGER:
                return self._convert(operands[0], "float", ("bitcast", "i32"), ("sext", "i64"))
            case Bitcast():
                return self._convert(operands[0], "i64", ("trunc", "i32"), ("bitcast", "float"))
            case Intrinsic(name=name):
                floats = function.get_vector_type("float")
                return function.emit_intrinsic(floats, f"{name}.{function.get_suffix('float')}", (floats, operands[0]))
            case Select():
                typed = (
                    f"{function.get_vector_type(element)} {name}" for element, name in zip(types, operands, strict=True)
                )
                return function.emit(f"select {', '.join(typed)}")
        raise TypeError(f"{type(node).__name__} is not an elementwise node")

    def _convert(self, name: str, source_type: str, *conversions: tuple[str, str]) -> str:
        function = self._function
        for instruction, next_type in conversions:
            name = function.emit(
                f"{instruction} {function.get_vector_type(source_type)} {name} to {function.get_vector_type(next_type)}"
            )
            source_type = next_type
        return name

    def to_register_type(self, name: str, dtype: torch.dtype) -> str:
        """Convert from the representation of ``dtype`` in memory to its compute dtype."""
        if dtype in (FLOAT, DOUBLE, INTEGER):
            return name
        if dtype is torch.bfloat16:
            return self._convert(name, "i16", ("bitcast", "bfloat"), ("fpext", "float"))
        integer = self._convert(name, get_memory_type(dtype), ("sext" if dtype.is_signed else "zext", "i64"))
        return self.evaluate(wrap_register(integer, INTEGER).to(get_compute_dtype(dtype)))

    def to_memory_type(self, name: str, dtype: torch.dtype) -> str:
        """The inverse of `to_register_type`."""
        if dtype in (FLOAT, DOUBLE, INTEGER):
            return name
        if dtype is torch.bfloat16:
            return self._convert(name, "float", ("fptrunc", "bfloat"), ("bitcast", "i16"))
        integer = self.evaluate(wrap_register(name, get_compute_dtype(dtype)).to(INTEGER))
        return self._convert(integer, "i64", ("trunc", get_memory_type(dtype)))


def _format_float(number: float) -> str:
    """LLVM expects the bits of a double that is exactly representable in float32."""
    with np.errstate(over="ignore"):
        return "0x" + struct.pack(">d", np.float32(number)).hex()
