"""Columnar encoding of long lists, so that a million rewards or infos stay within the JSON size limit."""

import copy
from collections.abc import Hashable
from typing import Any

import numpy as np

from sb3_lab.storage.tensors import is_storable

MIN_LENGTH = 256
_MAX_TUPLE_LENGTH = 16
_ANY = ("any",)


def to_columns(items: list[Any]) -> tuple[np.ndarray, tuple[Any, ...]]:
    """Group the items by type. Return each item's group index, and each group's tag and content."""
    groups: dict[Hashable, tuple[int, list[Any]]] = {}
    order = np.empty(len(items), np.uint32)
    for index, item in enumerate(items):
        order[index], members = groups.setdefault(_get_group_key(item), (len(groups), []))
        members.append(item)
    return order.astype(np.min_scalar_type(len(groups))), tuple(
        _pack_group(kind, members) for kind, (_, members) in groups.items()
    )


def from_columns(order: np.ndarray, groups: tuple[Any, ...]) -> list[Any]:
    counts = np.bincount(order[order < len(groups)], minlength=len(groups)).tolist()
    members = [iter(_unpack_group(name, content, count)) for (name, content), count in zip(groups, counts, strict=True)]
    return [next(members[group]) for group in order.tolist()]


def _get_group_key(item: Any) -> tuple[Any, ...]:
    cls = type(item)
    if cls in (float, bool) or (cls is int and -(2**63) <= item < 2**63):
        return "numbers", cls
    if item is None:
        return ("none",)
    if cls is str:
        return ("texts",)
    if (isinstance(item, np.generic) or (cls is np.ndarray and item.ndim)) and is_storable(item.dtype):
        return "rows", item.dtype, item.shape
    if cls is dict and all(type(key) is str for key in item):
        return "dicts", tuple(item)
    return (cls.__name__, len(item)) if cls in (tuple, list) and len(item) <= _MAX_TUPLE_LENGTH else _ANY


def _pack_group(kind: Any, items: list[Any]) -> tuple[str, Any]:
    match name := kind[0]:
        case "numbers" | "rows":
            return name, np.array(items)
        case "none":
            return name, None
        case "texts":
            numbers = {text: number for number, text in enumerate(dict.fromkeys(items))}
            return name, (tuple(numbers), np.array([numbers[text] for text in items], np.uint32))
        case "dicts":
            return name, {key: [item[key] for item in items] for key in kind[1]}
        case "tuple" | "list":
            return name, tuple(map(list, zip(*items, strict=True)))
    return name, tuple(items)


def _unpack_group(name: str, content: Any, count: int) -> Any:
    match name:
        case "numbers" if content.shape == (count,):
            return content.tolist()
        case "rows" | "any" if len(content) == count:
            return copy.copy(content)  # a view would keep a memory-mapped file open
        case "none":
            return [None] * count
        case "texts":
            return (content[0][number] for number in content[1][:count])
        case "dicts":
            return ({key: column[row] for key, column in content.items()} for row in range(count))
        case "tuple" | "list":
            return ((tuple if name == "tuple" else list)(column[row] for column in content) for row in range(count))
    raise ValueError(f"a list of {name!r} does not have its stated length")
