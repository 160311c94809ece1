"""Working on an observation, whether it is one array or a dict of them."""

from collections.abc import Callable
from typing import Any


def tree_map(function: Callable[..., Any], values: Any, *others: Any) -> Any:
    """Apply ``function`` to an array, or to each array of a Dict observation. ``None`` stays ``None``."""
    if isinstance(values, dict):
        return {key: function(value, *(other[key] for other in others)) for key, value in values.items()}
    return None if values is None else function(values, *others)


def map_arrays(function: Callable[..., Any], values: Any, *others: Any) -> Any:
    """``tree_map`` for observations that are not flattened yet: dicts and tuples at any depth."""
    if isinstance(values, dict):
        return {key: map_arrays(function, value, *(other[key] for other in others)) for key, value in values.items()}
    if isinstance(values, tuple):
        return tuple(map_arrays(function, *parts) for parts in zip(values, *others, strict=True))
    return function(values, *others)
