"""The state of user code outside any ``state_dict``: a subclass's networks, optimisers, dataclasses and enums, the
Python attributes of a user's modules, and which layers are frozen.

A file holds their weights and data, not their classes. These are loaded into the objects from the constructor.
"""

import argparse
import copy
import dataclasses
from collections import defaultdict
from collections.abc import Collection
from enum import Enum
from types import SimpleNamespace
from typing import Any

import gymnasium as gym
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from sb3_lab.storage.attributes import get_protected_names
from sb3_lab.storage.fields import get_numeric_fields, is_user_code, restore_fields
from sb3_lab.storage.optimizers import get_named_weights
from sb3_lab.storage.values import UnserializableValue, collect_tags, decode, encode

_MAX_DEPTH = 4
_NOT_STATE = frozenset({*vars(th.nn.Module()), "_observation_space", "_features_dim"})
_WITH_STATE_DICT = (th.nn.Module, th.optim.Optimizer, th.optim.lr_scheduler.LRScheduler)


def describe_objects(agent: BaseAlgorithm, attributes: dict[str, Any]) -> dict[str, Any]:
    """Return the serializable parts of each of the encoded ``attributes`` that is not fully serializable."""
    lost = [
        name for name, value in attributes.items() if "missing" in collect_tags(value) and not name.endswith("_kwargs")
    ]
    return {name: state for name in lost if (state := _describe_object(vars(agent)[name], _MAX_DEPTH))}


def restore_objects(agent: BaseAlgorithm, saved: dict[str, Any], skip: Collection[str] = ()) -> list[str]:
    """The inverse of ``describe_objects``. Return a warning for each object that could not be restored."""
    lines = []
    for name in sorted((saved.keys() & vars(agent).keys()) - get_protected_names(agent) - set(skip)):
        try:
            vars(agent)[name] = _restore_object(vars(agent)[name], *saved[name])
        except (LookupError, RuntimeError, TypeError, ValueError) as error:
            lines.append(f"The saved {name} does not match the recreated object ({' '.join(str(error).split())}).")
    return lines


def convert_like(present: Any, value: Any) -> Any:
    """Convert a loaded ``value`` to the container type or device of ``present``, such as a ``defaultdict``."""
    if isinstance(value, tuple) and isinstance(present, tuple) and len(value) == len(present):
        items = [convert_like(old, new) for old, new in zip(present, value, strict=True)]
        return getattr(present, "_make", tuple)(items)
    if type(value) is dict and isinstance(present, dict) and type(present) is not dict:
        like = copy.copy(present)
        like.clear()
        for key, item in value.items():
            like[key] = convert_like(
                like[key] if isinstance(like, defaultdict) and like.default_factory else None, item
            )
        return like
    if isinstance(value, th.Tensor) and isinstance(present, th.Tensor):
        if present.requires_grad and present.shape == value.shape:  # an optimiser may hold it
            present.detach().copy_(value)
            return present
        return value.to(present.device)
    return value


def _describe_object(value: Any, depth: int) -> tuple[str, Any] | None:
    if isinstance(value, _WITH_STATE_DICT):
        return "state_dict", encode({key: item for key, item in value.state_dict().items() if _is_data(item)})
    if _is_data(value):
        return "data", encode(value)
    if isinstance(value, Enum):
        return "member", value.name
    parts = _get_children(value) if depth else {}
    states = {key: state for key, part in parts.items() if (state := _describe_object(part, depth - 1))}
    return ("parts", states) if states else None


def _restore_object(present: Any, kind: str, content: Any) -> Any:
    if kind == "state_dict" and isinstance(present, _WITH_STATE_DICT):
        present.load_state_dict(copy.deepcopy(decode(content)))
        return present
    if kind == "data" and _is_data(present):
        return convert_like(present, copy.deepcopy(decode(content)))
    if kind == "member" and isinstance(present, Enum):
        return type(present)[content]
    if kind != "parts" or not content.keys() <= (parts := _get_children(present)).keys():
        raise TypeError(f"it is a {type(present).__name__} with different attributes")
    parts = parts | {key: _restore_object(parts[key], *state) for key, state in content.items()}
    if isinstance(present, list | tuple):
        return convert_like(present, tuple(parts.values())) if isinstance(present, tuple) else list(parts.values())
    if dataclasses.is_dataclass(present):
        present = copy.copy(present)  # as a keyword's default, it is shared by every agent of the class
    (present if isinstance(present, dict) else vars(present)).update(parts)
    return present


def _get_children(value: Any) -> dict[Any, Any]:
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if isinstance(value, dict):
        return {key: item for key, item in value.items() if isinstance(key, str | int)}
    # Not the standard library's other classes, through which a file could reach a path or a log.
    is_namespace = isinstance(value, SimpleNamespace | argparse.Namespace)
    is_plain = is_user_code(type(value)) or dataclasses.is_dataclass(value) or is_namespace
    is_elsewhere = isinstance(value, type | UnserializableValue | BaseAlgorithm | gym.Env | VecEnv)
    return getattr(value, "__dict__", {}) if is_plain and not is_elsewhere else {}


def _is_data(value: Any) -> bool:
    return not collect_tags(encode(value)) & {"missing", "class", "noise"}


def get_network_state(agent: BaseAlgorithm) -> dict[str, Any]:
    modules = {
        name: {"fields": get_numeric_fields(module, _NOT_STATE)[0], "buffers": _get_transient_buffers(module)}
        for name, module in _get_user_modules(agent).items()
    }
    frozen = [name for name, weight in get_named_weights(agent).items() if not weight.requires_grad]
    return {"frozen": frozen, "modules": modules}


def restore_networks(agent: BaseAlgorithm, state: dict[str, Any] | None) -> list[str]:
    """The inverse of ``get_network_state``. Return the reasons why the restored networks may be inexact."""
    modules = _get_user_modules(agent)
    if state is not None:
        for name, weight in get_named_weights(agent).items():
            weight.requires_grad_(name not in state["frozen"])
        for name in modules.keys() & state["modules"].keys():
            _restore_module(modules[name], state["modules"][name], agent.device)
    stateful = dict.fromkeys(type(module).__name__ for module in modules.values() if _may_hold_state(module))
    hint = "Keep it in buffers, or give the module get_extra_state() and set_extra_state(state)."
    return [f"Any Python state of {name} but its numeric attributes cannot be saved. {hint}" for name in stateful]


def _restore_module(module: th.nn.Module, saved: dict[str, Any], device: th.device) -> None:
    settable = get_numeric_fields(module, _NOT_STATE)[0].keys()
    fitting = {name: value for name, value in saved["fields"].items() if name in settable or name not in vars(module)}
    restore_fields(module, fitting, _NOT_STATE)
    for name in saved["buffers"].keys() & module._non_persistent_buffers_set:
        setattr(module, name, saved["buffers"][name].to(device, copy=True))


def _get_user_modules(agent: BaseAlgorithm) -> dict[str, th.nn.Module]:
    return {name: module for name, module in agent.policy.named_modules() if is_user_code(type(module))}


def _get_transient_buffers(module: th.nn.Module) -> dict[str, th.Tensor]:
    return {
        name: value for name, value in module.named_buffers(recurse=False) if name in module._non_persistent_buffers_set
    }


def _may_hold_state(module: th.nn.Module) -> bool:
    has_extra_state = type(module).get_extra_state is not th.nn.Module.get_extra_state
    return bool(vars(module).keys() - _NOT_STATE) and not has_extra_state
