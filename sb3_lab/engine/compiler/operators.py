"""Torch's operators as expressions. Each rule takes the operator's own arguments, and returns its results.

A tensor argument is a `Load`. `lowering.OVERLOADS` lists the overloads that each rule implements.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from sb3_lab.engine.compiler.elementary import exp, expm1, log, log1p, tanh
from sb3_lab.engine.compiler.expressions import (
    BOOL,
    FLOAT,
    INTEGER,
    Expression,
    Load,
    Reduction,
    as_expression,
    clamp,
    is_nan,
    make_iota,
    materialize,
    maximum,
    minimum,
    reduce_axes,
    reduce_mean,
    reduce_sum,
    require,
    where,
)
from sb3_lab.engine.compiler.indexing_rules import MAX_SCANNED_AXIS
from sb3_lab.engine.compiler.matmul_rules import lower_addmm, lower_matmul, lower_onednn_linear

_LOSS_REDUCTIONS = materialize, reduce_mean, reduce_sum  # as torch numbers them: none, mean, sum
_LARGEST_FLOAT = torch.finfo(torch.float32).max
X = Expression


def _scale(x: Any, factor: Any) -> Any:
    return x if factor == 1 else x * factor


def _power(x: X, exponent: float) -> X:
    require(abs(exponent) in (0.5, 1, 2, 3), f"the exponent is {exponent}")
    x = x.to(FLOAT) if isinstance(exponent, float) else x
    if exponent < 0:
        return 1 / _power(x, -exponent)
    return x.call_intrinsic("sqrt") if exponent == 0.5 else math.prod([x] * int(exponent - 1), start=x)


def _lerp(start: X, end: X, weight: Any) -> X:
    """From the nearer end, as in torch, so that a weight of 1 copies exactly."""
    weight, gap = as_expression(weight), end - start
    return where(abs(weight) < 0.5, start + weight * gap, end - gap * (1 - weight))


def _shift_left(x: X, bit_count: Any) -> X:
    require(isinstance(bit_count, int) and 0 <= bit_count < 64, "the shift is not a constant from 0 to 63")
    return x << bit_count


def _floor_divide(x: X, divisor: Any) -> X:
    is_supported = isinstance(x, X) and x.dtype is INTEGER and type(divisor) is int and divisor > 0
    require(is_supported, "it does not divide integers by a positive constant")
    quotient = x.divide_truncating(divisor)
    return quotient - (quotient * divisor > x)


def _nan_to_num(x: Load, nan: Any = None, posinf: Any = None, neginf: Any = None) -> X:
    highest, lowest = _LARGEST_FLOAT if posinf is None else posinf, -_LARGEST_FLOAT if neginf is None else neginf
    require(x.view.dtype is FLOAT, f"it uses {x.view.dtype}")
    return where(is_nan(x), nan or 0, where(x.equals(math.inf), highest, where(x.equals(-math.inf), lowest, x)))


def _make_reduction_rule(reduce: Callable[[X, Any], X]) -> Callable[..., X]:
    def rule(x: X, axes: Any = None, keepdim: bool = False, dtype: torch.dtype | None = None) -> X:
        require(dtype in (None, x.dtype) and axes != [], f"dtype is {dtype}, or dim is empty")
        return reduce(x, axes)

    return rule


def _find_extreme(reduction: Reduction, x: X, axis: int) -> tuple[X, X]:
    """The value, and the first index that has it."""
    require(isinstance(axis, int) and x.shape, "dim is None, or the input has no dimensions")
    best, axis = reduce_axes(reduction, x, axis), axis % len(x.shape)
    indices = make_iota(x.shape, axis)
    return best, reduce_axes(minimum, where(x.equals(best) | is_nan(x), indices, x.shape[axis]), axis)


def _norm(x: X, order: float = 2, axes: Any = None, keepdim: bool = False, dtype: torch.dtype | None = None) -> X:
    require(order == 2, f"the order is {order}")
    return reduce_sum(x * x, axes).call_intrinsic("sqrt")


def _log_softmax(x: X, axis: int, half_to_float: bool) -> X:
    shifted = x - reduce_axes(maximum, x, axis)
    return shifted - materialize(log(reduce_sum(exp(shifted), axis)))


def _softmax(x: X, axis: int, half_to_float: bool) -> X:
    powers = materialize(exp(x - reduce_axes(maximum, x, axis)))
    return powers * materialize(1 / reduce_sum(powers, axis))


def _layer_norm(x: X, shape: list[int], weight: X | None, bias: X | None, epsilon: float) -> tuple[X, X, X]:
    axes = range(-len(shape), 0)
    center = reduce_mean(x, axes)
    deviation = x - center
    scale = materialize(1 / (reduce_mean(deviation * deviation, axes) + epsilon).call_intrinsic("sqrt"))
    result = deviation * scale if weight is None else deviation * scale * weight
    return result if bias is None else result + bias, center, scale


def _layer_norm_backward(
    gradient: X, x: X, shape: list[int], center: X, scale: X, weight: X | None, bias: X | None, output_mask: list[bool]
) -> tuple[X, X, X]:
    axes, rows = range(-len(shape), 0), range(len(x.shape) - len(shape))
    require(rows, "it has no batch axis")
    normal, inner = (x - center) * scale, gradient if weight is None else gradient * weight
    input_gradient = (inner - reduce_mean(inner, axes) - normal * reduce_mean(inner * normal, axes)) * scale
    return input_gradient, reduce_sum(gradient * normal, rows), reduce_sum(gradient, rows)


def _make_loss_rule(compute_loss: Callable[..., X]) -> Callable[..., X]:
    def rule(x: X, target: X, reduction: int = 1, *settings: float) -> X:
        return _LOSS_REDUCTIONS[reduction](compute_loss(x - target, *settings))

    return rule


def _make_loss_backward_rule(slope: Callable[..., X]) -> Callable[..., X]:
    def rule(gradient: X, x: X, target: X, reduction: int, *settings: float) -> X:
        return _scale(slope(x - target, *settings) * gradient, 1 / math.prod(x.shape) if reduction == 1 else 1)

    return rule


def _huber(error: X, delta: float = 1.0) -> X:
    return where(abs(error) < delta, 0.5 * error * error, delta * (abs(error) - 0.5 * delta))


def _smooth_l1(error: X, beta: float = 1.0) -> X:
    require(beta, "beta is 0")
    return _huber(error, beta) / beta


def _smooth_l1_slope(error: X, beta: float) -> X:
    require(beta, "beta is 0")
    return clamp(error / beta, -1, 1)


def _cumsum(x: Load, axis: int, dtype: torch.dtype | None = None) -> X:
    """A masked sum for each position, which is quadratic in the length of ``axis``."""
    require(x.shape and x.shape[axis] <= MAX_SCANNED_AXIS, f"the axis is missing or longer than {MAX_SCANNED_AXIS}")
    require(dtype in (None, x.dtype), f"it accumulates in {dtype}")
    axis %= len(x.shape)
    terms, sums = x.unsqueeze(axis), x.unsqueeze(axis + 1)
    return reduce_sum(where(make_iota(terms.shape, axis + 1) <= make_iota(sums.shape, axis), terms, 0), axis + 1)


def _logsumexp(x: X, axes: list[int], keepdim: bool = False) -> X:
    largest = reduce_axes(maximum, x.to(FLOAT), axes)
    shift = materialize(where(abs(largest).equals(math.inf), 0, largest))
    return log(reduce_sum(exp(x - shift), axes)) + shift


def _var_mean(x: X, axes: Any = None, correction: float | None = None, keepdim: bool = False) -> tuple[X, X]:
    center = reduce_mean(x, axes)
    deviation, count = x - center, math.prod(x.shape) // math.prod(center.shape)
    return reduce_sum(deviation * deviation, axes) / max(count - (1 if correction is None else correction), 0), center


def _std_mean(*args: Any, **kwargs: Any) -> tuple[X, X]:
    variance, center = _var_mean(*args, **kwargs)
    return variance.call_intrinsic("sqrt"), center


def _log_sigmoid(x: X) -> tuple[X, X]:
    """The result, and the buffer for the backward pass."""
    buffer = exp(-abs(x))
    return minimum(x, 0) - log1p(buffer), buffer


def _binary_cross_entropy_with_logits(
    x: X, target: X, weight: X | None = None, positive_weight: X | None = None, reduction: int = 1
) -> X:
    log_probability = _log_sigmoid(x)[0]
    if positive_weight is not None:
        log_probability *= (positive_weight - 1) * target + 1
    losses = (1 - target) * x - log_probability
    return _LOSS_REDUCTIONS[reduction](losses if weight is None else losses * weight)


def _softplus(x: X, beta: float = 1, threshold: float = 20) -> X:
    return where(x * beta > threshold, x, log1p(exp(x * beta)) / beta)


def _softplus_backward(gradient: X, x: X, beta: float, threshold: float) -> X:
    power = exp(x * beta)
    return where(x * beta > threshold, gradient, gradient * power / (power + 1))


def _sigmoid(x: X) -> X:
    return 1 / (1 + exp(-x))


def _silu_backward(gradient: X, x: X) -> X:
    gate = _sigmoid(x)
    return gradient * gate * (1 + x * (1 - gate))


def _elu(x: X, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> X:
    return where(x > 0, x * scale, expm1(x * input_scale) * (alpha * scale))


def _elu_backward(gradient: X, alpha: float, scale: float, input_scale: float, is_result: bool, x: X) -> X:
    slope = x + alpha * scale if is_result else exp(x * input_scale) * (alpha * scale)
    return gradient * where(x <= 0, slope * input_scale, scale)


def _make_extreme_rule(reduction: Reduction) -> Callable[..., Any]:
    def rule(x: X, axis: int | None = None, keepdim: bool = False) -> Any:
        return reduce_axes(reduction, x) if axis is None else _find_extreme(reduction, x, axis)

    return rule


def _arange(*bounds: Any) -> X:
    require(all(type(bound) is int for bound in bounds), "its bounds are not integers")
    numbers = range(*bounds)
    return make_iota((len(numbers),), 0) * numbers.step + numbers.start


def _identity(x: X) -> X:
    return x


EXPRESSION_RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("clone", "_to_copy"), _identity),
    "copy": lambda target, x, non_blocking=False: x,
    **dict.fromkeys(("zero", "zeros", "zeros_like", "new_zeros"), lambda *_: 0),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), lambda *_: 1),
    **dict.fromkeys(("fill", "full", "full_like", "new_full", "scalar_tensor"), lambda *args: args[-1]),
    "arange": _arange,
    "add": lambda a, b, alpha=1: a + _scale(b, alpha),
    "sub": lambda a, b, alpha=1: a - _scale(b, alpha),
    "rsub": lambda a, b, alpha=1: b - _scale(a, alpha),
    "mul": operator.mul,
    "div": operator.truediv,
    "floor_divide": _floor_divide,
    "remainder": lambda x, divisor: x - _floor_divide(x, divisor) * divisor,
    "neg": operator.neg,
    "abs": abs,
    "reciprocal": lambda x: 1 / x,
    "pow": _power,
    "addcmul": lambda x, a, b, value=1: x + _scale(a, value) * b,
    "addcdiv": lambda x, a, b, value=1: x + _scale(a, value) / b,
    "lerp": _lerp,
    "sqrt": lambda x: x.call_intrinsic("sqrt"),
    "rsqrt": lambda x: 1 / x.call_intrinsic("sqrt"),
    "floor": lambda x: x.call_intrinsic("floor") if x.dtype is FLOAT else x,
    "ceil": lambda x: x.call_intrinsic("ceil") if x.dtype is FLOAT else x,
    **dict.fromkeys(("sign", "sgn"), lambda x: (x > 0) - (x < 0)),
    "exp": exp,
    "log": log,
    "xlogy": lambda x, y: where(as_expression(x).equals(0) & ~is_nan(y), 0, x * log(as_expression(y))),
    "tanh": tanh,
    "tanh_backward": lambda gradient, y: gradient * (1 - y * y),
    "log1p": log1p,
    "expm1": expm1,
    "softplus": _softplus,
    "softplus_backward": _softplus_backward,
    "log_sigmoid_forward": _log_sigmoid,
    "log_sigmoid_backward": lambda gradient, x, buffer: gradient * where(x < 0, 1, buffer) / (1 + buffer),
    "silu": lambda x: x * _sigmoid(x),
    "silu_backward": _silu_backward,
    "elu": _elu,
    "elu_backward": _elu_backward,
    "hardtanh": lambda x, low=-1, high=1: clamp(x, low, high),
    "hardtanh_backward": lambda gradient, x, low, high: where((x <= low) | (x >= high), 0, gradient),
    "sigmoid": _sigmoid,
    "sigmoid_backward": lambda gradient, y: gradient * (1 - y) * y,
    "relu": lambda x: maximum(0, x),
    "threshold_backward": lambda gradient, x, threshold: where(x <= threshold, 0, gradient),
    "leaky_relu": lambda x, slope=0.01: where(x > 0, x, x * slope),
    "leaky_relu_backward": lambda gradient, x, slope, is_result: where(x > 0, gradient, gradient * slope),
    "maximum": maximum,
    "minimum": minimum,
    "clamp": clamp,
    "clamp_min": clamp,
    "clamp_max": lambda x, high: clamp(x, high=high),
    "nan_to_num": _nan_to_num,
    "where": where,
    "masked_fill": lambda x, mask, value: where(mask, value, x),
    "eq": X.equals,
    "ne": lambda a, b: ~a.equals(b),
    **{name: getattr(operator, name) for name in ("lt", "le", "gt", "ge")},
    "isnan": is_nan,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "bitwise_not": operator.invert,
    "__lshift__": _shift_left,
    "logical_and": lambda a, b: a.to(BOOL) & b.to(BOOL),
    "logical_or": lambda a, b: a.to(BOOL) | b.to(BOOL),
    "logical_not": lambda x: ~x.to(BOOL),
    "sum": _make_reduction_rule(reduce_sum),
    "mean": _make_reduction_rule(reduce_mean),
    "amax": _make_reduction_rule(lambda x, axes: reduce_axes(maximum, x, axes)),
    "amin": _make_reduction_rule(lambda x, axes: reduce_axes(minimum, x, axes)),
    "any": _make_reduction_rule(lambda x, axes: reduce_axes(maximum, x.to(BOOL), axes)),
    "all": _make_reduction_rule(lambda x, axes: reduce_axes(minimum, x.to(BOOL), axes)),
    "argmin": _make_reduction_rule(lambda x, axis: _find_extreme(minimum, x, axis)[1]),
    "argmax": _make_reduction_rule(lambda x, axis: _find_extreme(maximum, x, axis)[1]),
    "max": _make_extreme_rule(maximum),
    "min": _make_extreme_rule(minimum),
    "var": lambda *args, **kwargs: _var_mean(*args, **kwargs)[0],
    "std": lambda *args, **kwargs: _std_mean(*args, **kwargs)[0],
    "var_mean": _var_mean,
    "std_mean": _std_mean,
    "logsumexp": _logsumexp,
    "cumsum": _cumsum,
    "linalg_vector_norm": _norm,
    "_softmax": _softmax,
    "_softmax_backward_data": lambda gradient, y, axis, dtype: y * (gradient - reduce_sum(gradient * y, axis)),
    "_log_softmax": _log_softmax,
    "_log_softmax_backward_data": lambda gradient, y, axis, dtype: gradient - exp(y) * reduce_sum(gradient, axis),
    "native_layer_norm": _layer_norm,
    "native_layer_norm_backward": _layer_norm_backward,
    "mse_loss": _make_loss_rule(lambda error: error * error),
    "mse_loss_backward": _make_loss_backward_rule(lambda error: 2 * error),
    "huber_loss": _make_loss_rule(_huber),
    "huber_loss_backward": _make_loss_backward_rule(lambda error, delta: clamp(error, -delta, delta)),
    "smooth_l1_loss": _make_loss_rule(_smooth_l1),
    "smooth_l1_loss_backward": _make_loss_backward_rule(_smooth_l1_slope),
    "binary_cross_entropy_with_logits": _binary_cross_entropy_with_logits,
    "mm": lower_matmul,
    "addmm": lower_addmm,
    "mkldnn::_linear_pointwise": lower_onednn_linear,
}
