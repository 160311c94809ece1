"""Checks of the wrappers' arguments, which often come straight from YAML."""

import math
from numbers import Real
from typing import Any

from sb3_lab.errors import UserError


def validate_non_negative(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) < math.inf:
        raise UserError(f"{name} must be a finite number of at least 0, not {value!r}.")
    return float(value)


def validate_count(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, Real) or value < 1 or not float(value).is_integer():
        raise UserError(f"{name} must be a whole number of at least 1, not {value!r}.")
    return int(float(value))
