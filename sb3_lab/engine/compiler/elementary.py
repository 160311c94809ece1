"""Transcendental functions built from arithmetic, so that they vectorize. They are accurate to a few ulp."""

import math

from sb3_lab.engine.compiler.expressions import FLOAT, Expression, clamp, evaluate_polynomial, from_bits, to_bits, where

_MANTISSA_BITS, _EXPONENT_BIAS = 23, 127
_LOG_2_HEAD = 355 / 512  # few enough bits that its multiples are exact
_LOG_2_TAIL = math.log(2) - _LOG_2_HEAD


def _compute_power_of_2(integer: Expression) -> Expression:
    return from_bits(to_bits(integer + (2**_MANTISSA_BITS + _EXPONENT_BIAS)) << _MANTISSA_BITS)


def _split_exp(x: Expression) -> tuple[Expression, Expression]:
    """An integer ``n`` and a small ``remainder``, with ``exp(x) = 2 ** n * (1 + remainder)``."""
    n = (x * (1 / math.log(2)) + 0.5).call_intrinsic("floor")
    residual = x - n * _LOG_2_HEAD - n * _LOG_2_TAIL
    return n, residual + residual * residual * evaluate_polynomial(
        residual, [1 / math.factorial(power) for power in range(2, 8)]
    )


def exp(x: Expression) -> Expression:
    n, remainder = _split_exp(clamp(x.to(FLOAT), -104, 89))  # beyond these a float32 is 0 or infinite
    half = (n * 0.5).call_intrinsic("floor")
    return (1 + remainder) * _compute_power_of_2(half) * _compute_power_of_2(n - half)


def _expm1_in_range(x: Expression) -> Expression:
    n, remainder = _split_exp(x)
    scale = _compute_power_of_2(n)
    return scale * remainder + (scale - 1)


def expm1(x: Expression) -> Expression:
    return where(abs(x.to(FLOAT)) < 20, _expm1_in_range(clamp(x.to(FLOAT), -20, 20)), exp(x) - 1)


def tanh(x: Expression) -> Expression:
    growth = _expm1_in_range(clamp(2.0 * abs(x), high=40))
    is_small = growth < 2
    fraction = where(is_small, growth, 2) / (growth + 2)
    magnitude = where(is_small, fraction, 1 - fraction)
    return where(x < 0, -magnitude, magnitude)


def log(x: Expression) -> Expression:
    x = x.to(FLOAT)
    is_subnormal = x < 2.0 ** (1 - _EXPONENT_BIAS)
    integer = to_bits(where(is_subnormal, x * 2**_MANTISSA_BITS, x))
    exponent = (integer - 0x3F3504F3) >> _MANTISSA_BITS  # the bits of sqrt(1/2), so that the mantissa is near 1
    mantissa = from_bits(integer - (exponent << _MANTISSA_BITS))
    n = exponent - where(is_subnormal, float(_MANTISSA_BITS), 0)
    ratio = (mantissa - 1) / (mantissa + 1)
    series = ratio * evaluate_polynomial(ratio * ratio, [2 / power for power in range(1, 11, 2)])
    finite = n * _LOG_2_HEAD + (series + n * _LOG_2_TAIL)
    return where(x > 0, where(x < math.inf, finite, x), where(x.equals(0), -math.inf, math.nan))


def log1p(x: Expression) -> Expression:
    """The quotient corrects for the rounding of ``1 + x``."""
    rounded = 1.0 + x
    return where(rounded.equals(1) | rounded.equals(math.inf), x, log(rounded) * (x / (rounded - 1)))
