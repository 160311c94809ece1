"""The state of a third-party object: the result of its ``get_state``, or else its numeric attributes."""

import contextlib
import functools
import json
import random
import zlib
from collections import deque
from collections.abc import Collection
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium.wrappers.utils import RunningMeanStd as GymnasiumMoments
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env.stacked_observations import StackedObservations

from sb3_lab.common.utils.signatures import get_signature
from sb3_lab.errors import is_library_module
from sb3_lab.storage.tensors import is_storable
from sb3_lab.storage.tree import TreeSplitter, copy_tree
from sb3_lab.storage.values import collect_tags, decode, encode

_HELPERS = (StackedObservations, GymnasiumMoments)  # objects that hold a wrapper's numeric state
_NUMBERS = {type(None), bool, int, float, th.Tensor, RunningMeanStd}
_RNG_TYPES = {np.random.Generator, np.random.RandomState, random.Random}
_CONTAINERS = {dict, list, tuple, deque, set}


def is_user_code(code: Any) -> bool:
    """Whether a class or function is user code."""
    code = code.func if isinstance(code, functools.partial) else code
    return not is_library_module(str(getattr(code, "__module__", "builtins")))


def has_state_methods(owner: Any) -> bool:
    """The signatures are checked, since MuJoCo's unrelated ``set_state`` takes two arguments."""
    cls = type(owner)  # not the instance, because wrappers forward unknown attributes to what they wrap
    return _accepts_arguments(getattr(cls, "get_state", None), 1) and _accepts_arguments(
        getattr(cls, "set_state", None), 2
    )


@functools.lru_cache(maxsize=256)
def _accepts_arguments(method: Any, arguments: int) -> bool:
    try:
        get_signature(method).bind(*range(arguments))
    except TypeError, ValueError:
        return False
    return True


def encode_object_state(owner: Any) -> Any:
    """Encode ``owner.get_state()``. Raises ``TypeError`` if any part is not serializable."""
    state = encode(owner.get_state())
    if "missing" in collect_tags(state):
        raise TypeError(f"{type(owner).__name__}.get_state() returned objects that are not serializable")
    return state


def get_numeric_fields(owner: Any, skip: Collection[str] = ()) -> tuple[dict[str, Any], list[str]]:
    """Return the encoded numeric attributes, and the names of the other attributes that may hold state."""
    state, opaque = {}, []
    for name, value in vars(owner).items():
        if name in skip:
            continue
        if isinstance(value, _HELPERS):
            state[name] = get_numeric_fields(value)[0]
        elif _holds_frames(value):
            state[name] = {key: get_numeric_fields(part)[0] for key, part in value.items()}
        elif _is_field(value) and "missing" not in collect_tags(encoded := encode(value)):
            state[name] = encoded
        elif not _is_setting(value):
            opaque.append(name)
    return state, opaque


def restore_fields(owner: Any, state: dict[str, Any], skip: Collection[str] = ()) -> None:
    """The inverse of ``get_numeric_fields``. A file can set only numeric attributes, never a path or a method."""
    for name, saved in state.items():
        present = vars(owner).get(name, getattr(type(owner), name, None))
        if isinstance(present, _HELPERS):
            restore_fields(present, saved)
        elif _holds_frames(present):
            for key, part in present.items():
                restore_fields(part, saved[key])
        elif name not in skip and _is_field(present) and is_numeric(value := decode(copy_tree(saved))):
            vars(owner)[name] = _update_in_place(present, value) if name in vars(owner) else value
        else:
            raise ValueError(f"{type(owner).__name__}.{name} cannot be set from a file")


def _update_in_place(present: Any, value: Any) -> Any:
    """Copy ``value`` into ``present`` if that is an RNG or a container, which may be shared. Return the result."""
    if type(present) is type(value) is np.random.Generator:
        present.bit_generator.state = value.bit_generator.state
    elif type(present) is type(value) is list:
        present[:] = value
    elif isinstance(present, dict) and isinstance(value, dict):  # which preserves a defaultdict's type
        present.clear()
        present.update(value)
    else:
        return value.to(present.device) if type(present) is type(value) is th.Tensor else value
    return present


def compute_checksums(owner: Any, skip: Collection[str] = ()) -> dict[str, int]:
    """Return the CRC of each serializable attribute, strings included, to detect an incomplete restore."""
    sums = {}
    for name in vars(owner).keys() - set(skip):
        with contextlib.suppress(TypeError, RecursionError):  # not data
            if not collect_tags(encoded := encode(vars(owner)[name])) & {"missing", "space"}:
                sums[name] = _compute_checksum(encoded)
    return dict(sorted(sums.items()))


def _compute_checksum(tree: Any) -> int:
    splitter = TreeSplitter()
    checksum = zlib.crc32(json.dumps(splitter.split(tree)).encode())
    for array in splitter.arrays.values():
        checksum = zlib.crc32(np.ascontiguousarray(array).data, checksum)
    return checksum


def _holds_frames(value: Any) -> bool:
    return isinstance(value, dict) and any(isinstance(part, StackedObservations) for part in value.values())


def _is_field(value: Any) -> bool:
    return is_numeric(dict(value) if isinstance(value, dict) else value)


def is_numeric(value: Any) -> bool:
    """By exact type, since a subclass, such as a named tuple, would come back as its base."""
    cls = type(value)
    if cls in _NUMBERS or cls in _RNG_TYPES:
        return True
    if cls in _CONTAINERS:
        return all(map(is_numeric, value.values() if cls is dict else value))
    return (cls is np.ndarray or isinstance(value, np.generic)) and (
        is_storable(value.dtype) or value.dtype.kind == "S"
    )


def _is_setting(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return all(map(_is_setting, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str | gym.Space | np.dtype) or callable(value)
