"""Validation of the values that an environment returns."""

import math
from typing import Any

import numpy as np

from sb3_lab.errors import DivergenceError


def require_finite(field: str, values: Any, step: int) -> None:
    """Raise unless ``values``, an array or a dict of them, is finite. An update would spread a NaN to every weight."""
    if isinstance(values, dict):
        for key, part in values.items():
            require_finite(f"{field} {key!r}", part, step)
        return
    array = np.asarray(values)
    # The product is the quickest test, but it can overflow.
    if array.dtype.kind == "f" and not math.isfinite(np.vdot(array, array)) and not np.isfinite(array).all():
        raise DivergenceError(f"The environment gave a non-finite {field} at step {step}.")
