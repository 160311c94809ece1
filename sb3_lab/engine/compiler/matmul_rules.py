"""Lowers a matrix multiplication to a loop or to the matmul kernel, or leaves it to torch."""

import dataclasses
from typing import Any

import torch

from sb3_lab.engine.compiler.expressions import (
    FLOAT,
    Expression,
    Load,
    MatrixProduct,
    as_expression,
    from_bits,
    materialize,
    reduce_sum,
    require,
    to_bits,
)
from sb3_lab.engine.compiler.machine_code import has_cpu_feature
from sb3_lab.engine.compiler.views import View


def require_native_matmul(dtype: torch.dtype) -> None:
    require(not (dtype is torch.bfloat16 and has_cpu_feature("amx-bf16")), "oneDNN uses the CPU's matrix unit")


def lower_matmul(left: Load, right: Load, bias: Load | None = None) -> Expression:
    (rows, depth), columns = left.shape, right.shape[1]
    require(left.dtype is FLOAT, f"it multiplies {left.view.dtype}")
    require_native_matmul(left.view.dtype)
    if min(rows, depth, columns) == 1:  # a plain loop, which can be fused
        product = reduce_sum(left.unsqueeze(2) * right, 1)
        return product if bias is None else product + Load.from_view(bias.view.expand((rows, columns))).unsqueeze(1)
    if bias and (bias.view.dtype is not FLOAT or bias.view.expand((rows, columns)).strides[1] != 1):
        return lower_matmul(left, right) + bias
    factors: list[Expression] = [left, right]
    if is_paired := left.view.dtype is torch.bfloat16 and depth % 2 == 0:
        factors = [pack_bfloat16_pairs(left.view, 1), pack_bfloat16_pairs(right.view, 0)]
    elif left.view.dtype is not FLOAT:
        factors = [materialize(left), materialize(right)]
    if isinstance(factors[1], Load) and 1 not in factors[1].view.strides:
        require(not is_paired, "no axis of the right matrix is contiguous")
        factors[1] = materialize(right)
    return MatrixProduct(FLOAT, (rows, columns), (*factors, *([bias] if bias else [])), is_paired)


def lower_addmm(bias: Load, left: Load, right: Load, beta: float = 1, alpha: float = 1) -> Expression:
    require(beta == alpha == 1, "beta or alpha is not 1")
    return lower_matmul(left, right, bias)


def lower_onednn_linear(x: Load, weight: Load, bias: Load | None, activation: str, *_: Any) -> Expression:
    require(activation == "none" and len(x.shape) == 2, "it has an activation, or its input is not 2-D")
    return lower_matmul(x, Load.from_view(weight.view.permute((1, 0))), bias)


def pack_bfloat16_pairs(view: View, axis: int) -> Expression:
    """Each two bfloat16 numbers along ``axis`` packed into one float32."""
    shape, strides = list(view.shape), list(view.strides)
    shape[axis] //= 2
    others = [view.offset, *strides[:axis], *strides[axis + 1 :]]
    if strides[axis] == 1 and not any(value % 2 for value in others):
        halved = tuple(stride // 2 if value != axis else 1 for value, stride in enumerate(strides))
        return as_expression(View(view.storage, FLOAT, view.offset // 2, tuple(shape), halved))
    strides[axis] *= 2
    even = view.as_strided(shape, strides)
    odd = dataclasses.replace(even, offset=even.offset + view.strides[axis])
    return materialize(from_bits(to_bits(as_expression(odd)) | ((to_bits(as_expression(even)) >> 16) & 0xFFFF)))
