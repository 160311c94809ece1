"""A tree of plain data and arrays, split into JSON and named arrays and joined again.

A value that has no JSON type is encoded as ``{"$": [tag, content]}``.
"""

import copy
import math
import sys
from typing import Any

import numpy as np

from sb3_lab.storage import columns
from sb3_lab.storage.tensors import is_storable

MAX_DEPTH = 48
EXACT_IN_JSON = frozenset({type(None), bool, int, str})
SCALARS = EXACT_IN_JSON | {float}
_BRANCHES = frozenset({list, dict})
_TAG = "$"


class TreeSplitter:
    """Turns trees into JSON values, and gathers their arrays, uncopied, in ``arrays``."""

    def __init__(self) -> None:
        self.arrays: dict[str, np.ndarray] = {}

    def split(self, node: Any, location: str = "", depth: int = 0) -> Any:
        if type(node) in EXACT_IN_JSON or (type(node) is float and math.isfinite(node)):
            return node
        _check_depth(depth)
        if isinstance(node, dict):
            return self._split_mapping(node, location, depth + 1)
        if isinstance(node, list) and len(node) >= columns.MIN_LENGTH:
            return _add_tag("columns", self.split(list(columns.to_columns(node)), location, depth))
        if isinstance(node, list | tuple):
            items = [self.split(item, f"{location}/{index}", depth + 1) for index, item in enumerate(node)]
            return items if isinstance(node, list) else _add_tag("tuple", items)
        return self._split_leaf(node, location)

    def _split_mapping(self, node: dict[Any, Any], location: str, depth: int) -> Any:
        values = [
            value if type(value) in EXACT_IN_JSON else self.split(value, f"{location}/{key}", depth)
            for key, value in node.items()
        ]
        if _TAG not in node and has_text_keys(node):
            return dict(zip(node, values, strict=True))
        return _add_tag("map", [[self.split(key, location, depth) for key in node], values])

    def _split_leaf(self, node: Any, location: str) -> Any:
        if isinstance(node, np.generic) and is_storable(node.dtype):
            return _add_tag("scalar", [node.dtype.name, self._split_leaf(node.item(), location)])
        if isinstance(node, float) and not math.isfinite(node):
            return _add_tag("float", str(node))
        if node is None or isinstance(node, bool | int | float | str):
            return node
        if isinstance(node, np.ndarray) and is_storable(node.dtype):
            return _add_tag("array", self._add_array(node, location))
        if _is_tensor(node):
            return self._split_tensor(node, location)
        raise TypeError(
            f"{location or '/'} holds a {type(node).__name__}, which is not plain data and cannot be stored."
        )

    def _split_tensor(self, tensor: Any, location: str) -> Any:
        import torch

        if tensor.dtype == torch.bfloat16:  # numpy has no such type
            return _add_tag("bfloat16", self._add_array(tensor.detach().view(torch.int16).numpy(force=True), location))
        if tensor.is_complex() or tensor.layout != torch.strided:
            raise TypeError(f"{location} holds a complex or sparse tensor, which cannot be stored.")
        return _add_tag("tensor", self._add_array(tensor.numpy(force=True), location))

    def _add_array(self, array: np.ndarray, name: str) -> str:
        while name in self.arrays:
            name += "'"
        self.arrays[name] = array
        return name


def join_tree(node: Any, arrays: dict[str, np.ndarray], depth: int = 0) -> Any:
    """The inverse of ``TreeSplitter.split``. Arrays are popped from ``arrays``, so a file can reference each once."""
    if type(node) not in _BRANCHES:
        return node
    _check_depth(depth)
    if isinstance(node, list):
        return [join_tree(item, arrays, depth + 1) for item in node]
    if _TAG in node:
        tag, content = node[_TAG]
        return _decode_tagged(tag, content, arrays, depth)
    return {
        key: join_tree(value, arrays, depth + 1) if type(value) in _BRANCHES else value for key, value in node.items()
    }


def has_text_keys(mapping: dict[Any, Any]) -> bool:
    return set(map(type, mapping)) <= {str} or all(isinstance(key, str) for key in mapping)


def copy_tree(node: Any) -> Any:
    """A deep copy, in a fraction of ``deepcopy``'s time for a tree of plain data and arrays."""
    cls = type(node)
    if cls in SCALARS:
        return node
    if cls is dict:
        return {key: value if type(value) in SCALARS else copy_tree(value) for key, value in node.items()}
    if cls is list or cls is tuple:
        return cls(map(copy_tree, node))
    if cls is np.ndarray and node.dtype != object:
        return node.copy()
    return node.detach().clone() if _is_tensor(node) else copy.deepcopy(node)


def _is_tensor(node: Any) -> bool:
    return "torch" in sys.modules and isinstance(node, sys.modules["torch"].Tensor)


def _decode_tagged(tag: str, content: Any, arrays: dict[str, np.ndarray], depth: int) -> Any:
    match tag:
        case "tuple":
            return tuple(join_tree(list(content), arrays, depth))
        case "columns":
            return columns.from_columns(*join_tree(list(content), arrays, depth))
        case "map":
            return dict(zip(*(join_tree(list(part), arrays, depth) for part in content), strict=True))
        case "float":
            return float(content)
        case "scalar" if is_storable(dtype := np.dtype(str(content[0]))):
            return dtype.type(join_tree(content[1], arrays, depth))
        case "array":
            return arrays.pop(content)
        case "tensor" | "bfloat16":
            import torch

            tensor = torch.from_numpy(arrays.pop(content))
            return tensor if tag == "tensor" else tensor.view(torch.bfloat16)
    raise ValueError(f"unknown kind of value {tag!r}")


def _add_tag(tag: str, content: Any) -> dict[str, Any]:
    return {_TAG: [tag, content]}


def _check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise RecursionError(f"data is nested more than {MAX_DEPTH} levels deep")
